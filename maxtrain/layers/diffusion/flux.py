"""FLUX's two blocks. In both, the text and the image share one attention, with the text first."""

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from maxtrain.layers.block import dropout
from maxtrain.layers.diffusion.branches import Attention, Mlp, Projections, activate, attend
from maxtrain.layers.diffusion.conditioning import Conditioning
from maxtrain.layers.diffusion.modulation import Modulation, modulations
from maxtrain.layers.diffusion.specs import BlockSizes
from maxtrain.layers.execution import Execution, Hidden
from maxtrain.layers.linear import Linear, PlainLinear


def modulation_layer(width: int, vectors: int, run: Execution, rngs: nnx.Rngs) -> PlainLinear:
    return PlainLinear((width, vectors * width), ("embed", "mlp"), run, rngs, bias=True)


class Stream(nnx.Module):
    """The weights that a double block has once for the text, and once for the image."""

    def __init__(self, sizes: BlockSizes, run: Execution, rngs: nnx.Rngs):
        self.sizes = sizes
        self.run = run
        self.modulation = modulation_layer(sizes.width, 6, run, rngs)
        self.attention = Attention(sizes, run, rngs, norm_by_head=True)
        self.mlp = Mlp(sizes, run, rngs)

    def before_attention(self, x: Hidden, vector: Array) -> tuple[tuple[Array, ...], list[Modulation]]:
        """Its queries, keys and values, and the modulations of its two branches."""
        branches = modulations(self.modulation(vector), 2, self.run)
        normed = branches[0].before(x, self.sizes.epsilon)
        return self.attention(normed, normed), branches

    def after_attention(
        self, x: Hidden, context: Hidden, branches: list[Modulation], dropout_key: Array | None
    ) -> Hidden:
        of_attention, of_mlp = branches
        x = of_attention.after(x, self.attention.project_out(context, dropout_key, site=0))
        x = of_mlp.after(x, self.mlp(of_mlp.before(x, self.sizes.epsilon), dropout_key, site=1))
        return self.run.constrain(x)


class DoubleBlock(nnx.Module):
    def __init__(self, sizes: BlockSizes, run: Execution, rngs: nnx.Rngs):
        self.sizes = sizes
        self.run = run
        self.text = Stream(sizes, run, rngs)
        self.image = Stream(sizes, run, rngs)

    def __call__(
        self, streams: tuple[Hidden, Hidden], given: Conditioning
    ) -> tuple[tuple[Hidden, Hidden], None]:
        text, image = streams
        text_heads, text_branches = self.text.before_attention(text, given.vector)
        image_heads, image_branches = self.image.before_attention(image, given.vector)
        q, k, v = (jnp.concatenate(pair, axis=1) for pair in zip(text_heads, image_heads, strict=True))
        context = attend(self.sizes, self.run, q, k, v, given.rotation)
        of_text, of_image = jnp.split(context, [text.shape[1]], axis=1)
        text = self.text.after_attention(text, of_text, text_branches, given.for_layer(0).dropout_key)
        image = self.image.after_attention(image, of_image, image_branches, given.for_layer(1).dropout_key)
        return (text, image), None


class SingleBlock(nnx.Module):
    """Attention and the MLP read the same input, and share one output projection."""

    def __init__(self, sizes: BlockSizes, run: Execution, rngs: nnx.Rngs):
        self.sizes = sizes
        self.run = run
        self.modulation = modulation_layer(sizes.width, 3, run, rngs)
        self.attention = Projections(sizes, run, rngs, norm_by_head=True)
        self.up = Linear((sizes.width, sizes.mlp_dim), ("embed", "mlp"), run, rngs, bias=True)
        self.out = Linear((sizes.width + sizes.mlp_dim, sizes.width), ("mlp", "embed"), run, rngs, bias=True)

    def __call__(self, x: Hidden, given: Conditioning) -> tuple[Hidden, None]:
        run = self.run
        (branch,) = modulations(self.modulation(given.vector), 1, run)
        normed = branch.before(x, self.sizes.epsilon)
        q, k, v = self.attention(normed, normed)
        context = attend(self.sizes, run, q, k, v, given.rotation)
        joined = run.constrain(jnp.concatenate([context, activate(self.up(normed))], axis=-1), "mlp")
        y = dropout(checkpoint_name(self.out(joined), "out_proj"), run.dropout_rate, given.dropout_key, 0)
        return run.constrain(branch.after(x, y)), None
