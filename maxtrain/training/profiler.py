"""Traces a few steps for TensorBoard's profiler."""

import contextlib
import os
from collections.abc import Iterator

import jax
from etils import epath
from ml_collections import FrozenConfigDict

from maxtrain.runtime import process


class Profiler:
    def __init__(self, config: FrozenConfigDict, folder: epath.Path, first_step: int):
        start = first_step + config.skip_first_n_steps_for_profiler
        wanted = config.profiler and process.is_leader()
        self._steps = range(start, start + config.profiler_steps) if wanted else range(0)
        self._folder = os.fspath(folder)
        self._trace = contextlib.ExitStack()

    @contextlib.contextmanager
    def step(self, step: int) -> Iterator[None]:
        if step not in self._steps:
            yield
            return
        if step == self._steps[0]:
            self._trace.enter_context(jax.profiler.trace(self._folder))
        with jax.profiler.StepTraceAnnotation("train", step_num=step):
            yield
        if step == self._steps[-1]:
            self.close()

    def close(self) -> None:
        self._trace.close()
