"""Which tokens of a conversation are trained, under templates of several shapes."""

import datetime
import json
import random
import re

import numpy as np
import pytest

from maxtrain.data.conversations import ChatFormat
from maxtrain.data.preferences import PreferenceFormat
from maxtrain.data.tokenizers import load_tokenizer
from maxtrain.data.tokenizers.chat import ChatTemplate
from maxtrain.errors import ConfigError
from tests.post_training.support import SPECIAL_TOKENS, TEMPLATES, chat_tokenizer, sft_config, turns, untagged

BOS, EOS = 0, 1
ROUND = turns("Q", "A")
FUNCTION = {"name": "f", "arguments": '{"city": "Zürich"}'}
CALL = {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": FUNCTION}]}
WITH_CALL = [ROUND[0], CALL, {"role": "tool", "content": "sunny"}, ROUND[1]]


def ready(template, kind=ChatFormat, tokenizer=None, **keys):
    tokenizer = tokenizer or chat_tokenizer(template)
    format = kind(sft_config(**keys))
    format.prepare_tokenizer(tokenizer)
    return format.with_tokenizer(tokenizer)


def plain_ids(marked):
    return np.where(marked < 0, ~marked, marked).tolist()


def trained(format, record):
    """The text of each stretch of trained tokens."""
    ids = format.encode(record).ids
    stretches = np.split(ids, np.flatnonzero(np.diff(ids >= 0)) + 1)
    return [format.tokenizer.spell(one.tolist()) for one in stretches if one.size and one[0] >= 0]


def expected_reply(name, text, is_last):
    if name == "reasoning" and is_last:
        return f"<think></think>{text}<|final|>"
    if name == "trimming":
        return f"{text.strip()}<end_turn>"
    return text + ("<end_turn>" if name == "tools" else "<|stop|>")


@pytest.mark.parametrize("form", [str, untagged])
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_reply_is_trained_through_its_end_of_turn_and_no_further(name, form):
    """Replies repeat the user, are empty, have spaces at their ends, and spell the template's own words."""
    format = ready(form(TEMPLATES[name]), max_target_length=1024)
    words = ["What", " is", " ", "é字", "assistant", "a\nb", "Maxtrain", "<|stop|>", "<end_turn>", "</s>"]
    generator = random.Random(0)
    for _ in range(40):
        texts = ["".join(generator.choices(words, k=generator.randrange(4))) for _ in range(3)]
        contents = generator.choices(texts, k=generator.randrange(2, 8))
        last = len(contents) - 1
        expected = [expected_reply(name, contents[at], at == last) for at in range(1, len(contents), 2)]
        assert trained(format, {"messages": turns(*contents)}) == expected


def test_the_ids_are_those_of_the_whole_text_with_one_bos():
    format = ready(TEMPLATES["trimming"], sft_train_on_completion_only=False, add_bos=True)
    ids = format.encode({"messages": ROUND}).ids.tolist()
    assert ids == format.tokenizer.encode("<s><turn>user\nQ<end_turn>\n<turn>model\nA<end_turn>\n")
    assert ids.count(BOS) == 1
    assert BOS not in plain_ids(ready(TEMPLATES["chatml"]).encode({"messages": ROUND}).ids)


@pytest.mark.parametrize("prompt", ["It is ", "<s>It is "])
@pytest.mark.parametrize("completion", ["one", "one</s>"])
def test_texts_are_joined_between_one_bos_and_one_eos_that_is_trained_though_it_pads(prompt, completion):
    format = ready(None, add_bos=None)
    assert format.tokenizer.pad_id == EOS
    record = {"prompt": prompt, "completion": completion}
    assert plain_ids(format.encode(record).ids) == [BOS, *format.tokenizer.encode("It is one"), EOS]
    assert trained(format, record) == [" one</s>"]


@pytest.mark.parametrize("form", [str, untagged])
def test_reasoning_is_trained_where_the_template_keeps_it(form):
    messages = turns("Q", "<think>old</think>A", "R", "B")
    messages[3]["reasoning_content"] = "new<|stop|>er"
    format = ready(form(TEMPLATES["reasoning"]))
    assert trained(format, {"messages": messages}) == ["A<|stop|>", "<think>new<|stop|>er</think>B<|final|>"]
    assert format.tokenizer.stop_ids == {EOS, SPECIAL_TOKENS.index("<|final|>")}

    hurried = ready(form(TEMPLATES["reasoning"]), **{"chat_template_kwargs.enable_thinking": "false"})
    assert trained(hurried, {"messages": ROUND}) == ["A<|final|>"]
    own = {"messages": ROUND, "chat_template_kwargs": {"enable_thinking": True}}
    assert trained(hurried, own) == ["<think></think>A<|final|>"]


def test_replies_in_a_prompt_and_those_of_weight_zero_are_only_context():
    format = ready(untagged(TEMPLATES["chatml"]))
    messages = turns("Q", "A", "R", "B")
    assert trained(format, {"prompt": messages[:3], "completion": messages[3:]}) == ["B<|stop|>"]
    messages[3]["weight"] = 0
    assert trained(format, {"messages": messages}) == ["A<|stop|>"]


@pytest.mark.parametrize(
    "reply",
    [
        "{% generation %}{{ '<|start|>assistant\\n' + m.content }}<|stop|>{{ '\\n' }}{% endgeneration %}",
        "{{ '<|start|>assistant\\n' }}{% generation %}{{ m.content }}{% endgeneration %}<|stop|>{{ '\\n' }}",
    ],
)
def test_a_tag_that_is_wider_or_narrower_than_the_reply_follows_the_same_rule(reply):
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}<|stop|>{% else %}REPLY{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}{{ '<|start|>assistant\\n' }}{% endif %}"
    )
    format = ready(template.replace("REPLY", reply))
    assert trained(format, {"messages": turns("Q", "A", "R", "B")}) == ["A<|stop|>", "B<|stop|>"]


def test_a_template_that_ends_no_turn_gets_eos_after_its_last_reply():
    format = ready(
        "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    assert trained(format, {"messages": turns("Q", "A", "R", "B")}) == ["A", "B;</s>"]


@pytest.mark.parametrize("form", [str, untagged])
@pytest.mark.parametrize(
    "arguments",
    ["call.function.arguments | tojson", "'' + call.function.arguments", "call.function.arguments"],
)
def test_tool_arguments_are_written_once_as_json_and_results_are_not_trained(form, arguments):
    format = ready(form(TEMPLATES["tools"]).replace("call.function.arguments | tojson", arguments))
    assert trained(format, {"messages": WITH_CALL}) == ['f({"city": "Zürich"})<end_turn>', "A<end_turn>"]


def test_a_result_that_is_written_inside_the_assistants_turn_is_not_trained():
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}<turn>"
        "{% elif m.tool_calls %}{{ m.tool_calls[0].function.arguments | tojson }}<|final|>"
        "[{{ loop.nextitem and loop.nextitem.content }}]{{ m.content }}"
        "{% elif m.role == 'assistant' %}{{ m.content }}<end_turn>{% endif %}{% endfor %}"
    )
    tokenizer = chat_tokenizer(template)
    tokenizer.adopt({"eos_token_id": SPECIAL_TOKENS.index("<|final|>")}, None)
    format = ready(template, tokenizer=tokenizer)
    assert trained(format, {"messages": WITH_CALL}) == ['{"city": "Zürich"}<|final|>', "A<end_turn>"]


def test_calls_or_replies_that_a_template_would_drop_are_refused():
    with pytest.raises(ValueError, match="does not write tool calls"):
        ready(TEMPLATES["chatml"]).encode({"messages": WITH_CALL})
    with pytest.raises(ValueError, match="leaves out the reply in message 2"):
        ready("{{ messages[0].content }}").encode({"messages": ROUND})


def test_the_template_for_tools_is_taken_when_there_are_tools():
    named = [
        {"name": "default", "template": TEMPLATES["chatml"]},
        {"name": "tool_use", "template": TEMPLATES["tools"]},
    ]
    format = ready(named)
    assert trained(format, {"messages": ROUND}) == ["A<|stop|>"]
    assert trained(format, {"messages": ROUND, "tools": [{"name": "f"}]}) == ["A<end_turn>"]


def test_a_template_comes_from_a_key_or_a_file_and_is_stored_and_exported(tmp_path):
    template = TEMPLATES["trimming"]
    (tmp_path / "t.jinja").write_text("\ufeff" + template)
    (tmp_path / "t.json").write_text(json.dumps({"chat_template": template}))
    for keys in {"chat_template": template}, *({"chat_template_path": path} for path in tmp_path.iterdir()):
        format = ready(TEMPLATES["chatml"], **keys)
        assert trained(format, {"messages": ROUND}) == ["A<end_turn>"]

    stops = [EOS, SPECIAL_TOKENS.index("<end_turn>")]
    format.tokenizer.save(tmp_path / "stored")
    stored = load_tokenizer(tmp_path / "stored")
    assert (stored.chat_template, stored.stop_ids) == (template, set(stops))
    stored.export(tmp_path / "export")
    assert (tmp_path / "export/chat_template.jinja").read_text() == template
    assert json.loads((tmp_path / "export/generation_config.json").read_text())["eos_token_id"] == stops


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"chat_template": "chatml"}, "chat_template must give the Jinja text"),
        ({"chat_template_path": "missing.jinja"}, "Cannot read chat_template_path=missing.jinja"),
        ({"chat_template": "a", "chat_template_path": "b"}, "Set only one"),
        ({"formatting_func_path": "my.function"}, "formatting_func_path is not supported.*plugins"),
        ({"use_dpo": True, "train_data_columns": ["messages"]}, "must name the chosen and rejected"),
    ],
)
def test_keys_that_give_no_template_or_no_columns_are_refused(keys, words):
    with pytest.raises(ConfigError, match=words):
        ready(None, **keys)


def test_the_day_that_a_template_sees_is_stored_with_the_run(tmp_path):
    tokenizer = ready("{{ strftime_now('%d %b %Y, %-m') }}{{ messages[0].content }}").tokenizer
    assert (datetime.date.today() - datetime.date.fromisoformat(tokenizer.chat.date)).days in (0, 1)
    tokenizer.adopt_chat(tokenizer.chat._replace(date="2024-07-06"))
    tokenizer.save(tmp_path)
    stored = ready(None, tokenizer=load_tokenizer(tmp_path)).tokenizer
    assert ChatTemplate(stored).render(ROUND).text == "06 Jul 2024, 7Q"


def test_bytes_get_a_plain_template_whose_special_tokens_are_single_ids():
    ids = ready(None, tokenizer=load_tokenizer("", "bytes")).encode({"messages": ROUND}).ids
    assert ids.tolist() == [~index for index in (256, *b"user:\nQ\nassistant:\n")] + [*b"A", 257]


def test_a_long_conversation_keeps_its_start_and_one_with_no_target_keeps_nothing():
    record = {"messages": turns("Q", "A" * 50, "R", "B")}
    whole = ready(TEMPLATES["trimming"]).encode(record)
    first_target = np.flatnonzero(whole.ids >= 0)[0]
    for length in first_target - 1, first_target, first_target + 9, len(whole.ids) - 2, len(whole.ids) - 1:
        fitted = ready(TEMPLATES["trimming"], max_target_length=length).encode(record)
        assert fitted.ids.tolist() == (whole.ids[: length + 1].tolist() if length >= first_target else [])
        assert fitted.is_cut == (length < len(whole.ids) - 1)


@pytest.mark.parametrize(
    ("length", "most", "chosen", "rejected"),
    [
        (13, 2, "<s>abcdefgh[1234</s>]", "<s>abcdefgh[5</s>]"),
        (11, 2, "<s>cdefgh[1234</s>]", "<s>cdefgh[5</s>]"),
        (8, 6, "<s>defgh[123]", "<s>defgh[5</s>]"),
        (6, -1, "<s>gh[1234]", "<s>gh[5</s>]"),
        (8, 100, None, None),
    ],
)
def test_a_pair_loses_the_start_of_its_prompt_and_then_the_ends_of_its_replies(
    length, most, chosen, rejected
):
    keys = {"max_target_length": length, "dpo.max_prompt_length": most}
    format = ready(None, PreferenceFormat, load_tokenizer("", "bytes"), **keys)
    row = format.encode({"prompt": "abcdefgh", "chosen": "1234", "rejected": "5"})
    if chosen is None:
        assert row is None
        return
    for side, text in enumerate([chosen, rejected]):
        prompt, reply = (format.tokenizer.encode_rendered(part).ids for part in re.split(r"[][]", text)[:2])
        ids = prompt + reply
        padding = [0] * (length + 1 - len(ids))
        assert {name: values[side].tolist() for name, values in row.items()} == {
            "inputs": ids[:-1] + padding,
            "targets": ids[1:] + padding,
            "segment_ids": [1] * (len(ids) - 1) + padding,
            "positions": [*range(len(ids) - 1), *padding],
            "loss_weights": [0] * (len(prompt) - 1) + [1] * len(reply) + padding,
        }


def test_a_pair_trains_its_last_replies_by_the_rule_of_conversations():
    format = ready(untagged(TEMPLATES["chatml"]), PreferenceFormat)
    row = format.encode({"chosen": turns("Q", "A", "R", "yes"), "rejected": turns("Q", "A", "R", "no")})
    replies = [
        targets[weights == 1] for targets, weights in zip(row["targets"], row["loss_weights"], strict=True)
    ]
    assert [format.tokenizer.spell(ids.tolist()) for ids in replies] == ["yes<|stop|>", "no<|stop|>"]


def test_a_declared_stop_that_closes_every_reply_is_the_end_of_turn():
    chatml = untagged(TEMPLATES["chatml"])
    record = {"messages": turns("Q", "A", "R", "B")}
    format = ready(chatml.replace("m.content + '<|stop|>'", "m.content + '<|stop|></s>'"))
    assert trained(format, record) == ["A<|stop|></s>", "B<|stop|></s>"]
    assert format.tokenizer.stop_ids == {EOS}
    only_at_the_end = ready(chatml + "{% if not add_generation_prompt %}</s>{% endif %}")
    assert trained(only_at_the_end, record) == ["A<|stop|>", "B<|stop|>"]


def test_a_tagged_header_is_not_trained_when_the_text_parts_from_the_generation_prompt():
    format = ready(
        "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}<|stop|>{% else %}{% generation %}"
        "<turn>[{{ m.reasoning_content }}]{{ m.content }}<|stop|>{% endgeneration %}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<turn>-{% endif %}"
    )
    messages = [ROUND[0], ROUND[1] | {"reasoning_content": "R"}]
    assert trained(format, {"messages": messages}) == ["[R]A<|stop|>"]


def test_a_template_may_demand_a_system_turn_or_change_the_case_of_a_tagged_reply():
    messages = [{"role": "system", "content": "S"}, *turns("Q", "a", "R", "maybe")]
    demand = "{% if messages[0].role != 'system' %}{{ raise_exception('no system') }}{% endif %}"
    format = ready(demand + untagged(TEMPLATES["trimming"]))
    assert trained(format, {"messages": messages}) == ["a<end_turn>", "maybe<end_turn>"]
    format = ready(TEMPLATES["trimming"].replace("trim", "upper"))
    assert trained(format, {"messages": messages}) == ["A<end_turn>", "MAYBE<end_turn>"]


def test_ids_past_the_formats_limit_are_refused():
    format = ready(TEMPLATES["chatml"])
    format.id_limit = 10
    with pytest.raises(ValueError, match="outside the vocabulary"):
        format.encode({"messages": ROUND})
