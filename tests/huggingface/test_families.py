"""Every family computes what transformers recorded for the same weights."""

import numpy as np
import pytest

from tests.huggingface import cases, support

# One with experts and one without; the rest train in the slow run.
_QUICK = ("gemma2", "gpt-oss")


@pytest.mark.parametrize("case", cases.ALL)
def test_logits_are_those_of_transformers(case, tmp_path):
    logits = support.our_logits(hf_model=support.folder_of(case, tmp_path))
    np.testing.assert_allclose(logits, support.expected_logits(case), rtol=0, atol=1e-4)


@pytest.mark.parametrize("case", ["gemma3", "deepseek"])
def test_unscanned_layers_give_the_same_logits(case, tmp_path):
    logits = support.our_logits(hf_model=support.folder_of(case, tmp_path), scan_layers=False)
    np.testing.assert_allclose(logits, support.expected_logits(case), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=() if case in _QUICK else pytest.mark.slow) for case in cases.CASES]
)
def test_adamw_steps_give_the_losses_of_transformers(case, tmp_path):
    expected = support.recorded(case)["losses"]
    assert expected[0] - expected[-1] > 0.1, "the steps must matter far more than the tolerance"
    losses = support.our_losses(support.folder_of(case, tmp_path))
    np.testing.assert_allclose(losses, expected, rtol=0, atol=1e-3)
