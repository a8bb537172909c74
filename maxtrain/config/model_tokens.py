"""What a Hugging Face model's own config files say about its tokens, apart from any tokenizer."""

from typing import Any

from absl import logging

from maxtrain.api import Config
from maxtrain.checkpoints.huggingface.files import CONFIG, ModelFiles, read_json
from maxtrain.checkpoints.sources import Saved, WeightSettings, source_of_keys
from maxtrain.data.tokenizers import Tokenizer
from maxtrain.data.tokenizers.kinds import GENERATION_CONFIG, joined_ids, token_ids_in
from maxtrain.errors import CheckpointError


def tokens_without_tokenizer(config: Config) -> tuple[dict[str, Any], bytes | None]:
    """What the Hugging Face model that these weights are, or were tuned from, says about its tokens."""
    source = source_of_keys(WeightSettings.of(config))
    origin = ModelFiles.of(config)
    if isinstance(source, Saved):
        stored = source.checkpoint.config
        if source.checkpoint.base:
            stored = config if config.hf_model else source.checkpoint.base["keys"]
        origin = ModelFiles(stored["hf_model"], config.hf_access_token, stored.get("hf_revision", ""))
    if not origin.hf_model:
        return {}, None
    try:
        return _token_ids_of(origin), _generation_config_of(origin)
    except CheckpointError as error:
        logging.warning("%s\nSo the export names no special tokens.", error)
        return {}, None


def _token_ids_of(model: ModelFiles) -> dict[str, Any]:
    options = model.fetch(CONFIG)
    return token_ids_in(read_json(options)) if options else {}


def _generation_config_of(model: ModelFiles) -> bytes | None:
    file = model.fetch(GENERATION_CONFIG)
    if file is None:
        return None
    read_json(file)  # It names a damaged file.
    return file.read_bytes()


def with_models_tokens(config: Config, tokenizer: Tokenizer) -> Tokenizer:
    """Adds what `hf_model` says about tokens. A tokenizer from elsewhere keeps its own ids first."""
    if not config.hf_model:
        return tokenizer
    model = ModelFiles.of(config)
    ids = _token_ids_of(model)
    if config.tokenizer_path == config.hf_model:  # It has read the generation_config.json beside it.
        tokenizer.adopt(ids, None)
        return tokenizer
    own = {key: value for key, value in tokenizer.config_ids().items() if value is not None}
    stops = joined_ids(own.get("eos_token_id"), ids.get("eos_token_id"))
    tokenizer.adopt(ids | own | {"eos_token_id": stops}, _generation_config_of(model))
    return tokenizer
