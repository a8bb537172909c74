"""What MaxText calls each of our weights, for the patterns that its users bring."""

import collections
import re
from collections.abc import Collection, Mapping

from maxtrain.layers.layout import layer_of, without_layer_numbers
from maxtrain.models.diffusion import diffusers_names

_ROOTS = ("", "params/")  # of its paths, under NNX and under Linen
_OUTSIDE_THE_LAYERS = {
    "embedding": "token_embedder/embedding",
    "final_norm.scale": "decoder/decoder_norm/scale",
    "head": "decoder/logits_dense/kernel",
}


def _mlp(ours: str, theirs: str) -> dict[str, str]:
    return {f"{ours}.gate": f"{theirs}/wi_0", f"{ours}.up": f"{theirs}/wi_1", f"{ours}.down": f"{theirs}/wo"}


def _experts(theirs: str) -> dict[str, str]:
    """MaxText holds the experts' matrices and biases as bare arrays."""
    names = {"moe.router": f"{theirs}/gate"}
    for ours, bare in _mlp("moe", theirs).items():
        names |= {f"{ours}.kernel": bare, f"{ours}.bias": f"{bare}_bias"}
    return names


# How a name within a layer begins, here and there. The longest match counts.
_USUAL = {
    "attention_norm": "pre_self_attention_layer_norm",
    "mlp_norm": "post_self_attention_layer_norm",
    "attention": "self_attention",
    **_mlp("mlp", "mlp"),
    **_experts("MoeBlock_0"),
}
_GEMMA = {
    "attention_norm": "pre_self_attention_norm",
    "post_attention_norm": "post_self_attention_norm",
    "mlp_norm": "pre_ffw_norm",
    "post_mlp_norm": "post_ffw_norm",
}
_BY_FAMILY = {
    "deepseek": {
        "attention.query_down": "self_attention/wq_a",
        "attention.query_norm": "self_attention/q_norm",
        "attention.kv_down": "self_attention/wkv_a",
        "attention.kv_up": "self_attention/wkv_b",
        **_experts("DeepSeekMoeBlock_0/MoeBlock_0"),
    },
    "gemma2": _GEMMA,
    "gemma3": _GEMMA,
    "gemma4": _GEMMA,
    "gpt_oss": {"attention": "GptOssAttention", **_experts("GptOssMlp")},
    "qwen3_moe": _experts("moe_block"),
}


def maxtext_path(name: str, family: str, in_layer: set[str]) -> str:
    """`name` has no layer number. `in_layer` holds the names of all the weights of its layer, likewise."""
    if not name.startswith("layers."):
        return _OUTSIDE_THE_LAYERS.get(name, name.replace(".", "/"))
    stack = "layers"
    beginnings = _USUAL | _BY_FAMILY.get(family, {})
    if family == "deepseek":
        has_experts = "layers.moe.router.kernel" in in_layer
        stack = "moe_layers" if has_experts else "dense_layers"
        if has_experts:
            beginnings |= _mlp("mlp", "DeepSeekMoeBlock_0/shared_experts")
        if "layers.attention.query_down.kernel" in in_layer:
            beginnings["attention.query"] = "self_attention/wq_b"

    parts = name.split(".")[1:]
    for count in range(len(parts), 0, -1):
        if theirs := beginnings.get(".".join(parts[:count])):
            parts[:count] = [theirs]
            break
    return "/".join(["decoder", stack, *parts])


def names_in_any_family() -> list[str]:
    """Ours and MaxText's, to tell a pattern for a weight that a model lacks from one that is mistyped."""
    names = [*_OUTSIDE_THE_LAYERS, *_OUTSIDE_THE_LAYERS.values()]
    optional = ("attention.query_norm", "attention.key_norm", "attention.sinks", "output_scale")
    for beginnings in (_USUAL, *_BY_FAMILY.values(), {name: name.replace(".", "/") for name in optional}):
        for ours, theirs in beginnings.items():
            for leaf in ("kernel", "scale", "bias"):
                names += [f"layers.{ours}.{leaf}", f"decoder/layers/{theirs}/{leaf}"]
    return names


def names_matching(pattern: str, names: Collection[str], family: str, without_leaf: bool = False) -> set[str]:
    """The weights in whose names, ours or MaxText's, the pattern is found. Layer numbers are left out.

    With `without_leaf`, so is a final "kernel". For FLUX and WAN, diffusers' names stand in for MaxText's.
    """
    ours = {name: without_layer_numbers(name) for name in names}
    theirs = _maxtext_paths(ours, family)
    if without_leaf:
        ours = {name: plain.removesuffix(".kernel") for name, plain in ours.items()}
        theirs = {name: path.removesuffix("/kernel") for name, path in theirs.items()}
    found = {name for name in names if re.search(pattern, ours[name])}
    if _is_maxtexts(pattern, ours.values(), theirs.values()):
        found |= {name for name in names for root in _ROOTS if re.search(pattern, root + theirs[name])}
    return found


def _maxtext_paths(ours: Mapping[str, str], family: str) -> dict[str, str]:
    if family in diffusers_names.BY_FAMILY:
        return {name: diffusers_names.as_path(plain, family) for name, plain in ours.items()}
    by_layer = collections.defaultdict(set)
    for name, plain in ours.items():
        by_layer[layer_of(name)].add(plain)
    return {name: maxtext_path(plain, family, by_layer[layer_of(name)]) for name, plain in ours.items()}


def _is_maxtexts(pattern: str, ours: Collection[str], theirs: Collection[str]) -> bool:
    """Whether it holds a slash or a word that only MaxText uses. `gate` means another weight there."""
    our_words = " ".join(ours)
    their_words = " ".join(theirs)
    words = re.findall(r"/|\w{2,}", pattern)
    return any(word in their_words and word not in our_words for word in words)
