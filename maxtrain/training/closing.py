"""What a run says, or raises, once its loop has ended."""

import itertools
import json
import math
import signal
from dataclasses import dataclass

from maxtrain.api import Config
from maxtrain.checkpoints.run_folder import RunFolder
from maxtrain.data.loader import describe_data
from maxtrain.data.tokenizers import Tokenizer
from maxtrain.errors import DataError, Interrupted, MaxtrainError
from maxtrain.runtime import process
from maxtrain.runtime.text import override
from maxtrain.training.callbacks.chain import CallbackChain
from maxtrain.training.loop import Ending
from maxtrain.training.run_length import check_past_warmup

_SAMPLE_TOKENS = 100


@dataclass(frozen=True)
class ClosingMessages:
    config: Config
    folder: RunFolder
    tokenizer: Tokenizer | None
    has_own_feed: bool
    follows_schedule: bool

    def report(self, ending: Ending, steps_done: int, own_signal: int) -> None:
        """Raises `Interrupted` if a signal came to any process."""
        config = self.config
        if number := max(process.gather(own_signal)):
            message = f"Stopped by {signal.Signals(number).name} after step {steps_done - 1}."
            if config.enable_checkpointing:
                message += f" It is saved; resume with {override('run_name', self.folder.name)}"
            raise Interrupted(message, number)
        if ending is Ending.END_OF_DATA:
            self._report_end_of_data(steps_done)
        elif ending is Ending.STOP_REQUEST:
            process.say(f"A callback stopped the run, short of steps={config.steps}.")

        process.say(f"Finished {steps_done} steps. The results are in {self.folder.path}")
        has_tokenizer = self.tokenizer or (config.tokenizer_path and config.dataset_type != "synthetic")
        if config.enable_checkpointing and has_tokenizer:
            process.say(f"To sample from it: {_sampling_command(config, self.folder, self.tokenizer)}")

    def _report_end_of_data(self, steps_done: int) -> None:
        config = self.config
        is_own = self.has_own_feed
        if not steps_done:
            raise DataError(
                f"There is nothing to predict in {'the feed' if is_own else describe_data(config)}."
            )
        if is_own:
            process.say(f"The feed ended after {steps_done} steps, short of steps={config.steps}.")
        else:
            process.say(
                f"The data ended after {steps_done} steps (num_epoch={config.num_epoch}), short of "
                f"steps={config.steps}. Raise num_epoch to go on."
            )
        if self.follows_schedule:
            check_past_warmup(config, steps_done)


def _sampling_command(config: Config, folder: RunFolder, tokenizer: Tokenizer | None) -> str:
    """Greedy decoding makes a small model repeat itself, and so does a text longer than its training rows."""
    keys = {
        "load_parameters_path": folder.path,
        "max_new_tokens": min(_SAMPLE_TOKENS, math.ceil(0.75 * config.max_target_length)),
        "decode_sampling_strategy": "topk",
        "decode_sampling_top_k": 20,
    }
    if tokenizer and tokenizer.chat.stop_ids:  # The run has used its chat template.
        keys["use_chat_template"] = "true"
    if config.plugins:
        keys["plugins"] = json.dumps(list(config.plugins))
    return " ".join(["python -m maxtrain.decode base.yml", *itertools.starmap(override, keys.items())])


def raise_failures(callbacks: CallbackChain) -> None:
    """A callback's error is raised once the run is saved, and on every process."""
    failure = next(iter(callbacks.failures.values()), None)
    reports = process.gather(repr(failure) if failure else "")
    if failure:
        raise failure
    if any(reports):
        raise MaxtrainError(f"A callback failed in another process: {next(filter(None, reports))}")
