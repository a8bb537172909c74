"""Train diffusers' FLUX or WAN under `torch.compile` by flow matching on noise, printing a line per step.

The one argument is a JSON object of maxtrain's keys. Only PyTorch and diffusers are imported.
"""

import json
import sys
from collections.abc import Callable
from types import SimpleNamespace

import diffusers
import torch

Velocity = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]  # of latents, sigma and text
Built = tuple[torch.nn.Module, Velocity, tuple[int, ...]]  # with the shape of one example's latents


def latent_sides(keys: SimpleNamespace) -> tuple[int, int]:
    height = keys.height or keys.resolution
    width = keys.width or keys.resolution
    return height // keys.vae_spatial_factor, width // keys.vae_spatial_factor


def flux(keys: SimpleNamespace) -> Built:
    """The latents are packed beforehand, as a cache would hold them."""
    model = diffusers.FluxTransformer2DModel(
        in_channels=4 * keys.latent_channels,
        num_layers=keys.base_num_decoder_layers,
        num_single_layers=keys.num_single_layers,
        attention_head_dim=keys.head_dim,
        num_attention_heads=keys.base_num_query_heads,
        joint_attention_dim=keys.text_dim,
        pooled_projection_dim=keys.pooled_text_dim,
        guidance_embeds=keys.guidance_embeds,
        axes_dims_rope=tuple(keys.rope_axes_dims),
    )
    batch = int(keys.per_device_batch_size)
    rows, columns = (side // 2 for side in latent_sides(keys))
    fixed = {
        "pooled_projections": torch.randn(batch, keys.pooled_text_dim),
        "img_ids": torch.cartesian_prod(torch.arange(1), torch.arange(rows), torch.arange(columns)).float(),
        "txt_ids": torch.zeros(keys.max_sequence_length, 3),
        "guidance": torch.full((batch,), 3.5) if keys.guidance_embeds else None,
    }

    def velocity(latents: torch.Tensor, sigma: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
        return model(latents, text, timestep=sigma, return_dict=False, **fixed)[0]

    return model, velocity, (rows * columns, 4 * keys.latent_channels)


def wan(keys: SimpleNamespace) -> Built:
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=keys.base_num_query_heads,
        attention_head_dim=keys.head_dim,
        in_channels=keys.latent_channels,
        out_channels=keys.latent_channels,
        text_dim=keys.text_dim,
        ffn_dim=keys.base_mlp_dim,
        num_layers=keys.base_num_decoder_layers,
    )

    def velocity(latents: torch.Tensor, sigma: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
        return model(latents, 1000 * sigma, text, return_dict=False)[0]

    frames = 1 + (keys.num_frames - 1) // keys.vae_temporal_factor
    return model, velocity, (keys.latent_channels, frames, *latent_sides(keys))


def main(keys: SimpleNamespace) -> None:
    device = "cuda" if keys.hardware == "gpu" else "cpu"
    with torch.device(device):
        model, velocity, shape = {"flux": flux, "wan": wan}[keys.decoder_block](keys)
    print(f"parameters: {sum(weight.numel() for weight in model.parameters())}", flush=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, weight_decay=0, fused=True)

    @torch.compile
    def loss_of(latents: torch.Tensor, noise: torch.Tensor, sigma: torch.Tensor, text: torch.Tensor):
        level = sigma.reshape(-1, *[1] * len(shape))
        with torch.autocast(device, getattr(torch, keys.dtype), enabled=keys.dtype != "float32"):
            predicted = velocity((1 - level) * latents + level * noise, sigma, text)
        return torch.nn.functional.mse_loss(predicted.float(), noise - latents)

    batch = int(keys.per_device_batch_size)
    for step in range(keys.steps):
        latents, noise = torch.randn(2, batch, *shape, device=device)
        text = torch.randn(batch, keys.max_sequence_length, keys.text_dim, device=device)
        loss = loss_of(latents, noise, torch.rand(batch, device=device), text)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        print(f"completed step: {step}, loss: {loss.item():.3f}", flush=True)


if __name__ == "__main__":
    main(SimpleNamespace(**json.loads(sys.argv[1])))
