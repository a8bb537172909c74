"""The compiled step, and its smaller forms for batches that need less than the whole of their rows."""

import time

import jax

from maxtrain.runtime import process
from maxtrain.training.step import TrainStep


class Programs:
    """`whole` serves any batch. The others are compiled when a batch first asks: see `Objective.room`."""

    def __init__(self, step: TrainStep):
        self._step = step
        self.whole, self.compile_seconds = _compile(step, "compiled")
        self._by_room = {0: self.whole}

    def with_room(self, room: int) -> jax.stages.Compiled:
        if room not in self._by_room:
            smaller = self._step.with_room(room)
            news = f"compiled for {self._step.objective.describe_room(room)}"
            self._by_room[room], _ = _compile(smaller, news)
        return self._by_room[room]


def _compile(step: TrainStep, news: str) -> tuple[jax.stages.Compiled, float]:
    began = time.perf_counter()
    compiled = step.lower().compile()
    seconds = time.perf_counter() - began
    process.say(f"{news} in {seconds:.2f} s")
    return compiled, seconds
