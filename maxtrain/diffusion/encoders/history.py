"""What lets a clip go through causal convolutions in pieces, with the result of the whole clip."""

from dataclasses import dataclass

import jax.numpy as jnp

from maxtrain.diffusion.encoders.layers import Frames


@dataclass
class History:
    """The last frames that each convolution saw. The first piece of a clip is its first frame alone."""

    frames: dict[str, Frames]
    is_first_piece: bool

    def prepend(self, name: str, piece: Frames, count: int) -> Frames:
        """The piece behind the `count` frames that came before it. Those before the clip are zero."""
        if name in self.frames:
            earlier = self.frames[name]
        else:
            earlier = jnp.zeros((count, *piece.shape[1:]))
        extended = jnp.concatenate([earlier, piece])
        self.frames[name] = extended[-count:]
        return extended
