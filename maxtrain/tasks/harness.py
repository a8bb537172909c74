"""Loads the tasks, and has the harness put them to a model."""

import contextlib
import logging
import os
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import datasets
import numpy as np
from lm_eval import defaults, evaluator

from maxtrain.errors import ConfigError, DataError, MaxtrainError
from maxtrain.runtime import process
from maxtrain.settings import Settings
from maxtrain.tasks.harness_model import HarnessModel
from maxtrain.tasks.progress import progress_bar


@dataclass(frozen=True)
class HarnessSettings(Settings):
    tasks: tuple[str, ...]
    num_fewshot: int
    tasks_limit: int
    use_chat_template: bool


class Harness:
    """Every run asks the same questions with the same examples: those that the harness's command would."""

    def __init__(self, settings: HarnessSettings, manager: Any):
        self._settings = settings
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # Or it calls a server even for local files.
        if not process.is_leader():
            logging.getLogger("lm_eval").setLevel(logging.ERROR)
        with _seeded(), self.naming_failures("load"):
            self._loaded = manager.load(list(dict.fromkeys(settings.tasks)))
        for name, task in self._loaded["tasks"].items():
            if getattr(task, "UNSAFE_CODE", False):
                raise ConfigError(f"The task {name} would run code that the model writes, which is refused.")
            own_count = task.get_config("num_fewshot")
            if settings.num_fewshot >= 0 and own_count != 0:  # A task that says 0 allows no examples.
                task.set_config("num_fewshot", settings.num_fewshot)
            elif own_count is None:
                task.set_config("num_fewshot", 0)

    def run(self, model: HarnessModel, bootstrap_iters: int) -> dict[str, Any]:
        """The harness's own report. With no `bootstrap_iters` it has no standard errors."""
        settings = self._settings
        for task in self._loaded["tasks"].values():
            task.set_fewshot_seed(defaults.DEFAULT_OTHER_SEED)
        with _seeded(), _as_a_library():
            return evaluator.evaluate(
                lm=model,
                task_dict=self._loaded,
                limit=settings.tasks_limit if settings.tasks_limit > 0 else None,
                bootstrap_iters=bootstrap_iters,
                log_samples=False,
                apply_chat_template=settings.use_chat_template,
                fewshot_as_multiturn=True,
            )

    @contextlib.contextmanager
    def naming_failures(self, verb: str) -> Iterator[None]:
        """A task is data, templates and code from elsewhere, so it can fail in any way."""
        try:
            yield
        except MaxtrainError:
            raise
        except Exception as error:
            names = ", ".join(self._settings.tasks)
            raise DataError(f"Cannot {verb} tasks=[{names}]: {type(error).__name__}: {error}") from error


@contextlib.contextmanager
def _seeded() -> Iterator[None]:
    """Some tasks shuffle with the global generators. The user's code gets those back as they were."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    random.seed(defaults.DEFAULT_RANDOM_SEED)
    np.random.seed(defaults.DEFAULT_OTHER_SEED)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextlib.contextmanager
def _as_a_library() -> Iterator[None]:
    """Keeps the harness from forking, which is unsafe beside JAX, and its chatter out of the run's output."""
    os.environ.setdefault("DISABLE_MULTIPROC", "1")
    with mock.patch("lm_eval.api.task.tqdm", progress_bar), contextlib.redirect_stdout(sys.stderr):
        yield
