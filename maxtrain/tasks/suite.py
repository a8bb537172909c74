"""The tasks of one run: checked once, and then scored with any weights."""

import functools
import hashlib
import json
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import lm_eval
from lm_eval.utils import handle_non_serializable, make_table

from maxtrain.api import Config, Weights
from maxtrain.data.tokenizers import Tokenizer
from maxtrain.inference.prompts import PromptSettings
from maxtrain.runtime import process
from maxtrain.tasks.generation import Generator
from maxtrain.tasks.harness import Harness, HarnessSettings
from maxtrain.tasks.harness_model import HarnessModel
from maxtrain.tasks.requests import Continuation, Prompt, Score
from maxtrain.tasks.scoring import Scorer

_BOOTSTRAP_ITERS = 1000  # for the standard error of a metric that is not a mean


class _Live(NamedTuple):
    """The `Responder` that runs the model."""

    score: Callable[[Sequence[Continuation]], list[Score]]
    generate: Callable[[Sequence[Prompt]], list[str]]


@dataclass
class _Rehearsal:
    """A `Responder` that only notes what it is asked."""

    count: int = 0
    digest: Any = field(default_factory=hashlib.sha256)
    prompts: Sequence[Prompt] = ()

    def score(self, continuations: Sequence[Continuation]) -> list[Score]:
        self._note(continuations)
        return [Score(-1.0, False)] * len(continuations)

    def generate(self, prompts: Sequence[Prompt]) -> list[str]:
        self._note(prompts)
        self.prompts = prompts
        return [""] * len(prompts)

    def _note(self, requests: Sequence[Any]) -> None:
        self.count += len(requests)
        for request in requests:
            self.digest.update(repr(request).encode())


class TaskSuite:
    """Making one loads the tasks and runs them without the model, so that any mistake in them shows at once.

    `requests` identifies what they ask, and `needs` is the memory that this takes beside the weights.
    """

    def __init__(self, config: Config, manager: Any, scorer: Scorer, tokenizer: Tokenizer):
        self._config = config
        self._tokenizer = tokenizer
        self._scorer = scorer
        self._generator = Generator(config, scorer.mesh, tokenizer, scorer.rows)
        self._harness = Harness(HarnessSettings.of(config), manager)

        rehearsal = _Rehearsal()
        model = HarnessModel(PromptSettings.of(config), tokenizer, rehearsal)
        with self._harness.naming_failures("run"):
            self._harness.run(model, bootstrap_iters=0)
        self.requests = f"{rehearsal.count:,} requests with digest {rehearsal.digest.hexdigest()[:12]}"
        self.needs = {
            "tasks": max(scorer.activation_bytes(), self._generator.needed_bytes(rehearsal.prompts))
        }
        self._cut_count = model.cut_count
        for notice in sorted(model.notices):
            process.warn(notice)
        if model.cut_count:
            process.warn(
                f"{model.cut_count:,} of the tasks' {rehearsal.count:,} requests lose the start of their "
                f"context, to fit in max_target_length={config.max_target_length}."
            )

    def report(self, weights: Weights) -> tuple[dict[str, Any], str]:
        """`tasks` and `task_settings`, as JSON data. Also the scores as a table."""
        report = self._run(weights, lambda: None, _BOOTSTRAP_ITERS)
        results = {"tasks": report["results"], "task_settings": self._settings(report)}
        return json.loads(json.dumps(results, default=handle_non_serializable)), make_table(report)

    def scores(self, weights: Weights, poll: Callable[[], None]) -> dict[str, float]:
        """Each as `task/metric`, with `/filter` if it has one. `poll` may raise to end the work."""
        scores = {}
        for task, entries in self._run(weights, poll, bootstrap_iters=0)["results"].items():
            for key, value in entries.items():
                metric, _, filter = key.partition(",")
                if filter and isinstance(value, numbers.Real):
                    name = f"{task}/{metric}" if filter == "none" else f"{task}/{metric}/{filter}"
                    scores[name] = float(value)
        return scores

    def _run(self, weights: Weights, poll: Callable[[], None], bootstrap_iters: int) -> dict[str, Any]:
        responder: Any = _Live(
            score=functools.partial(self._scorer, weights, poll=poll),
            generate=functools.partial(self._generator, weights, poll=poll),
        )
        model = HarnessModel(PromptSettings.of(self._config), self._tokenizer, responder)
        return self._harness.run(model, bootstrap_iters)

    def _settings(self, report: dict[str, Any]) -> dict[str, Any]:
        """What must be the same before two scores can be compared."""
        config = self._config
        bos, _ = self._tokenizer.marks(config.add_bos, add_eos=False)
        return {
            "harness_version": lm_eval.__version__,
            "task_versions": report["versions"],
            "num_fewshot": report["n-shot"],
            "documents": report["n-samples"],
            "add_bos": bool(bos),
            "use_chat_template": config.use_chat_template,
            "chat_template": self._tokenizer.chat_template if config.use_chat_template else None,
            "max_target_length": config.max_target_length,
            "requests_cut": self._cut_count,
            "dtype": config.dtype,
            "quantization": config.quantization,
        }
