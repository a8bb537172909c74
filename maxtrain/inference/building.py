"""From a config to an engine and its weights, for the commands that decode."""

import functools
import math

import numpy as np
from jax.sharding import Mesh

from maxtrain.api import Config
from maxtrain.checkpoints.sources import WeightSettings, WeightSource, weight_source
from maxtrain.config.building import adapter_for, model_name_of
from maxtrain.data.tokenizers import Tokenizer
from maxtrain.errors import ConfigError
from maxtrain.inference.engine import Engine
from maxtrain.inference.model import CacheSettings, ServingModel
from maxtrain.inference.sampling import Sampler
from maxtrain.layers.specs import ModelSpec
from maxtrain.models.blueprint import ExecutionSettings
from maxtrain.models.registry import model_spec
from maxtrain.models.summary import describe_model
from maxtrain.runtime.memory import MemoryBudget, bytes_per_device


def serving_model_for(config: Config, mesh: Mesh) -> ServingModel:
    spec = model_spec(config)
    if not isinstance(spec, ModelSpec):
        raise ConfigError(
            f"decoder_block={config.decoder_block} cannot be decoded: its spec is a {type(spec).__name__}, "
            "and decoding needs a language model's, a maxtrain.layers.specs.ModelSpec."
        )
    return ServingModel(
        spec, ExecutionSettings.of(config), CacheSettings.of(config), mesh, adapter_for(config)
    )


def engine_for(
    config: Config, model: ServingModel, slots: int, length: int, allowed: np.ndarray | None = None
) -> Engine:
    """`allowed` says of each id whether it may be chosen; by default all may."""
    return Engine(
        model,
        functools.partial(Sampler.of(config), allowed=allowed),
        MemoryBudget.of(config),
        slots=slots,
        length=length,
        smallest_bucket=config.max_prefill_predict_length,
        seed=config.init_weights_seed,
    )


def allowed_ids(tokenizer: Tokenizer, vocab_size: int) -> np.ndarray | None:
    """Which rows of the model's vocabulary are tokens, and not padding. None if all are."""
    allowed = np.isin(np.arange(vocab_size), [*tokenizer.used_ids(), *tokenizer.stop_ids])
    return None if allowed.all() else allowed


def cache_length(longest: int, max_length: int) -> int:
    """A power of two where that fits, so that the next run finds its programs in the compilation cache."""
    return min(2 ** math.ceil(math.log2(longest)), max_length)


def load_from(source: WeightSource, engine: Engine) -> None:
    """Reads the weights into the engine, once it is clear that they fit."""
    model = engine.model
    # Stored weights are narrowed as they are read. Fresh ones are made whole.
    wanted = model.narrowed if source.is_stored else model.blueprint.shapes
    engine.budget.check(engine.mesh, engine.needs)
    engine.budget.check(engine.mesh, {"weights as loaded": bytes_per_device(wanted)})
    engine.load(source.read(model.blueprint, wanted), consume=True)


def describe_engine(config: Config, engine: Engine) -> dict[str, str]:
    """The lines of the start-up summary."""
    model = engine.model
    cache_dtype = config.kv_quant_dtype if config.quantize_kvcache else config.dtype
    return describe_model(model_name_of(config), model.blueprint, packed=False) | {
        "numerics": f"{config.dtype} matmuls, on matrices converted once; layers are not scanned",
        "weights": weight_source(WeightSettings.of(config)).describe(),
        "cache": f"{engine.slots} x {engine.length} tokens in {cache_dtype}",
        "memory": engine.budget.describe(engine.mesh, engine.needs),
        # Finding out builds the C++ kernels, which a dry run does not need.
        "slower": "" if config.dry_run else model.why_slow(),
    }
