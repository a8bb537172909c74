"""MaxDiffusion's TFRecords, as written by the wire format alone."""

import contextlib

import ml_dtypes
import numpy as np
import pytest

from maxtrain.data.latents import tfrecords
from maxtrain.data.latents.tensors import parse_tensor
from maxtrain.errors import DataError
from tests.diffusion.data_support import (
    first_batch,
    flux,
    open_data,
    read_steps,
    serialized,
    wan,
    wan_record,
    write_records,
)


def test_any_tensor_is_read_back_and_a_damaged_one_raises_nothing_else():
    random = np.random.default_rng(0)
    for _ in range(200):
        dtype = [np.float32, np.float16, ml_dtypes.bfloat16][random.integers(3)]
        values = random.standard_normal(random.integers(1, 6, random.integers(1, 4))).astype(dtype)
        content = serialized(values, listed=random.random() < 0.5)
        np.testing.assert_array_equal(parse_tensor(content), values.astype(np.float32), strict=True)
        with pytest.raises(ValueError):
            parse_tensor(content[:-1])
        damaged = bytearray(content)
        damaged[random.integers(len(content))] = random.integers(128)
        with contextlib.suppress(ValueError):
            parse_tensor(bytes(damaged))


def test_wan_records_bring_their_size_text_length_and_timesteps(tmp_path, caplog):
    records = [wan_record(seed, (2, 4, 6), length=7) | {"timesteps": 125 * seed} for seed in range(3)]
    write_records(tmp_path / "file_00-2.tfrec", records[:2])
    write_records(tmp_path / "file_01-4.tfrec", records[2:])
    write_records(tmp_path / "file_02-6.tfrec", [])  # MaxDiffusion often leaves an empty last file.
    config = wan(dataset_path=tmp_path)
    batch = first_batch(config, 3)
    np.testing.assert_array_equal(batch["latents"], [record["latents"] for record in records])
    np.testing.assert_array_equal(batch["text"], [record["encoder_hidden_states"] for record in records])
    assert batch["sigma"].tolist() == [0, 0.125, 0.25]
    assert "keep their size of 8x12x5" in caplog.text

    training = open_data(config)
    assert training.dictated_keys() == {"max_sequence_length": 7}
    assert "sigma" not in read_steps(training, 3)[0][0]


def test_flux_records_are_unpacked_by_their_position_ids(tmp_path):
    random = np.random.default_rng(0)
    latents = random.standard_normal((3, 4, 6)).astype(ml_dtypes.bfloat16)
    places = [(row, column) for row in range(2) for column in range(3)]
    record = {
        "pixel_values": np.array(
            [latents[:, 2 * r : 2 * r + 2, 2 * c : 2 * c + 2].ravel() for r, c in places]
        ),
        "input_ids": np.zeros((4, 3), ml_dtypes.bfloat16),
        "text_embeds": random.standard_normal((4, 6), np.float32),
        "prompt_embeds": random.standard_normal(5, np.float32),
        "img_ids": np.array([(0, *place) for place in places], np.float32),
    }
    batch = first_batch(flux(dataset_path=write_records(tmp_path / "no_ending", [record])), 1)
    np.testing.assert_array_equal(batch["latents"][0, :, 0], latents.astype(np.float32))
    np.testing.assert_array_equal(batch["text"][0], record["text_embeds"])
    np.testing.assert_array_equal(batch["pooled"][0], record["prompt_embeds"])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"latents": np.full((3, 3, 8, 8), np.nan, np.float32)}, "latents holds values that are not finite"),
        ({"latents": np.ones((16, 3, 8, 8), np.float32)}, "latent_channels=16, but the model has"),
        ({"latents": np.ones((3, 3, 7, 8), np.float32)}, "does not divide"),
        ({"latents": 3}, "not a serialized tensor"),
        ({"encoder_hidden_states": np.ones((5, 6), np.float32)}, "5 tokens, and the first record's 4"),
    ],
)
def test_a_bad_record_is_refused_by_its_place(tmp_path, change, words):
    path = write_records(tmp_path / "a.tfrec", [wan_record(0), wan_record(1) | change])
    with pytest.raises(DataError, match=rf"a.tfrec, the record at byte [1-9].*{words}"):
        first_batch(wan(dataset_path=path), 1)


def test_a_cut_file_and_another_models_records_are_refused(tmp_path):
    path = write_records(tmp_path / "a.tfrec", [wan_record(0)])
    with pytest.raises(DataError, match=r"needs pixel_values.*holds encoder_hidden_states, latents"):
        first_batch(flux(dataset_path=path), 1)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(DataError, match="truncated"):
        first_batch(wan(dataset_path=path), 1)


def test_a_turned_record_in_large_data_is_refused_when_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(tfrecords, "_READ_WHOLE_BYTES", 0)
    path = write_records(tmp_path / "a.tfrec", [wan_record(0, (1, 4, 6)), wan_record(1, (1, 6, 4))])
    with pytest.raises(DataError, match=r"6x4, but .* 4x6"):
        read_steps(open_data(wan(dataset_path=path)), 2)
