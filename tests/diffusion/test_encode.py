"""`maxtrain encode`, and the cache that it writes."""

import json
import os
import shutil
import weakref

import ml_dtypes
import numpy as np
import pyarrow
import pytest
from PIL import Image
from pyarrow import parquet

from maxtrain.diffusion import encoding
from maxtrain.diffusion.encoders.choice import autoencoder_for, text_encoder_for
from maxtrain.encode import encode
from maxtrain.errors import ConfigError, DataError
from tests.diffusion.data_support import (
    first_batch,
    flux,
    noise,
    open_data,
    read_steps,
    wan,
    write_clip,
    write_pictures,
)
from tests.support import tiny


@pytest.fixture
def folder(tmp_path):
    return write_pictures(tmp_path / "photos [1]", [(16, 16)] * 3)


@pytest.fixture
def encoded(monkeypatch):
    """Gathers what the encoders are given, and checks that only one of them is alive at a time."""
    seen, alive = [], weakref.WeakSet()

    class Watched:
        def __init__(self, encoder):
            assert not alive
            alive.add(self)
            self._encoder = encoder

        def encode(self, inputs, *length):
            seen.extend(inputs if length else ["a picture"])
            return self._encoder.encode(inputs, *length)

    monkeypatch.setattr(encoding, "autoencoder_for", lambda config: Watched(autoencoder_for(config)))
    monkeypatch.setattr(encoding, "text_encoder_for", lambda config: Watched(text_encoder_for(config)))
    return seen


def assert_holds(batch, config, seeds, captions):
    pixels = np.array([[noise(seed, 16, 16)] for seed in seeds], np.float32) / 127.5 - 1
    text, pooled = text_encoder_for(config).encode(captions, 4)
    np.testing.assert_allclose(batch["latents"], autoencoder_for(config).encode(pixels), atol=1e-5)
    np.testing.assert_array_equal(batch["text"], text.astype(config.dtype))
    np.testing.assert_array_equal(batch["pooled"], pooled)


def test_what_is_skipped_is_named_and_counted_and_no_bucket_is_dropped(folder, tmp_path, capsys):
    (folder / "0.txt").unlink()
    (folder / "1.png").write_text("damaged")
    for name, count in ("long", 12), ("middling", 7), ("short", 3):
        write_clip(folder / f"{name}.mp4", noise(0, count, 24, 40))
        (folder / f"{name}.txt").write_text(name)
    results = encode(wan(dataset_path=folder, results_file=tmp_path / "results.json"))
    assert results == json.loads((tmp_path / "results.json").read_text())
    assert (results["examples"], results["skipped"]) == (3, 3)
    assert results["buckets"] == {"12x20x9": 1, "12x20x5": 1, "16x16": 1}
    output, bars = capsys.readouterr()
    for words in ("Skipped: 3", "0.png: it has no caption", "1.png: it cannot be read", "3 frames at 16"):
        assert words in output
    assert "encoding pictures: 100%" in bars


def test_only_what_changed_is_encoded_again_and_nothing_stale_is_served(folder, encoded):
    (folder / "2.txt").write_text("picture 1")
    config = flux(dataset_path=folder)
    assert_holds(first_batch(config, 3), config, [0, 1, 2], ["picture 0", "picture 1", "picture 1"])
    assert sorted(encoded) == ["", *["a picture"] * 3, "picture 0", "picture 1"]

    encoded.clear()
    before = (folder / "0.png").stat()
    Image.fromarray(noise(7, 16, 16)).save(folder / "0.png")
    os.utime(folder / "0.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    (folder / "1.txt").write_text("edited")
    assert_holds(first_batch(config, 3), config, [7, 1, 2], ["picture 0", "edited", "picture 1"])
    assert encoded == ["a picture", "edited"]
    assert first_batch(flux(dataset_path=folder, resolution=8), 3)["latents"].shape == (3, 3, 1, 4, 4)


def test_an_encoding_that_was_cut_short_goes_on(folder, tmp_path, encoded, monkeypatch):
    def interrupt(config):
        raise KeyboardInterrupt

    config = flux(dataset_path=folder, latent_cache_path=tmp_path / "cache")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(encoding, "text_encoder_for", interrupt)
        encode(config)
    with pytest.raises(DataError, match="did not finish"):
        first_batch(flux(dataset_path=tmp_path / "cache"), 1)
    assert encode(config)["examples"] == 3
    assert encoded.count("a picture") == 3


@pytest.mark.parametrize("has_own_cache", [False, True])
def test_a_process_encodes_its_share_and_then_what_it_still_lacks(
    folder, encoded, monkeypatch, has_own_cache
):
    def meet_the_other(_):
        if not has_own_cache:
            with monkeypatch.context() as other:
                other.setattr(encoding.process, "place", lambda: (0, 1))
                encode(config)

    config = flux(dataset_path=folder)
    monkeypatch.setattr(encoding.process, "place", lambda: (1, 2))
    monkeypatch.setattr(encoding.process, "gather", meet_the_other)
    assert_holds(first_batch(config, 3), config, range(3), [f"picture {number}" for number in range(3)])
    assert len(encoded) == 3 + 4


def test_a_cache_alone_is_refused_when_it_is_stale_or_made_otherwise(folder, tmp_path):
    cache = encode(flux(dataset_path=folder, latent_cache_path=folder / "cache"))["cache"]
    for keys, words in [
        ({"resolution": 32}, "height=16 and width=16"),
        ({"max_sequence_length": 8}, "max_sequence_length=4"),
        ({"text_dim": 7}, "other encoders"),
    ]:
        for data in ({"dataset_path": cache}, {"dataset_path": folder, "latent_cache_path": cache}):
            with pytest.raises(DataError, match=f"it was made with {words}"):
                first_batch(flux(**data, **keys), 1)
    (folder / "1.txt").write_text("edited")
    with pytest.raises(DataError, match=r"stale, since these have changed: 1\.png"):
        first_batch(flux(dataset_path=cache), 1)

    moved = shutil.move(cache, tmp_path / "moved")
    shutil.rmtree(folder)
    config = flux(dataset_path=moved, dtype="bfloat16")
    assert_holds(first_batch(config, 2), config, [0, 1], ["picture 0", "picture 1"])
    for file in (moved / "latents").iterdir():
        file.write_bytes(file.read_bytes()[:-40])
    with pytest.raises(DataError, match="missing or damaged"):
        first_batch(config, 1)


def test_text_in_bfloat16_serves_no_float32_run(folder):
    config = flux(dataset_path=folder, dtype="bfloat16")
    batch = first_batch(config, 1)
    assert batch["text"].dtype == ml_dtypes.bfloat16
    assert_holds(batch, config, [0], ["picture 0"])
    with pytest.raises(DataError, match="dtype=bfloat16"):
        first_batch(flux(dataset_path=encode(config)["cache"]), 1)


def test_a_dropped_caption_is_the_empty_prompt(folder):
    config = flux(dataset_path=folder, caption_dropout_rate=1, enable_data_shuffling=False)
    assert_holds(read_steps(open_data(config), 3)[0][0], config, range(3), [""] * 3)


def test_latents_that_are_not_finite_are_not_stored(folder, monkeypatch):
    autoencoder = autoencoder_for(flux())
    monkeypatch.setattr(type(autoencoder), "encode", lambda self, pixels: np.full((1, 3, 1, 8, 8), np.inf))
    with pytest.raises(DataError, match=r"0\.png is not finite"):
        encode(flux(dataset_path=folder))
    assert not list(folder.rglob("*.safetensors.gz"))


@pytest.mark.parametrize("reader", ["ours", pytest.param("hf", marks=pytest.mark.slow)])
def test_pictures_in_a_table(folder, tmp_path, reader):
    files = [{"bytes": (folder / f"{number}.png").read_bytes(), "path": None} for number in range(3)]
    path = tmp_path / "a.parquet"
    parquet.write_table(pyarrow.table({"photo": files, "words": ["one", None, "three"]}), path)
    keys = {"dataset_path": path}
    if reader == "hf":
        datasets = pytest.importorskip("datasets")
        datasets.Dataset(parquet.read_table(path)).cast_column("photo", datasets.Image()).to_parquet(path)
        keys = {"hf_path": "parquet", "hf_train_files": path}
    config = flux(**keys, image_column="photo", caption_column="words", base_output_directory=tmp_path)
    assert_holds(first_batch(config, 2), config, [0, 2], ["one", "three"])


def test_a_dry_run_writes_nothing_and_mistakes_are_refused(folder, tmp_path):
    (folder / "0.txt").unlink()
    results = encode(flux(dataset_path=folder, dry_run=True))
    assert (results["examples"], results["skipped"]) == (2, 1)
    assert len(list(folder.iterdir())) == 5
    with pytest.raises(ConfigError, match="for diffusion models"):
        encode(tiny(dataset_path=folder))
    with pytest.raises(DataError, match="holds other files"):
        encode(flux(dataset_path=folder, latent_cache_path=folder))
    with pytest.raises(DataError, match="mixture"):
        encode(flux(dataset_path=f"{folder},1;{folder},2"))
    for caption in folder.glob("*.txt"):
        caption.unlink()
    with pytest.raises(DataError, match=r"(?s)no picture or clip with a caption.*2\.png"):
        encode(flux(dataset_path=folder))


def test_splits_are_subfolders_and_evaluation_files_are_not_trained_on(tmp_path):
    write_pictures(tmp_path / "train", [(16, 16)] * 3)
    write_pictures(tmp_path / "test", [(16, 16)] * 2)
    config = flux(dataset_path=tmp_path, eval_split="test", latent_cache_path=tmp_path / "cache")
    assert encode(config)["examples"] == 3
    assert first_batch(config, 4)["documents"].sum() == 2
    with pytest.raises(DataError, match="train_split=other needs the subfolders"):
        encode(flux(dataset_path=tmp_path, train_split="other"))
    (tmp_path / "train").rename(tmp_path / "all")
    results = encode(flux(dataset_path=tmp_path, eval_dataset_path=tmp_path / "test"))
    assert (results["examples"], results["evaluation"]["examples"]) == (3, 2)


def test_metadata_as_other_tools_write_it_and_a_cache_that_remembers_its_columns(tmp_path, caplog):
    folder = write_pictures(tmp_path / "photos", [(16, 16)] * 3)
    (folder / "phone.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(12))
    rows = [{"video": str(folder / "0.png"), "Prompt": "a"}, {"video": "1.png"}]
    rows += [{"video": name, "Prompt": "c"} for name in ("2.png", "phone.heic")]
    (folder / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    results = encode(flux(dataset_path=folder, image_column="video", caption_column="prompt"))
    reasons = {one["name"]: one["reason"] for one in results["skipped_files"]}
    assert results["examples"] == 2 and reasons["1.png"] == "its caption is empty"
    assert "HEIF" in reasons["phone.heic"]
    with pytest.raises(DataError, match="no column 'text'"):
        encode(flux(dataset_path=folder, image_column="video"))

    (folder / "2.png").unlink()
    assert first_batch(flux(dataset_path=results["cache"]), 3)["documents"].sum() == 2
    assert "still holds files that were removed: 2.png" in caplog.text
