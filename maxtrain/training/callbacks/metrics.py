"""Writes each step's row to the metrics file and to TensorBoard, in a thread that no step waits for."""

import collections
import contextlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from etils import epath

from maxtrain.checkpoints.run_folder import RunFolder
from maxtrain.errors import CheckpointError
from maxtrain.runtime.paths import is_remote
from maxtrain.runtime.text import to_json
from maxtrain.settings import Settings
from maxtrain.training.callbacks.chain import Essential
from maxtrain.training.callbacks.tensorboard import EventWriter, Picture
from maxtrain.training.rows import Row

_ROW_START = b'{"step": '


@dataclass(frozen=True)
class MetricsSettings(Settings):
    log_period: int
    enable_tensorboard: bool


class MetricsWriter(Essential):
    def __init__(self, settings: MetricsSettings, folder: RunFolder, first_step: int):
        self._log_period = settings.log_period
        self._metrics = folder.metrics
        self._samples = folder.samples
        self._samples_file: BinaryIO | None = None
        self._first_step = first_step
        self._uploads: list[tuple[Path, epath.Path]] = []
        self._events: EventWriter | None = None
        self._cleanup = contextlib.ExitStack()
        with self._named_failures():
            self._file = self._open_rows(folder.metrics)
            if settings.enable_tensorboard:
                self._events = EventWriter(self._local(folder.tensorboard), first_step)
                self._cleanup.callback(self._events.close)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="maxtrain-metrics")
        self._jobs: collections.deque[Future] = collections.deque()
        self._flushing: Future | None = None

    def on_step(self, step: int, metrics: Row) -> None:
        while self._jobs and self._jobs[0].done():
            self._jobs.popleft().result()  # raises what went wrong with it
        self._submit(self._write, metrics)
        is_still_uploading = self._flushing and not self._flushing.done()
        if step % self._log_period == 0 and not is_still_uploading:
            self.flush()

    def add_samples(self, samples: list[Row]) -> None:
        """Appends rows that begin with their step to the run's `samples.jsonl`."""
        if samples:
            self._submit(self._write_samples, samples)

    def add_pictures(self, step: int, pictures: dict[str, Picture]) -> None:
        """Shows them in TensorBoard, without waiting for `log_period`."""
        if self._events:
            self._submit(self._events.add_pictures, step, pictures)
            self.flush()

    def flush(self) -> Future:
        """Its result comes once every row so far is in its place."""
        self._flushing = self._submit(self._flush)
        return self._flushing

    def close(self) -> None:
        with self._named_failures(), self._cleanup:
            self.flush()
            self._thread.shutdown()
            for job in self._jobs:
                job.result()

    def _submit(self, work: Callable[..., None], *arguments: Any) -> Future:
        self._jobs.append(self._thread.submit(self._named_failures()(work), *arguments))
        return self._jobs[-1]

    def _write(self, row: Row) -> None:
        self._file.write((to_json(row) + "\n").encode())
        self._file.flush()
        if self._events:
            self._events.add(
                row["step"], {name: row[name] for name in row if name not in ("step", "run_name")}
            )

    def _write_samples(self, samples: list[Row]) -> None:
        self._samples_file = self._samples_file or self._open_rows(self._samples)
        self._samples_file.writelines((to_json(sample) + "\n").encode() for sample in samples)
        self._samples_file.flush()

    def _open_rows(self, path: epath.Path) -> BinaryIO:
        """Opens a file to append to, without the rows of the steps that are about to run."""
        local = self._local(path.parent) / path.name
        if is_remote(path) and path.exists():
            local.write_bytes(path.read_bytes())
        _drop_rows_from(local, self._first_step)
        return self._cleanup.enter_context(local.open("ab"))

    def _flush(self) -> None:
        if self._events:
            self._events.flush()
        for local, folder in self._uploads:
            folder.mkdir(parents=True, exist_ok=True)
            for file in local.iterdir():
                (folder / file.name).write_bytes(file.read_bytes())

    def _local(self, folder: epath.Path) -> Path:
        """An object store cannot append, so its files are written here and uploaded at each flush."""
        if not is_remote(folder):
            folder.mkdir(parents=True, exist_ok=True)
            return Path(folder)
        local = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))
        self._uploads.append((local, folder))
        return local

    @contextlib.contextmanager
    def _named_failures(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(
                f"Cannot write {error.filename or self._metrics}: {error.strerror}."
            ) from error


def _drop_rows_from(path: Path, step: int) -> None:
    """Cuts off what a killed run wrote after its checkpoint: those steps are about to run again."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        start = file.read(len(_ROW_START))
    if not _ROW_START.startswith(start):
        raise CheckpointError(
            f"{path} holds something other than a run's metrics. Set metrics_file to a new file."
        )
    kept = 0
    with path.open("rb") as file, contextlib.suppress(ValueError, KeyError, TypeError):
        for line in file:
            if not line.endswith(b"\n") or json.loads(line)["step"] >= step:
                break
            kept += len(line)
    os.truncate(path, kept)
