"""A real model from the hub, there and back."""

import json

import numpy as np
import pytest

from maxtrain.evaluate import evaluate
from tests.huggingface.support import configure, our_logits
from tests.support import command

pytestmark = [pytest.mark.download, pytest.mark.torch]
MODEL = "HuggingFaceTB/SmolLM2-135M"
TEXTS = [
    "The lighthouse keeper climbed the stairs at dusk, and found that the lamp was already lit.",
    "def mean(values):\n    return sum(values) / len(values)\n",
    "Water boils at 100 °C at sea level.",
]
SMALL_RUN = {"dtype": "float32", "per_device_batch_size": 1, "max_target_length": 64}


@pytest.fixture
def texts(tmp_path):
    file = tmp_path / "texts.jsonl"
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    return file


def their_loss(judge, name):
    model, tokenizer = judge.load(name), judge.transformers.AutoTokenizer.from_pretrained(name)
    documents = [tokenizer(text, return_tensors="pt").input_ids for text in TEXTS]
    with judge.torch.no_grad():
        losses = [model(ids, labels=ids).loss.item() for ids in documents]
    return np.average(losses, weights=[ids.numel() - 1 for ids in documents])


def our_loss(texts, **weights):
    return evaluate(configure(dataset_path=texts, **SMALL_RUN, **weights))["loss"]


def test_it_gives_the_logits_of_transformers(judge):
    ids = np.array([judge.transformers.AutoTokenizer.from_pretrained(MODEL)(TEXTS[0]).input_ids])
    ours, theirs = our_logits(ids, hf_model=MODEL), judge.logits_of(judge.load(MODEL), ids)
    print("largest difference at each position:", abs(ours - theirs).max(-1)[0])
    np.testing.assert_allclose(ours[:, 1:], theirs[:, 1:], rtol=0, atol=1e-4)
    # At the first position, transformers in float32 is itself 1.3e-4 from transformers in float64.
    np.testing.assert_allclose(ours[:, 0], theirs[:, 0], rtol=0, atol=1e-5 * abs(theirs).max())


def test_transformers_gives_our_loss_before_and_after_fine_tuning(judge, texts, tmp_path):
    before = our_loss(texts, hf_model=MODEL)
    expected_before = their_loss(judge, MODEL)
    run = {"base_output_directory": tmp_path, "run_name": "tuned", "steps": 3, "num_epoch": 9}
    run |= {"learning_rate": 1e-4, "warmup_steps_fraction": 0}
    command("train", "base.yml", hf_model=MODEL, dataset_path=texts, **run, **SMALL_RUN)
    command("export_hf", "base.yml", load_parameters_path=tmp_path / "tuned", export_dir=tmp_path / "out")
    after = our_loss(texts, load_parameters_path=tmp_path / "tuned")
    expected_after = their_loss(judge, tmp_path / "out")
    print(f"before {before:.6f} and {expected_before:.6f}, after {after:.6f} and {expected_after:.6f}")
    assert (before, after) == pytest.approx((expected_before, expected_after), abs=1e-3)
    assert after < before - 0.1
