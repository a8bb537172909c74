"""Checks of the keys for diffusion models, and which keys mean nothing for the kind of model at hand."""

from collections.abc import Iterator

from maxtrain.api import Config
from maxtrain.config.schema import all_keys, changed_keys
from maxtrain.errors import ConfigError
from maxtrain.models.diffusion.specs import FLOW_MATCHING, DiffusionSpec
from maxtrain.models.registry import is_diffusion, model_spec

# They shape the data, and so are part of the architecture although no spec holds them.
AUTOENCODER_KEYS = ("vae_spatial_factor", "vae_temporal_factor")

_TEXT_OBJECTIVES = ("next_token", "dpo", "grpo", "distillation")
_TEXT_SECTIONS = (
    "Conversations",
    "Preferences",
    "Reinforcement learning",
    "Distillation",
    "Tasks",
    "Inference",
)
_PROMPTS = ("prompt", "prompts_file")
_TEXT_KEYS = (
    "max_position_embeddings max_target_length z_loss_multiplier logits_dot_in_fp32 skip_padding "
    "sparse_matmul megablox train_data_columns eval_data_columns tokenizer_path tokenizer_type "
    "tiktoken_encoding add_bos add_eos packing max_segments_per_seq synthetic_documents_per_row data_streams"
)


def problems(c: Config) -> Iterator[str]:
    model = f"decoder_block={c.decoder_block}"
    if not is_diffusion(c.decoder_block):
        if c.objective == FLOW_MATCHING:
            yield (
                f"objective={FLOW_MATCHING} trains a diffusion model, and {model} is none. "
                "Start from base_flux_dev.yml or base_wan_1_3b.yml."
            )
        return
    for_text = {
        f"objective={c.objective}": c.objective in _TEXT_OBJECTIVES,
        "use_sft=true": c.use_sft,
        "data_format=text": c.data_format == "text",
        "tasks": c.tasks,
    }
    for setting, is_set in for_text.items():
        if is_set:
            yield f"{setting} needs a language model, and {model} is a diffusion model. Leave it out."
    if not c.timesteps_list:
        yield "timesteps_list must hold at least one noise level to evaluate at, such as [500]."
    if len(c.shift_token_range) != 2 or c.shift_token_range[0] >= c.shift_token_range[1]:
        yield f"shift_token_range={list(c.shift_token_range)} must be two numbers, the smaller first."


def refuse_for_text_command(config: Config) -> None:
    if is_diffusion(config.decoder_block):
        raise ConfigError(
            f"This command decodes text, and decoder_block={config.decoder_block} is a diffusion model. "
            "`maxtrain generate` samples from it."
        )


def training_notices(config: Config) -> Iterator[str]:
    spec = model_spec(config)
    changed = changed_keys(config)
    is_one_sided = "guidance_scale" in changed and "training_guidance_scale" not in changed
    if isinstance(spec, DiffusionSpec) and spec.takes_guidance and is_one_sided:
        yield (
            f"guidance_scale={config.guidance_scale:g} is for sampling only. In training the model is told "
            f"training_guidance_scale={config.training_guidance_scale:g}."
        )


def switched_off(c: Config) -> list[tuple[object, str, str]]:
    """Rows for `notices.py`: whether a feature is off, the words for that, and its keys."""
    spec = model_spec(c)
    if not isinstance(spec, DiffusionSpec):
        return [(True, "without a diffusion model", _keys_in("Diffusion"))]
    is_wan = spec.has_cross_attention
    reads_no_files = c.dataset_type == "synthetic" and not c.eval_dataset_path
    return [
        (True, "on a diffusion model", f"{_keys_in(*_TEXT_SECTIONS)} {_TEXT_KEYS}"),
        (reads_no_files, "on synthetic data", _keys_in("Diffusion: data")),
        (c.height and c.width, "beside height and width", "resolution"),
        (c.noise_distribution != "logit_normal", "on uniform noise levels", "logit_mean logit_std"),
        (not spec.takes_guidance, "without guidance_embeds", "training_guidance_scale"),
        (
            not (spec.takes_guidance or is_wan) and c.guidance_scale,
            "without guidance_embeds",
            "guidance_scale",
        ),
        (is_wan, f"with decoder_block={c.decoder_block}", "prompt_2 true_cfg_scale"),
        (c.time_shift, "with time_shift=true", "flow_shift"),
        (not c.time_shift, "with time_shift=false", "base_shift max_shift shift_token_range"),
        (not c.encoders_path, "without an encoders_path", "encoders_revision"),
    ]


def _keys_in(*sections: str) -> str:
    keys = all_keys().values()
    return " ".join(key.name for key in keys if key.section.startswith(sections) and key.name not in _PROMPTS)
