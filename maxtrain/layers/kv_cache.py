"""What one layer remembers of earlier tokens."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jaxtyping import Float, Int

from maxtrain.kernels.decode_attention import Stored
from maxtrain.layers.execution import Execution, Tokens
from maxtrain.layers.specs import AttentionSpec
from maxtrain.quant.formats import quantize
from maxtrain.runtime.mesh import sharding


@jax.tree_util.register_dataclass
@dataclass
class KVCache:
    """A ring: position p is in row p % rows. Keys are stored rotated, so the rows' order does not matter.

    The parts are keys and values; in latent attention, the latent and the key that the heads share.
    """

    parts: tuple[Stored, ...]
    scale_per_head: bool = field(metadata={"static": True})

    @classmethod
    def shapes(
        cls, spec: AttentionSpec, run: Execution, slots: int, length: int, quantized: str | None
    ) -> "KVCache":
        """`quantized` is what shares one int8 scale: `heads_and_dkv` or `dkv`."""
        heads, rows = 1 if spec.latent else spec.kv_heads, min(length, spec.window or length)
        dims = (spec.latent.kv_rank, spec.latent.rope_dim) if spec.latent else (spec.head_dim, spec.head_dim)
        as_bits = run.chip.platform == "cpu" and run.dtype == jnp.bfloat16
        dtype = jnp.int8 if quantized else jnp.uint16 if as_bits else run.dtype

        def array(dtype: jax.typing.DTypeLike, *shape: int) -> Array:
            placed = sharding(run.mesh, shape, ("batch", "heads", None, None)[: len(shape)])
            return ShapeDtypeStruct(shape, dtype, sharding=placed)  # type: ignore[return-value]

        scale = array(jnp.float32, slots, heads if quantized == "dkv" else 1, rows) if quantized else None
        return cls(
            tuple(Stored(array(dtype, slots, heads, rows, dim), scale) for dim in dims), quantized == "dkv"
        )

    @property
    def rows(self) -> int:
        return self.parts[0].values.shape[2]

    def held(self, tokens: Tokens) -> Int[Array, " slots"]:
        return jnp.minimum(tokens.positions[:, 0] + 1, self.rows)

    def write(self, tokens: Tokens, *entries: Float[Array, "slots length kv_heads dim"]) -> None:
        """Adds one token to each slot, or replaces everything with one prompt, padded at its end."""
        new = tuple(self._encode(x.swapaxes(1, 2), like) for x, like in zip(entries, self.parts, strict=True))
        length = entries[0].shape[1]
        if length == 1:

            def put(old: Array, new: Array, row: Array) -> Array:
                return old.at[:, row].set(new[:, 0], mode="promise_in_bounds")

            rows = tokens.positions[:, 0] % self.rows
            new = jax.tree.map(lambda old, new: jax.vmap(put)(old, new, rows), self.parts, new)
        elif length > self.rows:
            last = (length if tokens.real is None else tokens.real.sum()) - 1
            newest = jnp.maximum(last - (last - jnp.arange(self.rows)) % self.rows, 0)
            new = jax.tree.map(lambda x: x[:, :, newest], new)
        self.parts = new

    def _encode(self, x: Array, like: Stored) -> Stored:
        if like.scale is None:
            return Stored(x.view(like.values.dtype))
        values, scale = quantize(x, like.values.dtype, (3,) if self.scale_per_head else (1, 3))
        return Stored(values, scale[..., 0])
