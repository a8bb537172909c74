"""Conversations, pairs and prompts are found in the shapes and files that users have."""

import csv
import json
import re

import pytest

from maxtrain.data.conversations import ChatFormat
from maxtrain.data.loader import evaluation_batches, survey_data
from maxtrain.data.shapes import Completion, read_conversation, read_pair, read_prompt
from maxtrain.errors import DataError
from maxtrain.inference.prompts import read_prompts
from tests.data.support import assert_same, write_rows
from tests.post_training.support import TEMPLATES, chat_tokenizer, sft_config, turns, write_records

ROUND = turns("Q", "A")
SYSTEM = {"role": "system", "content": "S"}
SHAREGPT = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
PARTS = [{"type": "text", "text": "Q"}, {"type": "text", "text": "R"}]


def call(**arguments):
    function = {"name": "f", "arguments": arguments}
    return {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ({"messages": ROUND, "prompt": "beside"}, ROUND),
        ({"messages": json.dumps(ROUND).encode()}, ROUND),
        ({"messages": [{"role": "User", "content": PARTS, "name": None}, ROUND[1]]}, turns("QR", "A")),
        ({"conversations": SHAREGPT, "system": "S"}, [SYSTEM, *ROUND]),
        ({"prompt": ROUND[:1], "completion": ROUND[1:]}, ROUND),
        ({"prompt": json.dumps(ROUND[:1]), "completion": "A"}, ROUND),
        ({"Question": "Q", "Answer": 12, "messages": None}, turns("Q", "12")),
        ({"instruction": "Q", "input": "", "output": "A", "text": "beside"}, ROUND),
        ({"instruction": "Q", "input": "R", "output": "A"}, turns("Q\n\nR", "A")),
        ({"instruction": "Q", "output": "A", "history": [["P", "B"]]}, turns("P", "B", "Q", "A")),
        (
            {
                "conversations": [
                    SHAREGPT[0],
                    {"from": "function_call", "value": '{"name": "f", "arguments": {}}'},
                ]
            },
            [ROUND[0], call()],
        ),
    ],
)
def test_a_conversation_is_found_from_the_columns(record, messages):
    assert read_conversation(record).messages == messages


def test_named_columns_beat_the_usual_ones_and_only_prompt_and_completion_stay_plain():
    record = {
        "messages": turns("x", "y"),
        "q": "Q",
        "a": "A",
        "chat": ROUND,
        "prompt": "P",
        "completion": "C",
    }
    assert read_conversation(record, ["q", "a"]).messages == ROUND
    assert read_conversation(record, ["chat"]).messages == ROUND
    assert read_conversation(record, ["prompt", "completion"]) == Completion("P", "C")


GOOD, BAD = turns("Q", "A", "R", "good"), turns("Q", "A", "R", "bad")


@pytest.mark.parametrize(
    ("record", "columns"),
    [
        ({"prompt": GOOD[:3], "chosen": GOOD[3:], "rejected": BAD[3:]}, ()),
        ({"prompt": GOOD[:3], "chosen": "good", "rejected": "bad"}, ()),
        ({"chosen": GOOD, "rejected": BAD}, ()),
        ({"prompt": GOOD[:3], "chosen": GOOD, "rejected": BAD}, ()),
        ({"prompt": "R", "chosen": GOOD, "rejected": BAD, "messages": GOOD}, ()),
        ({"messages": GOOD[:3], "chosen": GOOD[3], "rejected": BAD[3]}, ()),
        ({"p": GOOD[:3], "yes": GOOD[3:], "no": BAD[3:]}, ("p", "yes", "no")),
        ({"yes": json.dumps(GOOD), "no": json.dumps(BAD)}, ("yes", "no")),
    ],
)
def test_a_pair_of_conversations_shares_its_prompt(record, columns):
    sides = read_pair(record, columns)
    assert [(side.messages, side.prompt_messages) for side in sides] == [(GOOD, 3), (BAD, 3)]


def test_a_pair_of_texts_gets_no_template_unless_it_answers_a_question():
    expected = (Completion("It is", " one"), Completion("It is", " two"))
    assert read_pair({"prompt": "It is", "chosen": " one", "rejected": " two"}) == expected
    assert read_pair({"chosen": "It is one", "rejected": "It is two"}) == expected
    chosen, _ = read_pair({"system": "S", "question": "Q", "chosen": "A", "rejected": "B"})
    assert chosen.messages == [SYSTEM, *ROUND]


def test_a_prompt_is_the_conversation_before_its_last_reply():
    assert read_prompt({"prompt": "Q", "answer": "A"}) == "Q"
    assert read_prompt({"messages": GOOD}).messages == GOOD[:3]
    assert read_prompt({"question": "Q", "answer": "A"}).messages == ROUND[:1]
    with pytest.raises(ValueError, match="nothing for the assistant to answer"):
        read_prompt({"messages": ROUND[1:]})


def tool(name, parameter):
    schema = {"type": "object", "properties": {parameter: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


RESULT = {"role": "tool", "content": "3"}
WITH_TOOLS = [
    {"messages": [ROUND[0], call(a='é"\n'), RESULT, ROUND[1]], "tools": [tool("f", "a")]},
    {"messages": [ROUND[0], call(b="x")], "tools": [tool("f", "b")]},
    {"messages": ROUND, "tools": None},
]


def batches_of(path):
    config = sft_config(dataset_path=path, max_target_length=256)
    tokenizer = chat_tokenizer(TEMPLATES["tools"])
    return list(evaluation_batches(config, tokenizer, batch_size=4, rows=range(4), format=ChatFormat(config)))


@pytest.mark.parametrize(
    "name", ["a.json", "a.parquet", "text.parquet", "text.csv", "text.tfrecord", "api.jsonl"]
)
def test_every_kind_of_file_gives_the_same_batches(tmp_path, name):
    path = tmp_path / name
    records = json.loads(json.dumps(WITH_TOOLS))
    if name.startswith("text"):
        records = [{key: json.dumps(value) if value else "" for key, value in row.items()} for row in records]
    if name.startswith("api"):  # As OpenAI's API writes calls.
        for row in records[:2]:
            message = row["messages"][1]
            function = message["tool_calls"][0]["function"]
            message["content"] = None
            function["arguments"] = json.dumps(function["arguments"])
    if name == "a.json":
        path.write_text(json.dumps(records, indent=1), "utf-16")
    else:
        write_rows(path, records)
    assert_same(batches_of(path), batches_of(write_records(tmp_path / "clean.jsonl", WITH_TOOLS)))


def test_a_null_argument_in_json_is_kept():
    assert read_conversation({"messages": [ROUND[0], call(a=None)]}).messages[1] == call(a=None)


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"text": "plain"}, "['text'] hold no conversation"),
        ({"messages": []}, "messages is empty"),
        ({"messages": "hello"}, "messages must be JSON"),
        ({"messages": ["hello"]}, "messages[0] must be a message"),
        ({"messages": [ROUND[0], {"content": "A"}]}, "messages[1] has no role"),
        ({"messages": [ROUND[0], {"role": "asistant", "content": "A"}]}, "has the role 'asistant'"),
        ({"messages": [ROUND[0], {"role": "assistant", "content": None}]}, "messages[1] has no content"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "a part of type 'image'"),
        (
            {"messages": [ROUND[0], call() | {"tool_calls": [{"name": "f", "arguments": "{a"}]}]},
            "must be JSON",
        ),
        ({"messages": ROUND, "tools": [3]}, "tools must be a list of JSON schemas"),
        ({"question": "Q", "answer": None}, "answer must be text"),
        ({"question": "Q", "answer": "\ud800"}, "surrogate"),
        ({"prompt": str(ROUND[:1]), "completion": "A"}, "prompt must be JSON"),
    ],
)
def test_a_malformed_row_is_named_by_file_and_line(tmp_path, record, words):
    config = sft_config(
        dataset_path=write_records(tmp_path / "a.jsonl", [{"messages": ROUND}] * 2 + [record])
    )
    with pytest.raises(DataError, match=rf"a\.jsonl, line 3: .*{re.escape(words)}"):
        survey_data(config, ChatFormat(config), chat_tokenizer(TEMPLATES["tools"]))


def test_a_malformed_row_of_a_table_is_named_by_the_line_on_which_it_starts(tmp_path):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["messages"], [json.dumps(ROUND, indent=0)], ["[{"]])
    config = sft_config(dataset_path=tmp_path / "a.csv")
    with pytest.raises(DataError, match="line 12: messages must be JSON"):
        survey_data(config, ChatFormat(config), chat_tokenizer())


@pytest.mark.parametrize(
    "text", ['[{"name": "Ann", "role": "engineer"}]', '[{"from": "NYC"', json.dumps(ROUND)]
)
def test_a_reply_that_is_json_stays_text(text):
    assert read_conversation({"instruction": "Q", "output": text}).messages == turns("Q", text)
    assert read_conversation({"prompt": "Q", "completion": text}) == Completion("Q", text)


def test_no_part_of_a_prompt_is_lost():
    with pytest.raises(ValueError, match=r"Prompt_text.*hold no prompt"):
        read_pair({"Prompt_text": "Q", "chosen": "yes", "rejected": "no"})
    for prompt in [SYSTEM], [SYSTEM, ROUND[0]]:
        chosen, _ = read_pair({"prompt": prompt, "chosen": ROUND, "rejected": turns("Q", "B")})
        assert (chosen.messages, chosen.prompt_messages) == ([SYSTEM, *ROUND], 2)
    joined = turns("Q\n\nR", "A")
    assert read_conversation({"question": "Q", "context": "R", "answer": "A"}).messages == joined
    assert read_conversation({"prompt": "Q", "input": "R", "output": "A"}).messages == joined
    assert read_conversation({"prompt": "Q R", "input": "R", "completion": "A"}) == Completion("Q R", "A")


def test_text_under_prompt_is_decoded_as_it_is_whatever_is_beside_it(tmp_path):
    extras = [{"system": "S"}, {"tools": "none"}, {"messages": ROUND}, {"input": "R"}]
    path = write_records(tmp_path / "a.jsonl", [{"prompt": "P", **extra} for extra in extras])
    assert read_prompts(str(path)) == ["P"] * len(extras)


def test_a_legacy_function_call_is_a_tool_call():
    legacy = {"role": "assistant", "content": "", "function_call": {"name": "f", "arguments": '{"a": 1}'}}
    assert read_conversation({"messages": [ROUND[0], legacy]}).messages[1] == call(a=1)
