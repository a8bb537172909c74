"""The file or files that samples go to. Importing this does not import JAX."""

import importlib
import io
import itertools
import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from maxtrain.diffusion.sampling.pictures import FORMATS, Clip, grid
from maxtrain.errors import ConfigError
from maxtrain.runtime.paths import absolute, is_remote, replace_file
from maxtrain.settings import Settings

NUMBER = "{}"  # in a file's name, it asks for a file for each sample
_ARRAY = ".npy"


@dataclass(frozen=True)
class Output(Settings):
    output_file: str
    initial_noise_file: str
    decoder_block: str
    num_frames: int
    fps: float

    @property
    def ending(self) -> str:
        if not self.output_file:
            return ".mp4" if self.num_frames > 1 else ".png"
        return os.path.splitext(self.output_file)[1].lower()

    def describe(self) -> str:
        return self.output_file or f"a new {self.ending} in the working folder"

    def check_format(self) -> None:
        if self.ending == _ARRAY:
            return
        if self.ending not in FORMATS:
            raise ConfigError(f"output_file={self.output_file} must end in {', '.join(FORMATS)} or {_ARRAY}.")
        if self.num_frames > 1 and not FORMATS[self.ending].holds_clips:
            raise ConfigError(
                f"output_file={self.output_file} cannot hold num_frames={self.num_frames}. "
                "End it in .gif, .mp4 or .npy, or set num_frames=1."
            )
        check_installed(self.ending, f"Or end output_file in {_ARRAY}.")

    def check_place(self) -> None:
        """Leaves nothing behind, not even a folder."""
        if is_remote(self.output_file):
            return
        path = Path(absolute(self._name(0))).resolve()
        if self.initial_noise_file and path == Path(absolute(self.initial_noise_file)).resolve():
            raise ConfigError(f"output_file={self.output_file} is initial_noise_file. Name another file.")
        try:
            if path.exists():
                path.open("ab").close()
            tempfile.TemporaryFile(dir=next(folder for folder in path.parents if folder.exists())).close()
        except OSError as error:
            raise ConfigError(f"Cannot write {path}: {error.strerror}. Set another output_file.") from None

    def write(self, clips: Iterable[Clip], columns: int | None, has_frames: bool) -> list[str]:
        """Returns the files. `columns` is for a grid, and `has_frames` says if an array has that axis."""
        is_numbered = NUMBER in os.path.basename(self.output_file)
        groups = ([clip] for clip in clips) if is_numbered else [list(clips)]
        files = []
        for number, group in enumerate(groups):
            if self.ending == _ARRAY:
                content = _as_npy(np.stack(group) if has_frames else np.concatenate(group))
            else:
                content = FORMATS[self.ending].encode(grid(group, None if is_numbered else columns), self.fps)
            path = absolute(self._name(number))
            replace_file(path, content)
            files.append(str(path))
        return files

    def _name(self, number: int) -> str:
        if not self.output_file:
            names = (f"{self.decoder_block}_{count}{self.ending}" for count in itertools.count())
            return next(name for name in names if not os.path.lexists(name))
        folder, name = os.path.split(self.output_file)
        return os.path.join(folder, name.replace(NUMBER, str(number)))


def check_installed(ending: str, alternative: str) -> None:
    try:
        importlib.import_module(FORMATS[ending].module)
    except ImportError:
        raise ConfigError(
            f"Writing {ending} needs the diffusion extra: install it, or pip install pillow av. {alternative}"
        ) from None


def _as_npy(array: np.ndarray) -> bytes:
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()
