"""Scalars and pictures as TensorBoard events, through tensorboardX."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple


class Picture(NamedTuple):
    content: bytes  # of a PNG or a GIF
    height: int
    width: int


@contextlib.contextmanager
def _without_pytorch() -> Iterator[None]:
    """tensorboardX imports PyTorch where it finds it, which takes seconds and loads a second CUDA."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault("torch", None)
    try:
        yield
    finally:
        if modules["torch"] is None:
            del modules["torch"]


class EventWriter:
    def __init__(self, folder: Path, first_step: int):
        with _without_pytorch():
            from tensorboardX.event_file_writer import EventsWriter
            from tensorboardX.proto.event_pb2 import Event

        self._event = Event
        self._writer = EventsWriter(str(folder / "events"), f".{os.getpid()}.{time.monotonic_ns()}")
        # This hides the events that a killed run wrote from this step on.
        self._write(first_step, session_log={"status": "START"})

    def add(self, step: int, scalars: dict[str, float]) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in scalars.items()]
        self._write(step, summary={"value": values})

    def add_pictures(self, step: int, pictures: dict[str, Picture]) -> None:
        for name, (content, height, width) in pictures.items():
            image = {"encoded_image_string": content, "height": height, "width": width}
            self._write(step, summary={"value": [{"tag": name, "image": image}]})

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

    def _write(self, step: int, **content: Any) -> None:
        self._writer.write_event(self._event(wall_time=time.time(), step=step, **content))
