"""Pictures, clips and captions, as people save them."""

import csv
import io
import json
import random

import numpy as np
import pytest
from etils import epath
from PIL import Image

from maxtrain.data.latents.buckets import Buckets
from maxtrain.data.latents.dataset import Skipped
from maxtrain.data.latents.folder import read_folder
from maxtrain.data.latents.pixels import Unusable, read_pixels
from maxtrain.data.latents.sizes import Geometry
from maxtrain.data.latents.tables import Columns
from maxtrain.data.readers.files import list_files
from maxtrain.errors import DataError
from tests.diffusion.data_support import noise, write_clip


def buckets(height=16, width=16, frames=1, size_buckets=True, factor=2):
    return Buckets(Geometry(0, height, width, frames, (1, 2, 2), factor, 4), size_buckets)


def read(file, **sizes):
    """Back in bytes."""
    with open(file, "rb") as opened:
        return np.rint((read_pixels(opened, buckets(**sizes), 16) + 1) * 127.5)


def captions_in(folder, column="text"):
    root = epath.Path(folder)
    found = read_folder(root, list_files(root), Columns("image", column))
    return {one.name: one.reason if isinstance(one, Skipped) else one.captions for one in found}


def test_a_picture_of_the_right_size_is_only_scaled_to_minus_one_and_one(tmp_path):
    pixels = noise(0, 12, 20)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "png")
    np.testing.assert_allclose(read_pixels(file, buckets(12, 20), 16), [pixels / 127.5 - 1], atol=1e-6)


def test_every_kind_of_picture_gives_what_a_viewer_shows(tmp_path):
    pixels = noise(0, 12, 20)
    grey = pixels[..., 0]
    turned = Image.Exif()
    turned[0x0112] = 6
    palette = Image.fromarray(pixels).quantize(7)
    clear = np.dstack([pixels, np.where(grey > 127, 255, 0).astype(np.uint8)])
    cases = {
        "turned.png": (Image.fromarray(np.rot90(pixels)), {"exif": turned}, pixels),
        "grey.png": (Image.fromarray(grey), {}, grey[..., None]),
        "deep.png": (Image.fromarray(grey.astype(np.uint16) * 257), {}, grey[..., None]),
        "palette.gif": (palette, {}, np.reshape(palette.getpalette(), (-1, 3))[np.asarray(palette)]),
        "clear.png": (Image.fromarray(clear), {}, np.where(grey[..., None] > 127, pixels, 255)),
        "print.tiff": (Image.fromarray(pixels).convert("CMYK"), {}, pixels),
    }
    for name, (image, options, shown) in cases.items():
        image.save(tmp_path / name, **options)
        (frame,) = read(tmp_path / name, height=12, width=20)
        np.testing.assert_array_equal(frame, np.broadcast_to(shown, frame.shape), name)


def test_without_buckets_a_picture_is_cropped_around_its_centre_and_not_squashed(tmp_path):
    pixels = noise(0, 16, 24)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    np.testing.assert_array_equal(read(tmp_path / "a.png", size_buckets=False), [pixels[:, 4:20]])


def test_buckets_are_few_keep_a_photos_shape_and_never_exceed_the_keys():
    assert buckets(1024, 1024, factor=8).sides_for(3000, 4000) == (880, 1184)
    clips = buckets(480, 832, 81, factor=8)
    assert [clips.sides_for(1080, 1920), clips.sides_for(1920, 1080)] == [(480, 832), (832, 480)]
    assert [clips.frames_for(count) for count in (200, 80, 20, 5, 4)] == [81, 61, 13, 5, None]
    draw = random.Random(0)
    for _ in range(50):
        height, width = 16 * draw.randint(1, 70), 16 * draw.randint(1, 70)
        chosen = buckets(height, width, factor=8)
        assert chosen.sides_for(height, width) == (height, width)
        sides = {chosen.sides_for(draw.randint(1, 999), draw.randint(1, 999)) for _ in range(40)}
        assert len(sides) <= 12
        assert all(0 < high * wide <= height * width and high % 16 == wide % 16 == 0 for high, wide in sides)


@pytest.mark.parametrize(
    ("name", "options", "kept"),
    [
        ("a.mp4", {"rate": 16}, range(9)),
        ("a.mkv", {"rate": 16}, range(9)),  # Its times are rounded to milliseconds.
        ("a.mp4", {"rate": 24}, [0, 1, 3, 4, 6, 7, 9, 10, 12]),
        ("a.mp4", {"rate": 48}, [0, 3, 6, 9, 12]),
        ("a.mp4", {"milliseconds": [0, 200, *range(210, 710, 40)]}, [0, 0, 0, 0, 3, 4, 6, 7, 9]),
    ],
)
def test_a_clip_is_resampled_by_its_frames_times(tmp_path, name, options, kept):
    frames = noise(0, 15, 16, 16)
    write_clip(tmp_path / name, frames, **options)
    np.testing.assert_array_equal(read(tmp_path / name, frames=9), frames[list(kept)])


def test_a_phones_clip_is_upright_and_a_gif_is_a_clip(tmp_path):
    frames = noise(0, 5, 12, 20)
    write_clip(tmp_path / "a.mov", frames, rotation=90)
    upright = np.rot90(frames, axes=(1, 2))
    np.testing.assert_array_equal(read(tmp_path / "a.mov", height=12, width=20, frames=5), upright)

    first, *rest = (Image.fromarray(frame[..., 0]) for frame in frames)
    first.save(tmp_path / "a.gif", save_all=True, append_images=rest, duration=120)
    shown = frames[[0, 0, 1, 1, 2, 2, 3, 3, 4], ..., 0]
    np.testing.assert_array_equal(read(tmp_path / "a.gif", height=12, width=20, frames=9)[..., 0], shown)


def test_an_unusable_file_says_why(tmp_path):
    write_clip(tmp_path / "short.mp4", noise(0, 6, 16, 16), rate=24)
    with pytest.raises(Unusable, match="6 frames at 24 a second make 4 at fps=16, and a clip needs 5"):
        read(tmp_path / "short.mp4", frames=9)
    Image.fromarray(noise(0, 16, 16)).save(tmp_path / "a.png")
    with pytest.raises(Unusable, match="a picture, and a clip needs 9"):
        read(tmp_path / "a.png", frames=9, size_buckets=False)
    for content in (b"", b"no picture", (tmp_path / "a.png").read_bytes()[:300]):
        (tmp_path / "b.png").write_bytes(content)
        with pytest.raises(Unusable, match="cannot be read"):
            read(tmp_path / "b.png")


def test_files_are_paired_with_their_captions(tmp_path):
    files = {
        "a.PNG": b"",
        "a.TXT": "\ufeffun café\r\n".encode(),
        "sub/a.jpg": b"",
        "sub/a.txt": "two\r\nlines".encode("utf-16"),
        "v1.2.mp4": b"",
        "v1.2.mp4.caption": b"a clip",
        "bare.png": b"",
        "empty.png": b"",
        "empty.txt": b" \n",
        "latin.png": b"",
        "latin.txt": b"caf\xe9",
        "._a.PNG": b"",
        "__MACOSX/b.png": b"",
        "listed/e\u0301.png": b"",
        "listed/metadata.csv": "File_Name;Text\n.\\é.png;one\né.png;two\ngone.png;three\n".encode(),
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    assert captions_in(tmp_path) == {
        "a.PNG": ("un café",),
        "bare.png": "it has no caption, in bare.txt or in metadata",
        "empty.png": "its caption is empty",
        "latin.png": "its caption latin.txt cannot be read: unknown encoding (byte 0xe9); "
        "save the file as UTF-8",
        "listed/gone.png": "the metadata names it, but there is no such file",
        "listed/é.png": ("one", "two"),
        "sub/a.jpg": ("two\nlines",),
        "v1.2.mp4": ("a clip",),
    }
    with pytest.raises(DataError, match=r"no column 'prompt'.*Set caption_column"):
        captions_in(tmp_path, "prompt")


def test_any_caption_survives_any_way_to_store_it(tmp_path):
    draw = random.Random(0)
    for trial in range(30):
        folder = tmp_path / str(trial)
        folder.mkdir()
        texts = ["".join(draw.choices('ab ,;"\né字', k=draw.randint(0, 20))) for _ in range(3)]
        rows = [{"file_name": f"{number}.png", "text": f"a{text}z"} for number, text in enumerate(texts)]
        encoding = draw.choice(["utf-8", "utf-8-sig", "utf-16"])
        for row in rows:
            (folder / row["file_name"]).touch()
        if trial % 3 == 0:
            for number, row in enumerate(rows):
                (folder / f"{number}.txt").write_text(row["text"], encoding, newline="\r\n")
        elif trial % 3 == 1:
            (folder / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding)
        else:
            with open(folder / "metadata.csv", "w", encoding=encoding, newline="") as file:
                writer = csv.DictWriter(file, list(rows[0]), delimiter=draw.choice(",;"))
                writer.writeheader()
                writer.writerows(rows)
        assert captions_in(folder) == {row["file_name"]: (row["text"],) for row in rows}
