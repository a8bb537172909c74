import json
import platform

import jax
import pytest

from maxtrain.kernels.attention.blockwise import _Tiling
from tests.fingerprints.refresh import (
    CASES,
    DIGESTS,
    EXPECTED,
    JAX_VERSION,
    digest,
    fingerprint,
    lower,
    operations,
)

pytestmark = pytest.mark.skipif(
    (jax.__version__, platform.machine(), jax.default_backend()) != (JAX_VERSION, "x86_64", "cpu"),
    reason=f"the fingerprints are for jax {JAX_VERSION} on an x86 CPU",
)


def expected(case):
    return json.loads(EXPECTED.read_text())[case]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_training_step_is_unchanged(case):
    """The very program that gave these figures need not be compiled again. One case checks the compiler."""
    lowered = lower(case)
    is_recorded = digest(lowered, expected(case)) == json.loads(DIGESTS.read_text()).get(case)
    if not is_recorded or case == CASES[0]:
        assert fingerprint(lowered) == expected(case), "If it was meant to change, run `make fingerprints`."


def test_a_needless_reshape_of_the_attention_scores_is_caught(monkeypatch):
    assert operations(lower("gemma2 bf16")) == expected("gemma2 bf16")["operations"]
    scores = _Tiling.scores

    def reshaped(*arguments):
        x = scores(*arguments)
        return x.reshape(-1, *x.shape[2:]).reshape(x.shape)

    monkeypatch.setattr(_Tiling, "scores", reshaped)
    jax.clear_caches()
    planted = operations(lower("gemma2 bf16"))
    jax.clear_caches()
    assert planted["reshape"] > expected("gemma2 bf16")["operations"]["reshape"]
