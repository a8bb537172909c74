"""The vendors' attention kernels: splash on TPU, and cuDNN on NVIDIA GPUs."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive

from maxtrain.kernels import attention
from maxtrain.kernels.attention import AttentionRequest, Context, Keys, Queries, Segments, Sinks, Values

_LANES = 128  # a TPU tile's width; cuDNN's backward pass also wants round lengths


def _splash(
    request: AttentionRequest, q: Queries, k: Keys, v: Values, segments: Segments, sinks: Sinks
) -> Context:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    length, heads = q.shape[1:3]
    q = (q.astype(jnp.float32) * request.scale).astype(q.dtype)
    q, k, v = (attention.pad_length(x, _LANES).swapaxes(1, 2) for x in (q, k, v))
    shape = (q.shape[2], q.shape[2])
    mask = splash.LocalMask(shape, (request.window - 1, 0), 0) if request.window else splash.CausalMask(shape)
    block = next(size for size in (512, 256, _LANES) if shape[0] % size == 0)
    names = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq")
    sizes: dict = {f"block_{name}": block for name in names}
    # The kernel's mask tables must be constants, not values traced inside a scan or a remat.
    with jax.ensure_compile_time_eval():
        kernel = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([mask] * heads),
            block_sizes=splash.BlockSizes(**sizes),
            attn_logits_soft_cap=request.soft_cap,
            residual_checkpoint_name="context",
            interpret=request.chip.platform != "tpu",
        )

    def one_sequence(q: Array, k: Array, v: Array, documents: Array | None) -> Array:
        ids = None if documents is None else splash.SegmentIds(documents, documents)
        return kernel(q, k, v, ids, sinks=None if sinks is None else sinks.astype(jnp.float32))

    # Where its document starts names it, even if two documents were given one id.
    documents = None
    if segments is not None:
        documents = attention.first_visible(shape[0], None, attention.pad_length(segments, _LANES))
    return jax.vmap(one_sequence)(q, k, v, documents).swapaxes(1, 2)[:, :length]


def _splash_limits(request: AttentionRequest) -> list[str]:
    return [] if request.chip.platform == "tpu" else ["it needs a TPU"]


def _cudnn(
    request: AttentionRequest, q: Queries, k: Keys, v: Values, segments: Segments, sinks: Sinks
) -> Context:
    length = q.shape[1]
    q, k, v = (attention.pad_length(x, _LANES) for x in (q, k, v))
    mask, window = None, (request.window - 1, 0) if request.window else None
    if segments is not None:
        # Documents go in as a mask, which the heads share and which carries the window too. cuDNN also
        # takes offsets, but JAX keeps that form private, it needs a bound on the documents in a row,
        # and JAX 0.10 gives it the wrong strides for grouped heads.
        padded = attention.pad_length(segments, _LANES)
        mask, window = attention.full_mask(q.shape[1], request.window, padded)[:, None], None
    context = jax.nn.dot_product_attention(
        q,
        k,
        v,
        mask=mask,
        scale=request.scale,
        is_causal=True,
        local_window_size=window,
        implementation="cudnn" if request.chip.platform == "cuda" else "xla",  # the latter for tests
    )
    return context[:, :length]


def is_cudnn_forward(primitive: Primitive, *operands: object, **parameters: object) -> bool:
    """A remat policy. What cuDNN's backward pass needs is made inside JAX, where we cannot name it."""
    return primitive.name == "dot_product_attention_fwd_wrapper"


def _cudnn_limits(request: AttentionRequest) -> list[str]:
    if request.chip.cuda_capability < 8:
        return ["it needs an NVIDIA GPU, Ampere or later"]
    largest = 256 if request.chip.cuda_capability >= 9 else 128
    limits = {
        "it needs dtype=bfloat16": request.dtype != jnp.bfloat16,
        f"its head size is a multiple of 8 up to {largest}": request.head_dim % 8
        or request.head_dim > largest,
        "its keys and values have one size": request.head_dim != request.value_dim,
    }
    return [limit for limit, broken in limits.items() if broken]


SPLASH = attention.AttentionBackend("splash", _splash, attention.EVERY_FEATURE, _splash_limits)
CUDNN = attention.AttentionBackend("cudnn", _cudnn, frozenset({"window", "segments"}), _cudnn_limits)
