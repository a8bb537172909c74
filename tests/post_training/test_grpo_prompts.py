"""What a record becomes for GRPO: the text that the model sees, and the columns that the rewards get."""

import json

import pytest

from maxtrain.data.prompts import PromptFormat
from maxtrain.data.tokenizers import load_tokenizer
from tests.post_training.grpo_support import rl

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}{{ '>' if add_generation_prompt }}"
)
BUILT_IN_REWARDS = {"reward_functions_path": "", "reward_functions": ""}
HELLO = [{"role": "user", "content": "Hi"}]


def read(record, **keys):
    format = PromptFormat(rl(chat_template=TEMPLATE, **keys))
    tokenizer = load_tokenizer("", "bytes")
    format.prepare_tokenizer(tokenizer)
    return format.with_tokenizer(tokenizer).read(record)


def test_text_stays_plain_and_messages_and_questions_get_the_chat_template():
    plain = read({"prompt": "Hi", "level": [3]})
    assert (plain.ids, plain.messages, plain.columns["level"]) == ([256, *b"Hi"], None, [3])
    chat = read({"prompt": HELLO})
    assert (chat.ids, chat.messages) == ([*b"[user]Hi>"], HELLO)
    for question in read({"question": "Hi"}), read({"prompt": "Hi"}, use_chat_template=True):
        assert (question.text, question.messages, question.columns["question"]) == ("[user]Hi>", None, "Hi")


def test_a_question_asks_for_what_the_built_in_rewards_check():
    prompt = read({"question": "Hi", "solution": 0}, solution_start_token="<a>", **BUILT_IN_REWARDS)
    assert prompt.text == "[user]Hi\nThink in <reasoning></reasoning>, then answer in <a></answer>.>"
    assert prompt.columns["answer"] == 0
    with pytest.raises(ValueError, match="needs the right answer"):
        read({"question": "Hi"}, **BUILT_IN_REWARDS)


def test_a_data_template_wraps_the_question_and_keeps_other_braces(tmp_path):
    parts = {
        "SYSTEM_PROMPT": "Use {solution_start_token}\\boxed{}.",
        "TEMPLATE": "{system_prompt} {{{question}}}",
    }
    file = tmp_path / "template.json"
    file.write_text(json.dumps(parts), encoding="utf-8-sig")
    prompt = read({"question": "{system_prompt}"}, data_template_path=file)
    assert prompt.text == "[user]Use <answer>\\boxed{}. {{system_prompt}}>"
