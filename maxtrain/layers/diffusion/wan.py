"""WAN's block: self-attention over the clip, cross-attention to the text, and an MLP."""

import jax.numpy as jnp
from flax import nnx

from maxtrain.api import WeightInfo
from maxtrain.layers.diffusion.branches import Attention, Mlp, attend
from maxtrain.layers.diffusion.conditioning import Conditioning
from maxtrain.layers.diffusion.modulation import LayerNorm, modulations
from maxtrain.layers.diffusion.specs import WanBlockSpec
from maxtrain.layers.execution import Execution, Hidden
from maxtrain.layers.weights import normal


def modulation_table(width: int, vectors: int, run: Execution, rngs: nnx.Rngs) -> nnx.Param:
    """Learned vectors, end to end, that are added to those of the noise level."""
    return normal(run, rngs, (vectors * width,), width**-0.5, WeightInfo((), "vector"))


class WanBlock(nnx.Module):
    def __init__(self, spec: WanBlockSpec, run: Execution, rngs: nnx.Rngs):
        sizes = spec.sizes
        self.sizes = sizes
        self.run = run
        self.modulation = modulation_table(sizes.width, 6, run, rngs)
        self.attention = Attention(sizes, run, rngs, norm_by_head=False)
        self.cross_norm = LayerNorm(sizes.width, sizes.epsilon, run) if spec.cross_attention_norm else None
        self.cross_attention = Attention(sizes, run, rngs, norm_by_head=False)
        self.mlp = Mlp(sizes, run, rngs)

    def __call__(self, x: Hidden, given: Conditioning) -> tuple[Hidden, None]:
        epsilon = self.sizes.epsilon
        vectors = given.vector + self.modulation[...].astype(jnp.float32)
        of_attention, of_mlp = modulations(vectors, 2, self.run)
        x = of_attention.after(x, self._attend_to_itself(of_attention.before(x, epsilon), given))
        x += self._attend_to_text(self.cross_norm(x) if self.cross_norm else x, given)
        x = of_mlp.after(x, self.mlp(of_mlp.before(x, epsilon), given.dropout_key, site=2))
        return self.run.constrain(x), None

    def _attend_to_itself(self, x: Hidden, given: Conditioning) -> Hidden:
        context = attend(self.sizes, self.run, *self.attention(x, x), given.rotation)
        return self.attention.project_out(context, given.dropout_key, site=0)

    def _attend_to_text(self, x: Hidden, given: Conditioning) -> Hidden:
        assert given.text is not None
        context = attend(self.sizes, self.run, *self.cross_attention(x, given.text), rotation=None)
        return self.cross_attention.project_out(context, given.dropout_key, site=1)
