"""Whole diffusers pipelines with random weights and odd sizes. Only tests marked `torch` may call these."""

import json
import string

WORDS = ["a", "the", "red", "blue", "cat", "dog", "on", "mat", "runs", "photo", "of"]


def flux_pipeline(folder, guidance=True):
    """Saves a FLUX pipeline whose tokens are 4 by 4 pixels, and returns it."""
    import diffusers
    import torch
    import transformers

    torch.manual_seed(0)
    clip_tokenizer = _clip_tokenizer(folder / "tokenizer")
    t5_tokenizer = _t5_tokenizer()
    clip = transformers.CLIPTextConfig(
        vocab_size=len(clip_tokenizer),
        hidden_size=20,
        intermediate_size=37,
        num_hidden_layers=2,
        num_attention_heads=2,
        bos_token_id=0,
        eos_token_id=2,  # as wrong as in the published folders
    )
    pipeline = diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(
            use_dynamic_shifting=guidance, shift=3.0 if guidance else 1.0
        ),
        vae=diffusers.AutoencoderKL(
            latent_channels=3,
            block_out_channels=(8, 16),
            down_block_types=("DownEncoderBlock2D",) * 2,
            up_block_types=("UpDecoderBlock2D",) * 2,
            layers_per_block=1,
            norm_num_groups=4,
            use_quant_conv=False,
            use_post_quant_conv=False,
            shift_factor=0.1159,
            scaling_factor=0.3611,
        ),
        text_encoder=transformers.CLIPTextModel(clip),
        tokenizer=clip_tokenizer,
        text_encoder_2=transformers.T5EncoderModel(transformers.T5Config(**_t5_sizes(t5_tokenizer))),
        tokenizer_2=t5_tokenizer,
        transformer=diffusers.FluxTransformer2DModel(
            in_channels=12,
            num_layers=2,
            num_single_layers=3,
            attention_head_dim=20,
            num_attention_heads=3,
            joint_attention_dim=28,
            pooled_projection_dim=20,
            guidance_embeds=guidance,
            axes_dims_rope=(4, 6, 10),
        ),
    )
    return _saved(pipeline, folder)


def wan_pipeline(folder):
    """Saves a WAN pipeline whose tokens are 16 by 16 pixels and 4 frames, and returns it."""
    import diffusers
    import torch
    import transformers

    torch.manual_seed(0)
    tokenizer = _t5_tokenizer()
    pipeline = diffusers.WanPipeline(
        scheduler=diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
        vae=diffusers.AutoencoderKLWan(
            base_dim=4,
            z_dim=5,
            dim_mult=[1, 2, 2, 2],
            num_res_blocks=1,
            latents_mean=[0.3, -0.2, 0.1, 0.0, -0.5],
            latents_std=[1.5, 0.7, 2.0, 1.1, 0.9],
        ),
        text_encoder=transformers.UMT5EncoderModel(transformers.UMT5Config(**_t5_sizes(tokenizer))),
        tokenizer=tokenizer,
        transformer=diffusers.WanTransformer3DModel(
            num_attention_heads=3,
            attention_head_dim=20,
            in_channels=5,
            out_channels=5,
            text_dim=28,
            freq_dim=24,
            ffn_dim=52,
            num_layers=3,
        ),
    )
    return _saved(pipeline, folder)


def _saved(pipeline, folder):
    """No norm or bias stays at its starting value, and the transformer is in several files."""
    import torch

    for part in pipeline.components.values():
        if isinstance(part, torch.nn.Module):
            part.eval()
            for weight in part.parameters():
                if weight.squeeze().ndim == 1:
                    weight.data += 0.1 * torch.randn_like(weight)
    pipeline.set_progress_bar_config(disable=True)
    pipeline.save_pretrained(folder, max_shard_size="400KB")
    return pipeline


def _t5_sizes(tokenizer):
    return {
        "vocab_size": len(tokenizer) + 3,
        "d_model": 28,
        "d_kv": 6,
        "d_ff": 44,
        "num_layers": 2,
        "num_heads": 3,
        "relative_attention_num_buckets": 8,
        "relative_attention_max_distance": 10,
        "feed_forward_proj": "gated-gelu",
    }


def _t5_tokenizer():
    import transformers

    pieces = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), ("▁", -3.0)]
    pieces += [(f"▁{word}", -2.0) for word in WORDS]
    pieces += [(letter, -5.0) for letter in string.ascii_letters + string.digits + ",.&"]
    return transformers.T5Tokenizer(vocab=pieces, extra_ids=0)


def _clip_tokenizer(folder):
    import transformers

    letters = string.ascii_lowercase + string.digits + ",.&"
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "ca", "cat</w>"]
    vocabulary = {token: id for id, token in enumerate([*tokens, "<|startoftext|>", "<|endoftext|>"])}
    folder.mkdir(parents=True)
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    (folder / "merges.txt").write_text("#version: 0.2\nc a\nca t</w>\n")
    return transformers.CLIPTokenizer.from_pretrained(folder, model_max_length=77)
