"""Reads a checkpoint's weights with their moving average, for those that have one, in their place."""

from collections.abc import Iterator

from etils import epath
from jax import Array

from maxtrain.api import AVERAGE, Weights
from maxtrain.checkpoints.arrays import restore_arrays, stored_shapes, stream_arrays
from maxtrain.checkpoints.layout import OPTIMIZER, WEIGHTS
from maxtrain.checkpoints.store import Shapes
from maxtrain.layers.layout import without_layer_numbers


class Averages:
    def __init__(self, step: epath.Path):
        self._weights = step / WEIGHTS
        self._optimizer = step / OPTIMIZER
        self._kinds = {without_layer_numbers(name) for name in stored_shapes(self._optimizer)}

    def restore(self, expected: Shapes, wanted: Shapes) -> Weights:
        weights = restore_arrays(self._weights, expected, self._plain(wanted))
        averages = restore_arrays(self._optimizer, self._averaged(expected), self._averaged(wanted), AVERAGE)
        return {name: weights[name] if name in weights else averages[AVERAGE + name] for name in wanted}

    def stream(self, expected: Shapes, wanted: Shapes) -> Iterator[tuple[str, Array]]:
        yield from stream_arrays(self._weights, expected, self._plain(wanted))
        averages = stream_arrays(self._optimizer, self._averaged(expected), self._averaged(wanted), AVERAGE)
        yield from ((name.removeprefix(AVERAGE), x) for name, x in averages)

    def _plain(self, shapes: Shapes) -> Shapes:
        return {name: x for name, x in shapes.items() if not self._has_average(name)}

    def _averaged(self, shapes: Shapes) -> Shapes:
        return {AVERAGE + name: x for name, x in shapes.items() if self._has_average(name)}

    def _has_average(self, name: str) -> bool:
        return without_layer_numbers(AVERAGE + name) in self._kinds
