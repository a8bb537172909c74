"""Calls several callbacks in turn, and turns one's failure into an orderly stop."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from maxtrain.api import Callback, TrainState
from maxtrain.errors import ConfigError
from maxtrain.training.rows import Row

_HOOKS = [name for name in vars(Callback) if not name.startswith("_")]


def check_callback(callback: Any) -> None:
    if isinstance(callback, type) or not any(hasattr(callback, hook) for hook in _HOOKS):
        raise ConfigError(f"{callback!r:.80} is not a callback: an object with some of {', '.join(_HOOKS)}.")
    can_ask = _defines(callback, "wants_state") or _defines(callback, "wants_last_state")
    for hook in ("measure", "on_state"):
        if _defines(callback, hook) and not can_ask:
            raise ConfigError(f"{type(callback).__name__}.{hook} would never be called without wants_state.")


def _defines(callback: Any, hook: str) -> bool:
    method = getattr(callback, hook, None)
    return method is not None and getattr(method, "__func__", None) is not getattr(Callback, hook)


class Essential(Callback):
    """One of maxtrain's own, after whose failure there is nothing sound to save, or no way to save it."""


class CallbackChain:
    """A method that raises is called no more, and the run is asked to stop, so that it is still saved.

    `failures` then holds the error, for the caller to raise. The callback's other methods are still called,
    since the other processes may be waiting for this one in them.
    """

    def __init__(self, callbacks: Iterable[Any], failures: dict[tuple[int, str], Exception] | None = None):
        self._callbacks = list(callbacks)
        self.failures = {} if failures is None else failures  # by the callback's id and the method

    def __bool__(self) -> bool:
        return bool(self._callbacks)

    def on_start(self, step: int, state: TrainState) -> None:
        self._call_all("on_start", step, state)

    def before_step(self, step: int) -> None:
        self._call_all("before_step", step)

    def on_step(self, step: int, metrics: Row) -> None:
        for callback in self._callbacks:
            self._call(callback, "on_step", step, dict(metrics))

    def wanting_state(self, step: int) -> "CallbackChain":
        asking = [callback for callback in self._callbacks if self._call(callback, "wants_state", step)]
        return CallbackChain(asking, self.failures)

    def wanting_last_state(self, beside: "CallbackChain | None" = None) -> "CallbackChain":
        """`beside` holds those that have asked for the state already."""
        asked = {id(callback) for callback in beside._callbacks} if beside else set()
        asking = [one for one in self._callbacks if id(one) in asked or self._call(one, "wants_last_state")]
        return CallbackChain(asking, self.failures)

    def measure(self, step: int, state: TrainState) -> dict[str, float]:
        figures: dict[str, float] = {}
        for callback in self._callbacks:
            found = self._call(callback, "measure", step, state)
            with self._guarded(callback, "measure"):
                figures |= _as_numbers(found or {}, callback)
        return figures

    def on_state(self, step: int, state: TrainState, position: Any) -> None:
        self._call_all("on_state", step, state, position)

    def wants_stop(self) -> bool:
        return any(self._call_all("wants_stop")) or bool(self.failures)

    def on_end(self, step: int, state: TrainState, position: Any) -> None:
        self._call_all("on_end", step, state, position)

    def _call_all(self, hook: str, *arguments: Any) -> list[Any]:
        return [self._call(callback, hook, *arguments) for callback in self._callbacks]

    def _call(self, callback: Any, hook: str, *arguments: Any) -> Any:
        if hasattr(callback, hook) and (id(callback), hook) not in self.failures:
            with self._guarded(callback, hook):
                return getattr(callback, hook)(*arguments)
        return None

    @contextlib.contextmanager
    def _guarded(self, callback: Any, hook: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(callback, Essential):
                raise
            self.failures[id(callback), hook] = error


def _as_numbers(figures: Mapping[str, Any], callback: Any) -> dict[str, float]:
    numbers = {}
    for name, value in figures.items():
        array = np.asarray(value)
        if array.size != 1 or not np.can_cast(array.dtype, np.float64, "same_kind"):
            raise ConfigError(
                f"{type(callback).__name__}.measure must give one number for {name}, not {value!r:.60}."
            )
        numbers[name] = array.item()
    return numbers
