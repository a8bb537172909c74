"""What diffusers calls each of our modules. Ours have no layer numbers here, and theirs have {} for one."""

import re

from maxtrain.layers.layout import layer_of, without_layer_numbers

Names = dict[str, str]


def _within(ours: str, theirs: str, names: Names) -> Names:
    return {f"{ours}.{inner}": f"{theirs}.{their_inner}" for inner, their_inner in names.items()}


_EMBEDDER = {"first": "linear_1", "second": "linear_2"}
_MLP = {"up": "net.0.proj", "down": "net.2"}
_PROJECTIONS = {"query": "to_q", "key": "to_k", "value": "to_v", "query_norm": "norm_q", "key_norm": "norm_k"}
_ATTENTION = _PROJECTIONS | {"out": "to_out.0"}
_TEXT_ATTENTION = {
    "query": "add_q_proj",
    "key": "add_k_proj",
    "value": "add_v_proj",
    "query_norm": "norm_added_q",
    "key_norm": "norm_added_k",
    "out": "to_add_out",
}
_DOUBLE_BLOCK = {
    "image.modulation": "norm1.linear",
    **_within("image.attention", "attn", _ATTENTION),
    **_within("image.mlp", "ff", _MLP),
    "text.modulation": "norm1_context.linear",
    **_within("text.attention", "attn", _TEXT_ATTENTION),
    **_within("text.mlp", "ff_context", _MLP),
}
_SINGLE_BLOCK = {
    "modulation": "norm.linear",
    **_within("attention", "attn", _PROJECTIONS),
    "up": "proj_mlp",
    "out": "proj_out",
}
_WAN_BLOCK = {
    "modulation": "scale_shift_table",
    **_within("attention", "attn1", _ATTENTION),
    "cross_norm": "norm2",
    **_within("cross_attention", "attn2", _ATTENTION),
    **_within("mlp", "ffn", _MLP),
}
BY_FAMILY: dict[str, Names] = {
    "flux": {
        "patches_in": "x_embedder",
        "text_in": "context_embedder",
        **_within("time_in", "time_text_embed.timestep_embedder", _EMBEDDER),
        **_within("guidance_in", "time_text_embed.guidance_embedder", _EMBEDDER),
        **_within("pooled_in", "time_text_embed.text_embedder", _EMBEDDER),
        **_within("double.layers", "transformer_blocks.{}", _DOUBLE_BLOCK),
        **_within("single.layers", "single_transformer_blocks.{}", _SINGLE_BLOCK),
        "final_modulation": "norm_out.linear",
        "patches_out": "proj_out",
    },
    "wan": {
        "patches_in": "patch_embedding",
        **_within("text_in", "condition_embedder.text_embedder", _EMBEDDER),
        **_within("time_in", "condition_embedder.time_embedder", _EMBEDDER),
        "time_modulation": "condition_embedder.time_proj",
        **_within("layers", "blocks.{}", _WAN_BLOCK),
        "final_modulation": "scale_shift_table",
        "patches_out": "proj_out",
    },
}


def diffusers_name(module: str, family: str) -> str:
    """For a module of one layer, such as "layers.3.mlp.up", or one outside the layers."""
    return BY_FAMILY[family][without_layer_numbers(module)].format(layer_of(module))


def as_path(weight: str, family: str) -> str:
    """For patterns: "layers.mlp.up.kernel" is "blocks.ffn.net.0.proj/kernel". Neither has layer numbers."""
    names = BY_FAMILY[family]
    for module, theirs in names.items():
        if f"{weight}.".startswith(f"{module}."):
            return theirs.replace(".{}", "") + weight.removeprefix(module).replace(".", "/")
    return weight


def our_name(theirs: str, family: str) -> str:
    """For a module such as "blocks.3.ffn.net.2", and without the layer's number. Empty if there is none."""
    pattern = re.sub(r"blocks\.\d+\.", "blocks.{}.", theirs)
    return next((ours for ours, name in BY_FAMILY[family].items() if name == pattern), "")
