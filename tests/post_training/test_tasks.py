"""Tasks through the harness, which the eval extra installs."""

import json
import random

import jax
import pytest
import tokenizers

from maxtrain.api import Callback
from maxtrain.errors import MaxtrainError
from maxtrain.evaluate import evaluate
from maxtrain.train import train
from tests.huggingface import support as hf
from tests.post_training.task_support import TASKS, answers, largest_difference_from_hf, write_tasks
from tests.support import micro, read_metrics

pytestmark = pytest.mark.slow
SMALL = {"tokenizer_type": "bytes", "max_target_length": 32, "base_num_decoder_layers": 1}
# It writes BOS itself, and refuses the system message that holds a task's description.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    "<|im_start|>{{ m.role[0] }} {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>a {% endif %}"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tasks(tmp_path_factory.mktemp("tasks"))


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    """A random Llama, with a tokenizer of single characters that starts each text with BOS."""
    model = hf.folder_of("llama", tmp_path_factory.mktemp("model"))
    special = ["<unk>", "<s>", "</s>", "<|im_start|>"]
    tokens = [*special, *"\n .,:?ABCHQTWabcdefghijklmnopqrstuvwxyz"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    tokenizer.add_special_tokens(special)
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(model / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    settings |= {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    return model


@pytest.mark.torch
@pytest.mark.parametrize(
    ("use_chat_template", "tasks"), [(False, list(TASKS)), (True, ["choices", "begun_replies"])]
)
def test_every_answer_is_that_of_the_hf_model(tiny_model, folder, use_chat_template, tasks):
    keys = {"max_target_length": 64, "num_fewshot": 1, "use_chat_template": use_chat_template}
    largest, results = largest_difference_from_hf(tiny_model, folder, tasks, **keys)
    assert largest < 1e-4

    settings = results["task_settings"]
    assert settings["add_bos"] and settings["chat_template"] == (TEMPLATE if use_chat_template else None)
    assert settings["num_fewshot"]["choices"] == 1
    assert settings["max_target_length"] == 64 and settings["requests_cut"] and settings["harness_version"]


@pytest.mark.torch
@pytest.mark.download
def test_smollm2_scores_as_in_the_hf_model(folder):
    keys = {"max_target_length": 128, "tasks_limit": 2, "use_chat_template": True}
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    largest, results = largest_difference_from_hf(model, folder, ["choices"], **keys)
    assert largest < 1e-3 and not results["task_settings"]["add_bos"]


class CountCompilations(Callback):
    def __init__(self):
        self.count = 0
        self.after_step = []

    def __call__(self, event, seconds, **details):
        self.count += event.endswith("jaxpr_to_mlir_module_duration")

    def on_step(self, step, metrics):
        self.after_step.append(self.count)


def test_training_logs_the_scores_of_its_adapter_and_compiles_for_them_once(folder, tmp_path, capsys):
    keys = SMALL | {"tasks": ["choices", "stories", "replies"], "tasks_path": folder, "num_fewshot": 1}
    run = {"dataset_type": "synthetic", "base_output_directory": tmp_path, "steps": 5, "eval_interval": 2}
    run |= {"lora.enable_lora": True, "lora.lora_rank": 2, "lora.lora_alpha": 4}
    counter = CountCompilations()
    generator_state = random.getstate()
    jax.monitoring.register_event_duration_secs_listener(counter)
    try:
        with answers() as in_training:
            run_folder = train(micro(**keys, **run), callbacks=[counter])["run_folder"]
    finally:
        jax.monitoring.unregister_event_duration_listener(counter)
    assert counter.after_step[0] < counter.after_step[1] == counter.after_step[4]
    assert random.getstate() == generator_state
    assert "tasks after step 3: choices/acc " in capsys.readouterr().out

    name = "tasks/stories/bits_per_byte"
    rows = {row["step"]: row for row in read_metrics(run_folder) if name in row}
    assert list(rows) == [1, 3, 4] and rows[1][name] != rows[4][name] and "eval/avg_loss" not in rows[4]

    results_file = tmp_path / "results.json"
    with answers() as afterwards:
        evaluate(micro(**keys, load_parameters_path=run_folder, eval_steps=1, results_file=results_file))
    results = json.loads(results_file.read_text())
    assert afterwards == in_training
    assert results["tasks"]["stories"]["bits_per_byte,none"] == rows[4][name] and results["loss"]
    assert "|stories|" in capsys.readouterr().out


def test_each_task_samples_in_its_own_way_and_repeats_differ(tmp_path):
    sampled = {"do_sample": True, "temperature": 2, "top_k": 200, "top_p": 0.99, "max_gen_toks": 256}
    changed = {"generation_kwargs": sampled, "doc_to_text": "{{''}}"}
    greedy = {"doc_to_text": "{{''}}", "gen_prefix": None}
    folder = write_tasks(tmp_path, replies=changed, begun_replies=greedy)
    with answers() as found:
        evaluate(micro(**SMALL, tasks=["replies", "begun_replies"], tasks_path=folder))
    assert len({text for task, _, text in found if task == "replies"}) == 5
    assert len({text for task, _, text in found if task == "begun_replies"}) == 1


@pytest.mark.parametrize(
    ("changed", "keys", "message"),
    [
        ({"generation_kwargs": {"num_beams": 4}}, {}, "replies generates with num_beams=4"),
        ({"doc_to_text": "{{absent}}"}, {}, r"tasks=\[replies\].*'absent' is undefined"),
        ({"dataset_kwargs": {"data_files": "/absent.jsonl"}}, {}, "Cannot load.*absent.jsonl"),
        ({"unsafe_code": True}, {}, "would run code"),
        ({}, {"use_chat_template": True}, "no chat template"),
        ({}, {"tasks": ["choices"], "max_target_length": 8}, "do not fit in max_target_length=8"),
        ({}, {"tasks_path": "absent"}, "must be a local folder"),
    ],
)
def test_a_mistake_in_a_task_stops_a_run_before_it_compiles(tmp_path, capsys, changed, keys, message):
    keys = SMALL | {"tasks": ["replies"], "tasks_path": write_tasks(tmp_path, replies=changed)} | keys
    with pytest.raises(MaxtrainError, match=message):
        train(micro(**keys, dataset_type="synthetic", base_output_directory=tmp_path, eval_interval=100))
    assert "compiled in" not in capsys.readouterr().out


def test_an_unknown_task_is_refused_with_the_nearest_name_or_the_broken_file(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "lm_eval.tasks.manager.__file__", str(tmp_path / "none" / "manager.py")
    )  # to be quick
    config = micro(tasks=["choises"], tasks_path=write_tasks(tmp_path), dry_run=True)
    with pytest.raises(MaxtrainError, match=r"Unknown task choises\. Did you mean choices\?"):
        evaluate(config)
    (tmp_path / "choises.yaml").write_text("task: [choises")
    with pytest.raises(MaxtrainError, match=r"choises\.yaml, in tasks_path, is not valid YAML"):
        evaluate(config)
