import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxtrain.errors import ConfigError
from maxtrain.kernels import selection
from maxtrain.kernels.attention import EVERY_FEATURE, REFERENCE, AttentionBackend, AttentionRequest, full_mask
from maxtrain.kernels.blockwise_attention import BLOCKWISE, blockwise
from maxtrain.runtime.chip import Chip

CPU, FLOAT32 = Chip("cpu"), jnp.dtype("float32")


def sees(query, key, window, segments):
    same_document = segments is None or len(set(segments[key : query + 1])) == 1
    return key <= query and query - key < (window or np.inf) and same_document


def by_loop(request, q, k, v, segments, sinks):
    batch, length, heads, _ = q.shape
    out = np.zeros((batch, length, heads, v.shape[-1]))
    for row, query, head in np.ndindex(batch, length, heads):
        documents = None if segments is None else segments[row]
        keys = [key for key in range(length) if sees(query, key, request.window, documents)]
        kv_head = head // (heads // k.shape[2])
        scores = k[row, keys, kv_head].astype(float) @ q[row, query, head] * request.scale
        if request.soft_cap:
            scores = request.soft_cap * np.tanh(scores / request.soft_cap)
        total = np.exp(scores).sum() + (0 if sinks is None else np.exp(sinks[head]))
        out[row, query, head] = np.exp(scores) / total @ v[row, keys, kv_head]
    return out


def problem(length, dtype=FLOAT32, sizes=(10, 6), **features):
    random = np.random.default_rng(length)
    request = AttentionRequest(CPU, jnp.dtype(dtype), *sizes, 1.3 * sizes[0] ** -0.5, **features)
    shapes = (6, sizes[0]), (2, sizes[0]), (2, sizes[1])
    q, k, v = (random.standard_normal((2, length, *shape)).astype(dtype) for shape in shapes)
    segments = np.cumsum(random.random((2, length)) < 0.08, axis=1) + 1 if request.segments else None
    return request, q, k, v, segments, random.standard_normal(6).astype("f") if request.sinks else None


def value_and_gradients(attend, request, q, k, v, segments, sinks):
    def run(q, k, v, sinks):
        out, pullback = jax.vjp(lambda q, k, v, s: attend(request, q, k, v, segments, s), q, k, v, sinks)
        # With `out` in the cotangent, the terms of a sink's gradient do not cancel.
        return out, pullback(out + jnp.cos(jnp.arange(out.size)).reshape(out.shape).astype(out.dtype))

    return jax.tree.leaves(jax.jit(run)(q, k, v, sinks))


def test_a_window_of_3_allows_21_pairs_at_length_8():
    assert full_mask(8, 3, None).sum() == 21


def test_random_masks_equal_the_definition():
    random = np.random.default_rng(0)
    for window in (None, 1, 2, 5, 40):
        segments = random.integers(0, 3, (30, 4)).repeat(3, axis=1)  # ids come back, and runs merge
        expected = [[[sees(q, k, window, row) for k in range(12)] for q in range(12)] for row in segments]
        np.testing.assert_array_equal(full_mask(12, window, segments), expected)


@pytest.mark.parametrize(
    ("length", "features"),
    [
        (1, {}),
        (37, {"segments": True}),
        (37, {"window": 5, "soft_cap": 2.0, "sinks": True, "segments": True}),  # one tile
        (61, {"window": 35, "sinks": True}),  # several tiles
    ],
)
def test_blockwise_equals_a_loop_and_has_the_references_gradients(length, features):
    inputs = problem(length, **features)
    got = value_and_gradients(functools.partial(blockwise, block=8), *inputs)
    np.testing.assert_allclose(got[0], by_loop(*inputs), atol=1e-5)
    for ours, reference in zip(got, value_and_gradients(REFERENCE.attend, *inputs), strict=True):
        np.testing.assert_allclose(ours, reference, atol=2e-5)


@pytest.mark.parametrize("native", [True, False])
def test_blockwise_in_bfloat16_is_within_its_rounding(native):
    request, *inputs = problem(40, jnp.bfloat16, segments=True)
    request = replace(request, chip=Chip("cpu", native_bf16=native))
    got = value_and_gradients(functools.partial(blockwise, block=16), request, *inputs)
    wide = [x.astype("f") for x in inputs[:3]]
    exact = value_and_gradients(REFERENCE.attend, replace(request, dtype=FLOAT32), *wide, *inputs[3:])
    for ours, reference in zip(got, exact, strict=True):
        assert np.linalg.norm(ours.astype("f") - reference) < 0.01 * np.linalg.norm(reference)


@pytest.mark.parametrize("attend", [REFERENCE.attend, functools.partial(blockwise, block=8)])
def test_changing_one_document_leaves_the_next_exactly_as_it_was(attend):
    request, q, k, v, _, _ = problem(24, segments=True)
    segments = np.array([[1] * 11 + [2] * 13] * 2)
    run = jax.jit(lambda k, v: attend(request, q, k, v, segments, None))
    in_first = (segments == 1)[..., None, None]
    before, after = run(k, v), run(k + 50 * in_first, v + 50 * in_first)
    np.testing.assert_array_equal(before[:, 11:], after[:, 11:])
    assert not np.allclose(before[:, :11], after[:, :11])


def test_blockwise_memory_is_linear_in_the_length():
    request = AttentionRequest(CPU, FLOAT32, 16, 16, 0.25)

    def temporaries(length):
        x = jax.ShapeDtypeStruct((1, length, 2, 16), FLOAT32)
        gradient = jax.grad(lambda *qkv: blockwise(request, *qkv, None, None).sum(), (0, 1, 2))
        return jax.jit(gradient).lower(x, x, x).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(32768) <= 8 * temporaries(4096)


def test_a_named_back_end_refuses_what_it_cannot_do_and_a_preference_falls_back():
    request = AttentionRequest(Chip("cuda", "H100", "9.0", present=False), jnp.dtype("bfloat16"), 128, 128, 1)
    assert selection.choose_attention(request, "autoselected")[0].name == "cudnn"
    capped = replace(request, soft_cap=50.0)
    for preference in ("autoselected", "flash", "cudnn_flash_te"):
        assert selection.choose_attention(capped, preference) == (BLOCKWISE, "not cudnn: it has no soft_cap")
    with pytest.raises(ConfigError, match=r"cudnn_flash_jax.*soft_cap"):
        selection.choose_attention(capped, "cudnn_flash_jax")


def wider_window(request, *inputs):
    return REFERENCE.attend(replace(request, window=request.window + 1), *inputs)


def crashes(request, *inputs):
    raise RuntimeError("no such kernel")


@pytest.mark.parametrize(
    ("attend", "verdict"), [(REFERENCE.attend, ""), (wider_window, "differs"), (crashes, "no such kernel")]
)
def test_a_fused_kernel_is_tried_on_the_device_before_it_is_trusted(monkeypatch, attend, verdict):
    fused = AttentionBackend("vendor", attend, EVERY_FEATURE)
    monkeypatch.setitem(selection._FUSED, "cpu", fused)
    request = AttentionRequest(CPU, FLOAT32, 8, 8, 1.0, window=4096)
    backend, reason = selection.choose_attention.__wrapped__(request, "autoselected")
    assert backend is (BLOCKWISE if verdict else fused)
    assert verdict in reason
