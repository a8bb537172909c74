import json

import pytest

from maxtrain.errors import ConfigError
from maxtrain.train_compile import train_compile
from tests.support import command, tiny


def compile_for(tmp_path, **keys):
    done = command("train_compile", "base.yml", tiny=True, results_file=tmp_path / "results.json", **keys)
    return json.loads((tmp_path / "results.json").read_text()), done.stdout


@pytest.mark.slow
def test_a_rehearsal_reports_each_devices_share_and_the_collectives(tmp_path):
    mesh = {"cpu_devices": 4, "ici_context_parallelism": 2, "per_device_batch_size": 1}
    results, printed = compile_for(tmp_path, **mesh, memory_limit_gb=0.001)
    # Float32 weights and two moments, over four devices. The norms and the batch add a little.
    assert results["argument_bytes"] == pytest.approx(results["parameters"] * 12 / 4, rel=0.01)
    assert results["temp_bytes"] > 0 and results["fits"] is False
    assert {"all-gather", "all-to-all"} <= results["collectives"].keys()
    assert "fits:         no" in printed


@pytest.mark.parametrize("keys", [{}, {"compile_topology": "v5p-8", "cpu_devices": 2}])
def test_exactly_one_target_must_be_named(keys):
    with pytest.raises(ConfigError, match="cpu_devices"):
        train_compile(tiny(**keys))


@pytest.mark.tpu_compile
def test_splash_and_megablox_compile_for_a_tpu_mesh(tmp_path):
    """gpt-oss has windows, sinks and experts, and the built-in corpus is packed."""
    results, _ = compile_for(
        tmp_path,
        model_name="gpt-oss-20b",
        compile_topology="v5e-8",
        ici_expert_parallelism=4,
        ici_context_parallelism=2,
        per_device_batch_size=0.5,
        max_target_length=256,
        layer_types="[local_sliding]",
    )
    assert results["fits"] is True and "all-to-all" in results["collectives"]
    kernels = " ".join(results["kernels"])
    for name in ("splash_mha_fwd", "splash_mha_dkv", "gmm", "tgmm"):
        assert name in kernels


@pytest.mark.tpu_compile
def test_a_model_too_large_for_the_chip_is_reported_as_not_fitting(tmp_path):
    sizes = {"vocab_size": 2**18, "base_emb_dim": 4096, "per_device_batch_size": 1}
    results, _ = compile_for(tmp_path, compile_topology="v5e-1", **sizes)
    assert results["fits"] is False
    assert results["argument_bytes"] == pytest.approx(results["parameters"] * 12, rel=0.01)
