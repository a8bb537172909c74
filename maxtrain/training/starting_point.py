"""Where a run begins: its own newest checkpoint, another run's state, named weights, or nothing."""

from absl import logging
from ml_collections import FrozenConfigDict

from maxtrain.checkpoints.format import OPTIMIZER, WEIGHTS, Checkpoint, open_checkpoint
from maxtrain.checkpoints.loading import describe_weights, load_weights
from maxtrain.data.loader import TrainingData, prepare_tokenizer
from maxtrain.data.tokenizers import Tokenizer, load_tokenizer
from maxtrain.errors import CheckpointError, DataError
from maxtrain.training.batches import BatchLayout
from maxtrain.training.step import State, TrainStep

_PROBE = "Two tokenizers that agree on this line, digits (3.14159) and Ünïcödé 字 included, are one.\n"


class StartingPoint:
    def __init__(self, config: FrozenConfigDict, resumed: Checkpoint | None):
        self._config, self._resumed = config, resumed
        self.checkpoint = resumed
        if not resumed and config.load_full_state_path:
            self.checkpoint = open_checkpoint(config.load_full_state_path, "load_full_state_path")
            if (stored := self.checkpoint.config["opt_type"]) != config.opt_type:
                raise CheckpointError(
                    f"load_full_state_path holds the state of opt_type={stored}, not {config.opt_type}. "
                    "Set that, or take the weights alone with load_parameters_path."
                )
        self.step = self.checkpoint.step + 1 if self.checkpoint else 0

    def describe(self) -> str:
        if self.checkpoint:
            return f"resuming after step {self.checkpoint.step}, from {self.checkpoint.path}"
        return describe_weights(self._config)

    def tokenizer(self) -> Tokenizer | None:
        config, resumed = self._config, self._resumed
        if not (resumed and resumed.tokenizer):
            tokenizer = prepare_tokenizer(config)
            return tokenizer or (
                prepare_tokenizer(config, evaluation=True) if config.eval_interval > 0 else None
            )
        tokenizer = load_tokenizer(str(resumed.tokenizer))
        path, as_bytes = config.tokenizer_path, config.tokenizer_type == "bytes"
        if as_bytes or path not in ("", resumed.config["tokenizer_path"]):
            named = load_tokenizer(path, config.tokenizer_type, config.hf_access_token)
            if (named.vocab_size, named.encode(_PROBE)) != (tokenizer.vocab_size, tokenizer.encode(_PROBE)):
                asked = "tokenizer_type=bytes" if as_bytes else f"tokenizer_path={path}"
                raise CheckpointError(
                    f"{asked} is not the tokenizer of {resumed.path}. "
                    "Leave it out to resume, or use another run_name."
                )
        return tokenizer

    def data(self, tokenizer: Tokenizer | None, batch: BatchLayout) -> TrainingData:
        def open_at(position: dict | None) -> TrainingData:
            return TrainingData(
                self._config, tokenizer, batch_size=batch.size, rows=batch.local_rows, position=position
            )

        if self._resumed or not self.checkpoint:
            return open_at(self._resumed.data_position if self._resumed else None)
        try:
            return open_at(self.checkpoint.data_position)
        except DataError:
            data = open_at(None)
            logging.warning(
                "load_full_state_path was trained on other data, so this data starts at its beginning."
            )
            return data

    def state(self, step: TrainStep) -> State:
        if not self.checkpoint:
            return State(load_weights(self._config, step.blueprint), step.optimizer.initialize())
        from maxtrain.checkpoints.arrays import restore_arrays

        path, moments = self.checkpoint.path, step.optimizer.shapes
        weights = restore_arrays(path / WEIGHTS, step.blueprint.shapes)
        return State(weights, restore_arrays(path / OPTIMIZER, moments) if moments else {})
