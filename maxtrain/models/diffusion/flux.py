"""The FLUX transformer."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float

from maxtrain.layers.diffusion.conditioning import Conditioning, Embedder, sinusoids
from maxtrain.layers.diffusion.flux import modulation_layer
from maxtrain.layers.diffusion.modulation import modulate, split_vectors
from maxtrain.layers.diffusion.positions import (
    Latents,
    Patches,
    from_patches,
    grid_of,
    positions_in,
    rotation_at,
    to_patches,
)
from maxtrain.layers.diffusion.specs import DoubleBlockSpec, SingleBlockSpec
from maxtrain.layers.execution import Execution
from maxtrain.layers.linear import PlainLinear
from maxtrain.layers.specs import LayerSpec
from maxtrain.layers.stack import Stack
from maxtrain.models.diffusion.specs import FluxSpec


class Stage(nnx.Module):
    """Holds one of the two stacks, so that its weights' names have the usual `layers.N`."""

    def __init__(self, specs: Sequence[LayerSpec], run: Execution, rngs: nnx.Rngs):
        self.layers = Stack(specs, run, rngs.params())


class Flux(nnx.Module):
    def __init__(self, spec: FluxSpec, run: Execution, rngs: nnx.Rngs):
        width = spec.sizes.width
        self.spec = spec
        self.run = run
        self.patches_in = PlainLinear((spec.patch_values, width), (None, "embed"), run, rngs, bias=True)
        self.text_in = PlainLinear((spec.text_dim, width), (None, "embed"), run, rngs, bias=True)
        self.time_in = Embedder(spec.time_dim, width, run, rngs)
        self.guidance_in = Embedder(spec.time_dim, width, run, rngs) if spec.guidance else None
        self.pooled_in = Embedder(spec.pooled_dim, width, run, rngs)
        self.double = Stage([DoubleBlockSpec(spec.sizes)] * spec.depth, run, rngs)
        self.single = Stage([SingleBlockSpec(spec.sizes)] * spec.single_depth, run, rngs)
        self.final_modulation = modulation_layer(width, 2, run, rngs)
        self.patches_out = PlainLinear((width, spec.patch_values), ("embed", None), run, rngs, bias=True)

    @jax.jit
    def __call__(
        self,
        hidden_states: Patches,
        encoder_hidden_states: Float[Array, "batch text text_dim"],
        pooled_projections: Float[Array, "batch pooled_dim"],
        timestep: Float[Array, " batch"],
        img_ids: Float[Array, "tokens 3"],
        txt_ids: Float[Array, "text 3"],
        guidance: Float[Array, " batch"] | None = None,
        dropout_key: Array | None = None,
        return_dict: bool = True,
    ) -> Patches:
        """The velocity of each token, in float32. The arguments are those of diffusers' `forward`.

        `timestep` is the noise level, from 0 to 1. Dropout is on only with a `dropout_key`.
        The result is one array whatever `return_dict` is.
        """
        spec = self.spec
        image = self.patches_in(hidden_states)
        text = self.text_in(encoder_hidden_states)
        positions = jnp.concatenate([_ids_of(txt_ids, text, "txt_ids"), _ids_of(img_ids, image, "img_ids")])
        vector = jax.nn.silu(self._embed_conditions(timestep, guidance, pooled_projections))
        rotation = rotation_at(positions, spec.rope_dims, spec.rope_base)
        given = Conditioning(vector, rotation, dropout_key=dropout_key)

        (text, image), _ = self.double.layers((text, image), given.for_layer(0))
        joined = self.run.constrain(jnp.concatenate([text, image], axis=1))
        joined, _ = self.single.layers(joined, given.for_layer(1))
        image = self.run.constrain(joined[:, text.shape[1] :])

        scale, shift = split_vectors(self.final_modulation(vector), 2, self.run)
        predicted = self.patches_out(modulate(image, shift, scale, spec.sizes.epsilon, self.run))
        return predicted.astype(jnp.float32)

    def velocity(
        self,
        latents: Latents,
        sigma: Float[Array, " batch"],
        text: Float[Array, "batch text text_dim"],
        pooled: Float[Array, "batch pooled_dim"] | None = None,
        guidance: Float[Array, " batch"] | None = None,
        dropout_key: Array | None = None,
    ) -> Latents:
        """The estimate of noise minus clean latents. Positions come from the latents' shape."""
        patch = self.spec.patch
        grid = grid_of(latents, patch)
        text_ids = np.zeros((text.shape[1], 3), np.float32)
        patches = to_patches(latents, patch)
        predicted = self(patches, text, pooled, sigma, positions_in(grid), text_ids, guidance, dropout_key)
        return from_patches(predicted, grid, patch)

    def _embed_conditions(self, sigma: Array, guidance: Array | None, pooled: Array) -> Array:
        def in_thousandths(x: Array) -> Array:
            return sinusoids(1000 * jnp.atleast_1d(x).astype(jnp.float32), self.spec.time_dim)

        vector = self.time_in(in_thousandths(sigma)) + self.pooled_in(pooled[:, None])
        if self.guidance_in is None:
            return vector
        if guidance is None:
            raise ValueError("This model has guidance_embeds=true, so it needs `guidance`.")
        return vector + self.guidance_in(in_thousandths(guidance))


def _ids_of(ids: Array, tokens: Array, name: str) -> Array:
    """As in diffusers, a batch of positions stands for its first."""
    ids = ids[0] if ids.ndim == 3 else ids
    if ids.shape != (tokens.shape[1], 3):
        raise ValueError(f"{name} must be {(tokens.shape[1], 3)}, a row for each token, and not {ids.shape}.")
    return ids.astype(jnp.float32)
