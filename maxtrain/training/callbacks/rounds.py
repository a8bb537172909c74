"""Shows what a rollout made: its figures and some samples on the console, and its samples in a file."""

import sys
from collections.abc import Callable
from typing import Any

from tqdm import tqdm

from maxtrain.api import Callback, Round
from maxtrain.runtime import process
from maxtrain.training.rows import Row

_SHOWN_CHARACTERS = 300
_STEPS_BEFORE_WARNING = 3


class RoundLog(Callback):
    def __init__(
        self, latest: Callable[[], Round], write_samples: Callable[[list[Row]], None], log_period: int
    ):
        self._latest = latest
        self._write_samples = write_samples
        self._log_period = log_period
        self._next_shown = 0  # the step from which the console gets another sample
        self._steps_without_signal = 0

    def on_step(self, step: int, metrics: Row) -> None:
        _, figures, samples = self._latest()
        self._write_samples([{"step": step, **sample} for sample in samples])
        shown = ", ".join(f"{name} {value:.3f}" for name, value in figures.items())
        lines = [f"round of step {step}: {shown}"]
        if samples and step >= self._next_shown:
            self._next_shown = step + self._log_period
            lines += [f"{part}: {_shortened(samples[0][part])}" for part in ("prompt", "completion")]
        for line in lines:
            tqdm.write(f"  {line}", file=sys.stdout)
        self._warn_without_signal(figures)

    def _warn_without_signal(self, figures: dict[str, float]) -> None:
        """Once in a run."""
        if self._steps_without_signal == _STEPS_BEFORE_WARNING:
            return
        has_signal = figures.get("no_signal_fraction", 0) < 1
        self._steps_without_signal = 0 if has_signal else self._steps_without_signal + 1
        if self._steps_without_signal == _STEPS_BEFORE_WARNING:
            process.warn(
                f"For {_STEPS_BEFORE_WARNING} steps, all completions of each prompt had the same reward, "
                "which teaches nothing. samples.jsonl has them. A larger rl.num_generations or a reward "
                "for partial success helps, unless the task is solved."
            )


def _shortened(value: Any) -> str:
    """Quoted, so that what a model writes cannot steer the terminal."""
    text = str(value)
    if len(text) <= _SHOWN_CHARACTERS:
        return repr(text)
    half = _SHOWN_CHARACTERS // 2
    return f"{text[:half]!r} ... {text[-half:]!r}"
