"""A QLoRA run from start to export, and what is refused on the way. One run serves all of it."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

from maxtrain import load_model, save_model
from maxtrain.checkpoints.arrays import stored_shapes
from maxtrain.checkpoints.format import open_checkpoint
from maxtrain.checkpoints.sources import WeightSettings, weight_source
from maxtrain.config import values
from maxtrain.config.building import blueprint_for, mesh_for
from maxtrain.errors import CheckpointError, ConfigError
from maxtrain.export_hf import export_hf
from maxtrain.models.blueprint import weights_of
from maxtrain.train import train
from tests.huggingface import support
from tests.huggingface.support import configure, folder_of, our_logits
from tests.support import read_metrics

pytestmark = pytest.mark.xdist_group("lora")
QLORA = {"enable_lora": True, "lora_rank": 2, "lora_alpha": 4, "lora_weight_qtype": "nf4"}
QLORA["lora_module_path"] = "query|mlp.down"
A, B = (f"base_model.model.model.layers.1.mlp.down_proj.lora_{half}.weight" for half in "AB")


def tuning(folder, run_name, **keys):
    keys = {
        "hf_model": folder / "llama",
        "lora": QLORA,
        "trainable_parameters_mask": ["embedding", "head"],
        "steps": 3,
        **keys,
    }
    return configure(
        dataset_type="synthetic",
        per_device_batch_size=2,
        max_target_length=16,
        learning_rate=0.01,
        learning_rate_schedule_steps=3,
        remat_policy="none",
        enable_tensorboard=False,
        checkpoint_period=1,
        base_output_directory=folder,
        run_name=run_name,
        **keys,
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds the base `llama`, the `run`, and its `adapter` as a PEFT folder."""
    folder = tmp_path_factory.mktemp("lora")
    folder_of("llama", folder)
    train(tuning(folder, "run"))
    export_hf(
        configure(load_parameters_path=folder / "run", export_dir=folder / "adapter", export_adapter=True)
    )
    return folder


@pytest.fixture(scope="module")
def trained_logits(folder):
    return our_logits(load_parameters_path=folder / "run")


def read(config, *names):
    blueprint = blueprint_for(config, mesh_for(config))
    wanted = {name: blueprint.shapes[name] for name in names}
    return weight_source(WeightSettings.of(config)).read(blueprint, wanted)


def test_a_checkpoint_holds_only_what_was_trained_and_pins_the_rest(folder):
    checkpoint = open_checkpoint(str(folder / "run"))
    stored = stored_shapes(checkpoint.path / "weights")
    assert {name for name in stored if ".lora." not in name} == {"embedding", "head"} and len(stored) == 6
    assert json.loads((checkpoint.path / "about/metadata").read_text())["format_version"] == 2
    assert checkpoint.origin["hf_model"] == checkpoint.base["keys"]["hf_model"] == str(folder / "llama")


def test_the_mask_trains_the_embedding_and_head_beside_the_adapter_and_they_are_exported(folder):
    exported = safetensors.numpy.load_file(folder / "adapter/adapter_model.safetensors")
    options = json.loads((folder / "adapter/adapter_config.json").read_text())
    assert sorted(options["modules_to_save"]) == ["embed_tokens", "lm_head"]
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        assert (
            1e-3 < abs(exported[f"base_model.model.{name}"] - support.tensors_of("llama")[name]).max() < 0.1
        )


def test_a_run_resumes_exactly_from_a_base_that_has_moved(folder, tmp_path):
    shutil.copytree(folder / "run", tmp_path / "run", ignore=shutil.ignore_patterns("2"))
    shutil.copytree(folder / "llama", tmp_path / "llama")
    train(tuning(tmp_path, "run"))
    losses = [[row["learning/loss"] for row in read_metrics(place / "run")] for place in (folder, tmp_path)]
    assert losses[0] == losses[1]
    last, again = (open_checkpoint(str(place / "run")) for place in (folder, tmp_path))
    sums = [json.loads((one.path / "about/checksums").read_text())["arrays"] for one in (last, again)]
    assert sums[0] == sums[1] and again.base["keys"]["hf_model"] == str(tmp_path / "llama")


def test_a_base_with_one_other_value_is_noticed_on_loading_and_on_resuming(folder, tmp_path):
    tensors = support.tensors_of("llama")
    tensors["model.layers.1.mlp.up_proj.weight"][3, 5] += 1e-3
    support.write_folder(tmp_path / "llama", support.recorded("llama")["config"], tensors)
    with pytest.raises(CheckpointError, match=r"base of the adapter .* has changed"):
        load_model(configure(hf_model=tmp_path / "llama", hf_lora_adapter_path=folder / "run"))
    shutil.copytree(folder / "run", tmp_path / "run")
    with pytest.raises(CheckpointError, match=r"base of the adapter .* has changed"):
        train(tuning(tmp_path, "run", steps=4))
    with pytest.raises(CheckpointError, match=r"lora.lora_rank was 2 and is 3"):
        train(tuning(folder, "run", lora=QLORA | {"lora_rank": 3}))


def test_a_new_run_goes_on_from_the_adapter_and_its_origin_names_that_step(folder):
    from maxtrain.training.provenance import origin_of

    config = configure(load_parameters_path=folder / "run")
    assert (config.lora.enable_lora, config.lora.lora_rank, config.lora.lora_weight_qtype) == (True, 2, "nf4")
    origin = origin_of(config, None, is_own=False)
    assert origin["lora.lora_restore_path"] == str(folder / "run/checkpoints/2")
    b = "layers.0:2:1.mlp.down.lora.b"
    exported = safetensors.numpy.load_file(folder / "adapter/adapter_model.safetensors")
    np.testing.assert_array_equal(read(values.replaced(config, origin), b)[b][1].T, exported[B])


@pytest.mark.slow
def test_the_merged_model_has_the_logits_that_were_trained_and_is_rounded_once(folder, trained_logits):
    export_hf(configure(load_parameters_path=folder / "run", export_dir=folder / "merged"))
    np.testing.assert_allclose(our_logits(hf_model=folder / "merged"), trained_logits, rtol=0, atol=1e-4)
    assert abs(trained_logits - support.expected_logits("llama")).max() > 0.01

    # Without the packing, the update goes into the base as it is stored.
    keys = {"lora": {"enable_lora": False, "lora_weight_qtype": ""}, "weight_dtype": "bfloat16"}
    name = "layers.0:2:1.mlp.down.kernel"
    merged = read(configure(load_parameters_path=folder / "run", **keys), name)[name][1].T
    adapter = safetensors.numpy.load_file(folder / "adapter/adapter_model.safetensors")
    wide = support.tensors_of("llama")["model.layers.1.mlp.down_proj.weight"] + 2 * adapter[B] @ adapter[A]
    assert np.mean(merged == wide.astype(merged.dtype)) > 0.999


def test_a_peft_folder_brings_its_base_rank_and_modules(folder, trained_logits):
    config = configure(lora={"lora_restore_path": folder / "adapter", "lora_weight_qtype": "nf4"})
    np.testing.assert_array_equal(load_model(config)(support.INPUTS), trained_logits)
    with pytest.raises(ConfigError, match="lora_rank=4, but the adapter named has 2"):
        configure(lora={"lora_restore_path": folder / "adapter", "lora_rank": 4})


def renamed(tensors, old, new):
    return {name.replace(old, new): x for name, x in tensors.items()}


def without(tensors, word):
    return {name: x for name, x in tensors.items() if word not in name}


SPOILT = {
    "no key matches": (lambda t: renamed(t, "layers.", "blocks."), {}, "blocks.0.* has no place"),
    "a layer too many": (lambda t: t | renamed(t, "layers.1", "layers.2"), {}, "layers.2.* has no place"),
    "half of a pair": (lambda t: without(t, B), {}, "layers.1.mlp.down_proj.lora_B.weight is missing"),
    "a whole pair": (lambda t: without(t, "1.mlp"), {}, "update of model.layers.1.mlp.down_proj is missing"),
    "a whole module": (lambda t: without(t, "q_proj"), {}, "update of .*q_proj is missing"),
    "a saved module": (lambda t: without(t, "lm_head"), {}, "lm_head.weight is missing"),
    "not targeted": (dict, {"layers_to_transform": 0}, "layers.1.* is not among the target_modules"),
    "another rank": (dict, {"r": 3}, r"has shape \(2, 36\), not \(3, 36\)"),
    "dora": (dict, {"use_dora": True}, "use_dora=true is not implemented"),
    "pissa": (dict, {"init_lora_weights": "pissa"}, "rewrites the base"),
    "malformed": (dict, {"rank_pattern": {"(": 2}}, "rank_pattern=.* is malformed"),
}


@pytest.mark.parametrize("fault", SPOILT)
def test_a_tensor_that_is_left_over_or_missing_is_an_error(fault, folder, tmp_path):
    change, options, message = SPOILT[fault]
    tensors = safetensors.numpy.load_file(folder / "adapter/adapter_model.safetensors")
    safetensors.numpy.save_file(change(tensors), tmp_path / "adapter_model.safetensors")
    options = json.loads((folder / "adapter/adapter_config.json").read_text()) | options
    (tmp_path / "adapter_config.json").write_text(json.dumps(options))
    with pytest.raises(CheckpointError, match=message):
        load_model(configure(hf_lora_adapter_path=tmp_path))


def test_what_peft_cannot_hold_and_an_export_over_the_base_are_refused(folder, tmp_path):
    config = configure(hf_model=folder / "llama", lora={"enable_lora": True, "lora_module_path": "query"})
    weights = weights_of(load_model(config))
    weights["layers.0:2:1.mlp.up.kernel"] *= 2
    save_model(weights, config, tmp_path / "saved")
    keys = {"load_parameters_path": tmp_path / "saved", "export_adapter": True}
    with pytest.raises(ConfigError, match=r"cannot write layers.mlp.up.kernel"):
        export_hf(configure(**keys, export_dir=tmp_path / "out"))
    with pytest.raises(ConfigError, match="the adapter's own base"):
        export_hf(configure(load_parameters_path=folder / "run", export_dir=folder / "llama"))
    with pytest.raises(ConfigError, match="has no adapter"):
        export_hf(configure(hf_model=folder / "llama", export_adapter=True, export_dir=tmp_path / "out"))
