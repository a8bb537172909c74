"""Gemma 4's text tower: unscaled scores, normed values, and experts beside a dense MLP."""

from dataclasses import replace

from ml_collections import FrozenConfigDict

from maxtrain.layers.specs import BlockSpec, ModelSpec
from maxtrain.models.standard import GLOBAL, LOCAL, decoder


def spec(config: FrozenConfigDict) -> ModelSpec:
    def beside_dense_mlp(block: BlockSpec) -> BlockSpec:
        if block.moe is None:
            return block
        return replace(block, mlp=replace(block.moe.expert, hidden=config.base_mlp_dim), branch_norms=True)

    model = decoder(config, pattern=(LOCAL,) * 5 + (GLOBAL,))
    scale = (config.query_pre_attn_scalar or 1) ** -0.5
    model = (
        model.with_blocks(post_norms=True, output_scale=True)
        .with_attention(qk_norm=model.norm, value_norm=model.norm, scale=scale)
        .with_router(renormalize=True, input_norm=model.norm, expert_scales=True)
        .map_blocks(beside_dense_mlp)
    )
    return replace(model, embedding_scale=model.width**0.5)
