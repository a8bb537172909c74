"""Checksums, and paths with characters that a pattern or a URL would give a meaning."""

import json
import re
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath

from maxtrain.checkpoints import arrays, device_checksums, store
from maxtrain.checkpoints.checksums import checksum_on_host
from maxtrain.checkpoints.format import open_checkpoint
from maxtrain.checkpoints.saving import Contents, Saver
from maxtrain.errors import CheckpointError, ConfigError
from maxtrain.runtime.paths import absolute
from maxtrain.train import train
from tests.support import tiny

ODD_NAME = "sweep[1] **?{a,b}%20#é字"
VALUES = np.random.default_rng(0).normal(size=(3, 2, 700)).astype(np.float32)


def save(folder, steps):
    saver = Saver(folder, keep=0, in_background=True)
    for step in steps:
        weights = {"a": jnp.asarray(VALUES[0]), "b": jnp.asarray(VALUES[1])}
        optimizer = {"mu.a": jnp.asarray(VALUES[2]), "count": jnp.int32(step)}
        about = {"config": {"steps": 9, "spare": 1}, "data_position": {}, "loss": 1.5}
        saver.save(
            Contents(step, weights, optimizer, about, lambda path: (path / "t.model").write_text("ab"))
        )
    saver.close()


def read(run, item="weights", dtype=None):
    folder = open_checkpoint(str(run)).path / item
    place = jnp.zeros(()).sharding
    shapes = arrays.stored_shapes(folder)
    wanted = {name: x.update(dtype=dtype or x.dtype, sharding=place) for name, x in shapes.items()}
    return arrays.restore_arrays(folder, wanted)


def flip(file, at):
    content = bytearray(file.read_bytes())
    content[at] ^= 1
    file.write_bytes(content)


def flip_a_value(folder):
    """The values are random, so they are stored almost as they are, and fill the largest file."""
    largest = max(folder.rglob("d/*"), key=lambda path: path.stat().st_size)
    flip(largest, 2000)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved") / ODD_NAME
    save(absolute(folder), range(3))
    return folder


@pytest.fixture
def run(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / ODD_NAME)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.bool_, jnp.complex64])
def test_host_and_devices_give_the_checksum_of_a_plain_loop(dtype):
    x = np.random.default_rng(0).normal(size=(3, 4, 5)).round(1).astype(dtype)
    expected = 0
    for index, word in enumerate(np.frombuffer(x.tobytes(), f"u{min(x.itemsize, 4)}").tolist()):
        word = (word + index * 0x9E3779B1) % 2**32
        word = (word ^ word >> 16) * 0x85EBCA6B % 2**32
        expected = (expected + (word ^ word >> 15)) % 2**32
    assert checksum_on_host(x) == device_checksums._on_devices(x).item() == expected
    assert (checksum_on_host(x[:1]) + checksum_on_host(x[1:], first_index=20)) % 2**32 == expected


def test_every_flipped_bit_and_a_swap_change_the_checksum():
    words = VALUES[0, 0, :4].view(np.uint32)
    flipped = [words ^ np.uint32(1 << bit) * (np.arange(4) == at) for at in range(4) for bit in range(32)]
    assert checksum_on_host(words) not in [checksum_on_host(x) for x in [*flipped, words[::-1]]]


def test_a_cast_is_made_a_group_at_a_time_and_after_the_check(run, monkeypatch):
    groups, real = [], store.read_arrays
    monkeypatch.setattr("maxtrain.checkpoints.groups._GROUP_BYTES", VALUES[0].nbytes)
    monkeypatch.setattr(store, "read_arrays", lambda *given: groups.append(list(given[1])) or real(*given))
    np.testing.assert_array_equal(read(run, dtype=jnp.bfloat16)["b"], VALUES[1].astype(jnp.bfloat16))
    assert groups == [["a"], ["b"]]
    flip_a_value(run / "2/weights")
    with pytest.raises(CheckpointError, match="Step 2 is damaged"):
        read(run, dtype=jnp.bfloat16)


def test_the_step_that_is_named_whole_has_been_read(run):
    flip_a_value(run / "2/weights")
    flip_a_value(run / "1/optimizer")
    with pytest.raises(
        CheckpointError, match=r"(?s)Step 2 is damaged.*whole checkpoint is step 0.*steps 2, 1"
    ):
        read(run)
    flip(run / "0/weights/_METADATA", 30)
    with pytest.raises(CheckpointError, match="No other checkpoint beside it is whole"):
        read(run)


@pytest.mark.parametrize(
    "name",
    ["about/metadata", "about/checksums", "tokenizer/t.model", "weights/_METADATA", "weights/_sharding"],
)
def test_a_flipped_bit_in_a_small_file_is_damage(run, name):
    shutil.rmtree(run / "0")
    file = run / "2" / name
    for at in np.random.default_rng(0).integers(0, file.stat().st_size, 4):
        flip(file, at)
        with pytest.raises(CheckpointError, match=r"Step 2 is damaged.*whole checkpoint is step 1"):
            read(run)
        flip(file, at)


def test_an_edit_of_the_metadata_is_noted_and_a_later_format_comes_first(run, caplog):
    file = run / "2/about/metadata"
    about = json.loads(file.read_text())
    file.write_text(json.dumps(about | {"config": {"steps": 9}}))
    assert open_checkpoint(str(run)).config == {"steps": 9} and "was edited" in caplog.text
    file.write_text(json.dumps(about | {"format_version": 3}))
    with pytest.raises(CheckpointError, match=r"(?s)format version 3.*Upgrade.*Step 2 is damaged"):
        open_checkpoint(str(run))


def test_a_checkpoint_that_the_first_release_wrote_under_brackets_is_read_and_left_as_it_is(tmp_path):
    run = tmp_path / "sweep[1]"
    save(epath.Path(run), [0])  # With a path of etils' own, Orbax writes no index.
    (run / "0/about/checksums").unlink()
    before = sorted(run.rglob("*"))
    np.testing.assert_array_equal(read(run)["a"], VALUES[0])
    assert sorted(run.rglob("*")) == before and run / "0/weights/manifest.ocdbt" not in before


@pytest.mark.parametrize(("name", "part"), [("a\\b", "\\"), ("logs:", "gs:"), ("a.__lock", ".__lock")])
def test_a_name_that_orbax_cannot_use_is_refused_before_training(tmp_path, name, part):
    with pytest.raises(ConfigError, match=f"run_name leads to .* {re.escape(repr(part))}"):
        train(tiny(base_output_directory=str(tmp_path), run_name=name))
