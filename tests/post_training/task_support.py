"""Small local tasks of every kind, and a way to see each request and its answer."""

import contextlib
import json
from unittest import mock

import pytest
import yaml

FACTS = [
    ("What colour is grass?", ["green", "deep purple", "red"], 0),
    ("What do cows drink?", ["hot tea", "water", "nothing at all"], 1),
    ("How many legs has a cat?", ["two", "nine", "four"], 2),
    ("Où est Paris ?", ["en France", "à Lima", "on Mars"], 0),
    ("What is ice made of?", ["iron", "frozen water", "sand"], 1),
]
STORY = "The keeper climbed the stairs at dusk, and found the lamp lit. Nobody had been there for 12 years. "
_SCORES = [{"metric": "acc"}, {"metric": "acc_norm"}]
_QUESTION = {"doc_to_text": "Q: {{question}}\nA:", "fewshot_split": "test"}
_CHOICE = _QUESTION | {"output_type": "multiple_choice", "doc_to_target": "label", "metric_list": _SCORES}
_WRITING = _QUESTION | {
    "output_type": "generate_until",
    "doc_to_target": "{{choices[label]}}",
    "metric_list": [{"metric": "exact_match"}],
}
TASKS = {
    "choices": _CHOICE | {"doc_to_choice": "choices", "description": "Answer briefly.\n"},
    "letters": _CHOICE
    | {"doc_to_choice": ["A", "B", "C"], "doc_to_text": "{{question}} ", "target_delimiter": ""},
    "no_context": _CHOICE | {"doc_to_choice": "choices", "doc_to_text": "{{''}}", "num_fewshot": 0},
    "last_word": _QUESTION
    | {
        "output_type": "loglikelihood",
        "doc_to_target": " {{choices[label]}}",
        "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
    },
    "stories": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{story}}",
        "num_fewshot": 0,
        "metric_list": [{"metric": "word_perplexity"}, {"metric": "bits_per_byte"}],
    },
    "replies": _WRITING | {"generation_kwargs": {"until": ["\n", "e", "<|im_start|>"], "max_gen_toks": 12}},
    "begun_replies": _WRITING
    | {"gen_prefix": "It is", "generation_kwargs": {"until": [], "max_gen_toks": 5}},
}


def write_tasks(folder, **changed):
    """`changed` holds, for some tasks, the entries that replace their own."""
    folder.mkdir(exist_ok=True)
    rows = [
        {"question": question, "choices": choices, "label": label, "story": question + STORY * (2 * number)}
        for number, (question, choices, label) in enumerate(FACTS)
    ]
    data = folder / "facts.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    reading = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
    source = {"dataset_path": "json", "dataset_kwargs": reading, "test_split": "test"}
    for name, entries in TASKS.items():
        task = {"task": name, **source, **entries, **changed.get(name, {})}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(task))
    return folder


@contextlib.contextmanager
def answers():
    """A list that then holds each request of the harness's last run, as (task, arguments, answer)."""
    from lm_eval import evaluator

    found = []
    with mock.patch.object(evaluator, "evaluate", wraps=evaluator.evaluate) as spy:
        yield found
    for name, task in spy.call_args.kwargs["task_dict"]["tasks"].items():
        found += [(name, request.args[0], request.resps[0]) for request in task.instances]


def largest_difference_from_hf(model, folder, tasks, **keys):
    """Asserts that the harness's `hf` model gets the same requests, and gives the same texts and scores."""
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    from maxtrain.evaluate import evaluate
    from tests.huggingface.support import configure

    config = configure(hf_model=model, tasks=tasks, tasks_path=folder, per_device_batch_size=2, **keys)
    with answers() as ours:
        results = evaluate(config)
    with answers() as theirs:
        expected = lm_eval.simple_evaluate(
            HFLM(str(model), device="cpu", dtype="float32", max_length=config.max_target_length),
            tasks=tasks,
            task_manager=TaskManager(include_path=folder, include_defaults=False),
            num_fewshot=keys.get("num_fewshot"),
            limit=keys.get("tasks_limit"),
            apply_chat_template=config.use_chat_template,
            bootstrap_iters=1000,
        )

    largest = 0.0
    for (*request, answer), (*their_request, their_answer) in zip(ours, theirs, strict=True):
        assert request == their_request
        if isinstance(answer, str):
            assert answer == their_answer, request
        elif isinstance(answer, float):
            assert answer == pytest.approx(their_answer, rel=1e-5), request
        else:
            assert answer.is_greedy == their_answer[1], request
            largest = max(largest, abs(answer.log_prob - their_answer[0]))
    for task in tasks:
        scores = {name: x for name, x in expected["results"][task].items() if isinstance(x, float)}
        assert scores and {name: results["tasks"][task][name] for name in scores} == pytest.approx(
            scores, 1e-3
        )
    return largest, results
