"""The log-probability of each target in rows that hold one sequence each, as in DPO and GRPO."""

import jax
import jax.numpy as jnp
from jax import Array

from maxtrain.api import Batch, Sums
from maxtrain.layers.execution import Tokens
from maxtrain.models.language import Transformer


def target_log_probs(
    model: Transformer, batch: Batch, key: Array | None = None, temperature: float = 1.0
) -> tuple[Array, Sums]:
    """Float32, shaped like `batch["targets"]`, and 0 wherever `loss_weights` is. Also the layers' sums."""
    shape = batch["targets"].shape
    rows = {
        name: batch[name].reshape(-1, shape[-1]) for name in ("inputs", "targets", "positions", "segment_ids")
    }
    tokens = Tokens(
        rows["positions"], None, rows["segment_ids"] != 0, key if model.run.dropout_rate else None
    )
    hidden, layers = model.hidden(rows["inputs"], tokens)
    log_probs = jax.nn.log_softmax(model.logits(hidden) / temperature)
    picked = jnp.take_along_axis(log_probs, rows["targets"][..., None], -1).reshape(shape)
    return jnp.where(batch["loss_weights"] != 0, picked, 0), layers
