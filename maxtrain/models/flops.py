"""The model's matmul FLOPs, as MFU counts them: no recomputation, no masked scores, no unchosen experts."""

from maxtrain.layers.specs import AttentionSpec, BlockSpec, ModelSpec


def attended_pairs(length: int, window: int | None) -> int:
    """The (query, key) pairs that the causal mask and the window allow."""
    seen = min(window or length, length)
    return seen * (seen + 1) // 2 + (length - seen) * seen


def forward_flops(spec: ModelSpec, length: int, logits: int | None = None) -> int:
    """For one sequence, with logits at that many positions: all of them by default."""
    total = spec.width * spec.vocab_size * (length if logits is None else logits)
    for block in spec.layers:
        attention = block.attention
        per_pair = attention.query_heads * (attention.head_dim + attention.value_dim)
        total += length * active_weights(block) + attended_pairs(length, attention.window) * per_pair
    return 2 * total


def training_flops(spec: ModelSpec, length: int) -> int:
    return 3 * forward_flops(spec, length)


def active_weights(block: BlockSpec) -> int:
    """The matrix entries that one token meets in a block."""
    total = _attention_weights(block.width, block.attention)
    if block.mlp:
        total += 3 * block.width * block.mlp.hidden
    if block.moe:
        total += block.width * (
            block.moe.router.experts + 3 * block.moe.router.top_k * block.moe.expert.hidden
        )
    return total


def _attention_weights(width: int, spec: AttentionSpec) -> int:
    queries, out = spec.query_heads * spec.head_dim, spec.query_heads * spec.value_dim * width
    if not (latent := spec.latent):
        return width * (queries + (1 if spec.shared_kv else 2) * spec.kv_heads * spec.head_dim) + out
    query = latent.query_rank * (width + queries) if latent.query_rank else width * queries
    expanded = spec.query_heads * (spec.head_dim - latent.rope_dim + latent.value_dim)
    return query + width * (latent.kv_rank + latent.rope_dim) + latent.kv_rank * expanded + out
