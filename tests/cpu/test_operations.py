"""Each kernel against the NumPy reference, on awkward sizes and on every instruction set."""

import numpy as np
import pytest
from kernel_rig import EVERY_ISA, run

from forwardpass.backends.reference import ReferenceRunner
from forwardpass.checkpoint.tensor import Tensor

ROWS = 150  # more than two pages
WIDTHS = [EVERY_ISA[name] for name in ("avx512", "avx2", "portable")]  # 16, 8 and 4 lanes
by_width = pytest.mark.parametrize("isa", WIDTHS, ids=lambda isa: isa.name)


def normal(*shape, scale=1.0):
    return Tensor.of("random", scale * np.random.default_rng(shape).normal(size=shape))


def check(body, width, isa, kv="f32", tolerance=2e-5):
    """`body` must match the reference, and give the same bits however it is run."""
    table = normal(ROWS, width)

    def forward(ops):
        return ops.output_rows(body(ops, ops.embed(table)))

    ours = run(forward, ROWS, isa=isa, kv=kv)
    expected = run(forward, ROWS, kv=kv, make=ReferenceRunner)
    np.testing.assert_allclose(ours, expected, rtol=tolerance, atol=tolerance)
    for options in ({"chunk": 1, "threads": 2}, {"chunk": 7, "threads": 3}, {"fuse": False}):
        assert run(forward, ROWS, isa=isa, kv=kv, **options).tobytes() == ours.tobytes()


@pytest.mark.parametrize(
    "kind", ["silu", "gelu", "gelu_tanh", "sigmoid", "tanh", "softplus", "exp"]
)
def test_activations(kind):
    check(lambda ops, x: ops.activate(ops.mul(x, 8.0), kind), 37, None, tolerance=2e-6)


@by_width
def test_norms_rope_and_arithmetic(isa):
    gain, head_gain, bias = normal(66), normal(22), normal(66, scale=0.5)

    def rotation(positions):
        angles = np.outer(positions, np.geomspace(1, 0.01, 9))
        return np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)

    def body(ops, x):
        part = ops.add(ops.layer_norm(ops.columns(x, 3, 69), gain, 1e-5), bias)
        turned = ops.rope(ops.rms_norm(part, head_gain, 1e-6), ops.by_position(rotation, 18), 22)
        return ops.add(part, ops.clamp(ops.mul(turned, ops.columns(x, 0, 1)), -1.0, 0.5))

    check(body, 70, isa)


@by_width
@pytest.mark.parametrize(
    ("kv", "size", "kv_heads", "group", "window", "softcap", "with_sinks"),
    [
        ("f32", 10, 1, 5, None, None, False),
        ("f16", 64, 3, 3, 70, 5.0, False),
        ("q8_0", 40, 2, 1, 3, None, True),
    ],
)
def test_attention(isa, kv, size, kv_heads, group, window, softcap, with_sinks):
    width = size * kv_heads
    sinks = normal(kv_heads * group) if with_sinks else None

    def body(ops, x):
        keys, values = ops.columns(x, 0, width), ops.columns(x, width, 2 * width)
        memory = ops.remember(keys, values, size, window)
        queries = ops.columns(x, 2 * width, x.width)
        return ops.attention(queries, memory, 0.3, name="weights", softcap=softcap, sinks=sinks)

    # The reference rounds only what it stores. Integer products round queries and weights too.
    check(body, (2 + group) * width, isa, kv, {"f32": 2e-5, "f16": 2e-3, "q8_0": 6e-2}[kv])


@pytest.mark.parametrize(("size", "group", "window"), [(32, 1, None), (64, 3, 150), (96, 2, None)])
def test_crossed_attention_is_the_plain_one_even_at_the_extremes(size, group, window):
    x = np.random.default_rng(0).normal(size=(200, (2 + group) * size))
    for row in x[::3]:  # a query's whole length meets a key's in one 16-bit sum
        row[[0, size // 2, 2 * size, 2 * size + size // 2][int(row[1] > 0) :: 2]] *= 300
    x[:, 2 * size :] /= np.linalg.norm(x[:, 2 * size :], axis=1, keepdims=True)
    x[:, :size] *= 9 / np.linalg.norm(x[:, :size], axis=1, keepdims=True)

    def body(ops):
        both = ops.embed(Tensor.of("x", x))
        keys, values = ops.columns(both, 0, size), ops.columns(both, size, 2 * size)
        memory = ops.remember(keys, values, size, window)
        queries = ops.columns(both, 2 * size, both.width)
        return ops.output_rows(ops.attention(queries, memory, 1.0, name="weights"))

    ours = run(body, 200, kv="f16", isa=EVERY_ISA["avx2-zen2"])
    assert np.array_equal(ours, run(body, 200, kv="f16", isa=EVERY_ISA["avx2-zen2"], chunk=1))
    np.testing.assert_allclose(ours, run(body, 200, make=ReferenceRunner), atol=3e-3)


@by_width
def test_recurrent_layers(isa):
    filters = normal(104, 4, scale=0.2)

    def body(ops, x):
        mixed = ops.short_conv(x, filters)
        edges = [0, 10, 20, 96, 100, 104]
        q, k, v, a, b = (ops.columns(mixed, edges[i], edges[i + 1]) for i in range(5))
        decay, strength = ops.activate(a, "sigmoid"), ops.activate(b, "sigmoid")
        return ops.gated_delta(q, k, v, decay, strength, key_heads=2)

    check(body, 104, isa)


@by_width
@pytest.mark.parametrize("renormalize", [True, False])
def test_experts(isa, renormalize):
    up, bias, gain = normal(11, 21, 40, scale=0.2), normal(11, 21), normal(11, 1)

    def body(ops, x):
        choices, weights = ops.choose_experts(ops.columns(x, 0, 11), 3, renormalize)
        routed = ops.linear(ops.dispatch(x, choices, 11), up)
        return ops.combine(ops.mul(ops.add(routed, bias), gain), weights)

    check(body, 40, isa)
