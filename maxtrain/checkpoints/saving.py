"""Writes checkpoints with Orbax, in the background. `format.py` says what one holds."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import orbax.checkpoint as ocp
from etils import epath
from jax import Array

from maxtrain.checkpoints.format import ABOUT, FORMAT_VERSION, OPTIMIZER, TOKENIZER, WEIGHTS
from maxtrain.errors import CheckpointError
from maxtrain.runtime import process

WriteFiles = Callable[[epath.Path], None]


class _FilesHandler(ocp.CheckpointHandler):
    """Lets plain files be part of a checkpoint, and so appear with it or not at all."""

    def save(self, directory: epath.Path, args: "_FilesSave") -> None:
        if process.is_leader():
            args.write(directory)

    def restore(self, directory: epath.Path, args: Any = None) -> epath.Path:
        return directory


@ocp.args.register_with_handler(_FilesHandler, for_save=True, for_restore=True)
@dataclass
class _FilesSave(ocp.args.CheckpointArgs):
    write: WriteFiles


class Saver:
    """Every method raises `CheckpointError` if a save has failed, even one begun earlier."""

    def __init__(self, folder: epath.Path, keep: int, in_background: bool):
        self._folder = folder
        options = ocp.CheckpointManagerOptions(
            max_to_keep=keep or None, enable_async_checkpointing=in_background, cleanup_tmp_directories=True
        )
        with self._named_failures():
            self._manager = ocp.CheckpointManager(folder, options=options)

    def save(
        self,
        step: int,
        weights: dict[str, Array],
        moments: dict[str, Array],
        about: dict[str, Any],
        tokenizer: WriteFiles | None,
    ) -> None:
        """Returns once the arrays are off the devices."""
        items: dict[str, Any] = {
            ABOUT: ocp.args.JsonSave({"format_version": FORMAT_VERSION, "step": step, **about}),
            WEIGHTS: ocp.args.PyTreeSave(weights),
        }
        if moments:
            items[OPTIMIZER] = ocp.args.PyTreeSave(moments)
        if tokenizer:
            items[TOKENIZER] = _FilesSave(tokenizer)
        with self._named_failures():
            self._manager.save(step, args=ocp.args.Composite(**items), force=True)

    def check(self) -> None:
        with self._named_failures():
            self._manager.check_for_errors()
            if not self._manager.is_saving_in_progress():
                self._manager.wait_until_finished()

    def close(self) -> None:
        with self._named_failures():
            self._manager.close()

    @contextlib.contextmanager
    def _named_failures(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise many kinds
            cause = str(error).strip().partition("\n")[0].partition(" [")[0]
            raise CheckpointError(
                f"Could not save a checkpoint in {self._folder}: {cause}\n"
                "Earlier checkpoints are whole. Mend the cause, and the same command resumes from the newest."
            ) from error
