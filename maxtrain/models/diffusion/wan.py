"""The WAN transformer."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float

from maxtrain.layers.diffusion.conditioning import Conditioning, Embedder, sinusoids
from maxtrain.layers.diffusion.modulation import modulate, split_vectors
from maxtrain.layers.diffusion.positions import (
    Latents,
    from_patches,
    grid_of,
    positions_in,
    rotation_at,
    to_patches,
)
from maxtrain.layers.diffusion.specs import WanBlockSpec
from maxtrain.layers.diffusion.wan import modulation_table
from maxtrain.layers.execution import Execution
from maxtrain.layers.linear import Float32Linear, PlainLinear
from maxtrain.layers.mlp import ACTIVATIONS
from maxtrain.layers.stack import Stack
from maxtrain.models.diffusion.specs import WanSpec


class Wan(nnx.Module):
    def __init__(self, spec: WanSpec, run: Execution, rngs: nnx.Rngs):
        width = spec.sizes.width
        self.spec = spec
        self.run = run
        self.patches_in = PlainLinear((spec.patch_values, width), (None, "embed"), run, rngs, bias=True)
        self.text_in = Embedder(spec.text_dim, width, run, rngs, ACTIVATIONS["gelu"], PlainLinear)
        self.time_in = Embedder(spec.time_dim, width, run, rngs)
        self.time_modulation = Float32Linear((width, 6 * width), ("embed", "mlp"), run, rngs, bias=True)
        block = WanBlockSpec(spec.sizes, spec.cross_attention_norm)
        self.layers = Stack([block] * spec.depth, run, rngs.params())
        self.final_modulation = modulation_table(width, 2, run, rngs)
        self.patches_out = PlainLinear((width, spec.patch_values), ("embed", None), run, rngs, bias=True)

    @jax.jit
    def __call__(
        self,
        hidden_states: Latents,
        timestep: Float[Array, " batch"],
        encoder_hidden_states: Float[Array, "batch text text_dim"],
        dropout_key: Array | None = None,
        return_dict: bool = True,
    ) -> Latents:
        """The velocity of the latents, in float32. The arguments are those of diffusers' `forward`.

        `timestep` is the noise level in thousandths. Dropout is on only with a `dropout_key`.
        The result is one array whatever `return_dict` is.
        """
        spec = self.spec
        grid = grid_of(hidden_states, spec.patch)
        x = self.patches_in(to_patches(hidden_states, spec.patch))
        time = self.time_in(sinusoids(jnp.atleast_1d(timestep), spec.time_dim))
        text = self.text_in(encoder_hidden_states)
        given = Conditioning(
            vector=self.time_modulation(jax.nn.silu(time)),
            rotation=rotation_at(jnp.asarray(positions_in(grid)), spec.rope_dims, spec.rope_base),
            text=jnp.broadcast_to(text, (len(x), *text.shape[1:])),
            dropout_key=dropout_key,
        )
        x, _ = self.layers(x, given)
        shift, scale = split_vectors(jnp.tile(time, 2) + self.final_modulation[...], 2, self.run)
        predicted = self.patches_out(modulate(x, shift, scale, spec.sizes.epsilon, self.run))
        return from_patches(predicted, grid, spec.patch, channels_last=True).astype(jnp.float32)

    def velocity(
        self,
        latents: Latents,
        sigma: Float[Array, " batch"],
        text: Float[Array, "batch text text_dim"],
        pooled: Array | None = None,
        guidance: Array | None = None,
        dropout_key: Array | None = None,
    ) -> Latents:
        """The estimate of noise minus clean latents. WAN reads neither `pooled` nor `guidance`."""
        return self(latents, 1000 * sigma, text, dropout_key)
