"""Files of samples, read back as a viewer would."""

import sys

import av
import numpy as np
import pytest
from PIL import Image, ImageSequence

from maxtrain.diffusion.sampling.output import Output
from maxtrain.errors import ConfigError


def output(file, frames=1, fps=16.0, noise=""):
    return Output(str(file), str(noise), "wan", frames, fps)


def flat_clips(count, frames, height=5, width=7):
    """Each frame has one colour."""
    colours = np.random.default_rng(0).random((count, frames, 1, 1, 3), np.float32)
    return np.broadcast_to(colours, (count, frames, height, width, 3))


@pytest.mark.parametrize("count, columns, shape", [(1, None, (1, 1)), (3, None, (2, 2)), (6, 2, (3, 2))])
def test_pictures_fill_a_grid_row_by_row(tmp_path, count, columns, shape):
    clips = np.random.default_rng(0).random((count, 1, 5, 7, 3), np.float32)
    (file,) = output(tmp_path / "new/folder/x.PNG").write(clips, columns, has_frames=False)
    pixels = np.asarray(Image.open(file)) / 255
    assert pixels.shape == (5 * shape[0], 7 * shape[1], 3)
    for number, clip in enumerate(clips):
        row, column = divmod(number, shape[1])
        np.testing.assert_allclose(pixels[5 * row :, 7 * column :][:5, :7], clip[0], atol=0.501 / 255)


def test_braces_give_a_file_for_each_sample(tmp_path):
    clips = flat_clips(3, frames=2)
    files = output(tmp_path / "x{}.npy").write(iter(clips), columns=3, has_frames=True)
    assert files == [str(tmp_path / f"x{number}.npy") for number in range(3)]
    np.testing.assert_array_equal(np.concatenate([np.load(file) for file in files]), clips)


@pytest.mark.parametrize("frames", [1, 8])
def test_a_gif_keeps_its_frames_and_their_rate(tmp_path, frames):
    clips = flat_clips(1, frames)
    (file,) = output(tmp_path / "x.gif", frames).write(clips, None, has_frames=True)
    with Image.open(file) as gif:
        shown = [frame.convert("RGB") for frame in ImageSequence.Iterator(gif)]
    np.testing.assert_allclose(np.array(shown) / 255, clips[0], atol=0.501 / 255)
    assert sum(frame.info["duration"] for frame in shown) == pytest.approx(1000 * frames / 16, abs=5)


def test_an_mp4_keeps_its_frames_and_their_rate_with_odd_sides(tmp_path):
    clips = flat_clips(1, frames=5)
    (file,) = output(tmp_path / "x.mp4", 5, fps=7.5).write(clips, None, has_frames=True)
    with av.open(file) as container:
        assert container.streams.video[0].average_rate == 7.5
        shown = np.array([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    assert shown.shape == (5, 6, 8, 3)
    np.testing.assert_allclose(shown[:, :5, :7] / 255, clips[0], atol=0.04)


def test_without_a_name_nothing_is_overwritten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "wan_0.png").write_text("mine")
    assert output("").write(flat_clips(1, 1), None, has_frames=True) == [str(tmp_path / "wan_1.png")]
    assert output("", 5).write(flat_clips(1, 5), None, has_frames=True) == [str(tmp_path / "wan_0.mp4")]
    assert (tmp_path / "wan_0.png").read_text() == "mine"


@pytest.mark.parametrize(
    "name, frames, message",
    [
        ("x.jpg", 1, "must end in"),
        ("x", 1, "must end in"),
        ("x.png", 5, "num_frames=5"),
        ("x.mp4", 5, "extra"),
    ],
)
def test_a_format_that_cannot_be_written_is_refused(monkeypatch, name, frames, message):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ConfigError, match=message):
        output(name, frames).check_format()


@pytest.mark.parametrize(
    "name, message",
    [
        ("folder.png", "Is a directory"),
        ("noise.npy/x.png", "Not a directory"),
        ("noise.npy", "initial_noise_file"),
    ],
)
def test_a_place_that_cannot_be_written_is_refused(tmp_path, name, message):
    (tmp_path / "folder.png").mkdir()
    (tmp_path / "noise.npy").touch()
    with pytest.raises(ConfigError, match=message):
        output(tmp_path / name, noise=tmp_path / "noise.npy").check_place()
