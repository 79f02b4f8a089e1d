"""Every tensor type through the kernels, against the `gguf` package's dequantization."""

from types import SimpleNamespace

import numpy as np
import pytest
from kernel_rig import EVERY_ISA, embed, multiply, random_matrix, run, stored

from forwardpass.backends.cpu import tuning
from forwardpass.backends.cpu.kernels.layout import BAND_ROWS, Layout
from forwardpass.backends.cpu.kernels.matmul import matmul_quantized
from forwardpass.checkpoint.tensor import Tensor
from forwardpass.jit.isa import ISAS, host_isa, host_machine
from forwardpass.quant.formats import FORMATS
from forwardpass.quant.types import TYPES, row_bytes

# Between them, these take every path of the generators.
TELLING_TYPES = ["BF16", "F16", "Q4_0", "Q8_0", "Q5_K", "Q6_K", "IQ4_NL"]
_EXTENSIONS = {"amx", "i8mm"}  # they differ from another set only in how they find the same sums
_OTHERS = [isa for isa in EVERY_ISA if isa not in {host_isa().name, *_EXTENSIONS}]
CASES = [(type, host_isa().name) for type in TYPES]
CASES += [(t, isa) for t in TELLING_TYPES for isa in _OTHERS]
CASES += [(t, isa) for t in ["Q8_0", "Q6_K"] for isa in sorted(_EXTENSIONS - {host_isa().name})]


def _is_crossed(format):
    return Layout(format, ISAS["avx2-zen2"]).inputs.crossed


@pytest.mark.parametrize(("type", "isa"), CASES)
def test_every_weight_comes_out_of_the_kernels_as_gguf_reads_it(type, isa):
    weight = random_matrix(type, 37, 256)
    expected = weight.floats()
    tolerance = 1e-6 * np.abs(expected).max(axis=1, keepdims=True)
    picked = multiply(np.eye(256), weight, isa=EVERY_ISA[isa]).T
    assert (np.abs(picked - expected) <= tolerance).all()
    assert (np.abs(embed(weight, isa=EVERY_ISA[isa]) - expected) <= tolerance).all()


@pytest.mark.parametrize(("type", "isa"), CASES)
def test_products_are_close_and_do_not_depend_on_the_tile(type, isa):
    weight = random_matrix(type, 70, 512, seed=1)
    x = np.random.default_rng(2).normal(size=(29, 512))
    whole = multiply(x, weight, isa=EVERY_ISA[isa])
    exact = weight.floats().astype(np.float64)
    errors = (whole - x @ exact.T) / np.linalg.norm(exact, axis=1)
    assert np.sqrt(np.mean(errors**2)) < 0.013  # what rounding the inputs to int8 costs
    for chunk, threads in [(1, 1), (2, 2), (3, 1), (11, 3), (18, 2)]:
        again = multiply(x, weight, isa=EVERY_ISA[isa], chunk=chunk, threads=threads)
        assert np.array_equal(again, whole)


@pytest.mark.parametrize(("type", "block", "blocks"), [("Q4_0", 32, 33), ("Q4_K", 256, 3)])
def test_a_matrix_of_several_bands_strips_and_slices(type, block, blocks):
    some = random_matrix(type, 97, block).read()
    picks = np.random.default_rng(0).integers(0, 97, (2 * BAND_ROWS + 70, blocks))
    weight = stored(some[picks].reshape(len(picks), -1), type, block * blocks)
    exact = weight.floats().astype(np.float64)
    sizes = np.linalg.norm(exact, axis=1)
    assert (np.abs(embed(weight) - exact) <= 1e-6 * sizes[:, None]).all()
    x = np.random.default_rng(2).normal(size=(131, weight.shape[1]))
    whole = multiply(x, weight, threads=2)
    assert np.abs((whole - x @ exact.T) / sizes).max() < 0.08
    assert np.array_equal(multiply(x, weight, chunk=7), whole)


@pytest.mark.parametrize("type", ["Q4_0", "Q6_K", "IQ4_NL"])
def test_no_way_of_tuning_changes_a_bit(type, monkeypatch):
    monkeypatch.setattr(tuning, "_LEAST_SECONDS", 0)
    monkeypatch.setattr(tuning, "cache", SimpleNamespace(read=lambda key: None))
    weight, x = random_matrix(type, 70, 512), np.random.default_rng(2).normal(size=(20, 512))
    assert np.array_equal(multiply(x, weight, chunk=1), multiply(x, weight))


@pytest.mark.parametrize(("gain", "chosen"), [(0.0, 0), (0.15, 2)])
def test_tuning_follows_a_real_gain_but_not_noise_and_is_kept(gain, chosen, tmp_path, monkeypatch):
    monkeypatch.setenv("FORWARDPASS_CACHE", str(tmp_path))
    tuner, rng = tuning.Tuner(host_isa(), 2), np.random.default_rng(0)
    for _ in range(tuning.ROUNDS * len(tuning.WAYS)):
        better = tuple(tuner.words[:2]) == tuning.WAYS[2]
        tuner.learn(1, 0.05 * rng.normal(1 - gain * better, 0.05))
        tuner.learn(8, rng.random())
    assert tuple(tuner.words[:2]) == tuning.WAYS[chosen]
    assert tuple(tuning.Tuner(host_isa(), 2).words[:2]) == tuning.WAYS[chosen]


@pytest.mark.skipif(host_machine() != "x86_64", reason="LLVM assembles only for the host")
def test_amx_kernels_assemble():
    code = matmul_quantized.assembly(ISAS["amx"], format=FORMATS["Q8_0"])
    assert all(name in code for name in ("ldtilecfg", "tdpbsud", "tilestored", "tilerelease"))


@pytest.mark.parametrize("isa", [host_isa().name, "avx2"])
@pytest.mark.parametrize("type", ["Q4_K", "Q6_K"])
def test_the_largest_codes_of_k_quants_do_not_overflow(type, isa):
    blocks = np.repeat(np.array([[0xFF], [0x00]], np.uint8), row_bytes(type, 256), axis=1)
    scale = slice(0, 4) if type == "Q4_K" else slice(-4, None)
    blocks[:, scale] = np.array([0.0, 1.0] if type == "Q6_K" else [1.0, 0.0], np.float16).view("u1")
    blocks[1, 192:208] = 0x80
    weight, x = stored(blocks, type, 256), np.array([[1.0] * 256, [-1.0] * 256])
    ours = multiply(x, weight, isa=EVERY_ISA[isa])
    np.testing.assert_allclose(ours, x @ weight.floats().T, rtol=0.02)


@pytest.mark.parametrize("isa", [host_isa().name, *_OTHERS])
@pytest.mark.parametrize("type", ["Q8_0", "Q4_0", "IQ4_NL"])
def test_the_largest_codes_do_not_overflow(type, isa):
    fills = [0x7F, 0x80, 0x81, 0xFF, 0x00, 0xF0]
    blocks = np.repeat(np.array(fills, np.uint8)[:, None], row_bytes(type, 32), axis=1)
    blocks[:, :2] = np.array([1.0], np.float16).view(np.uint8)
    weight = stored(np.tile(blocks, 2), type, 64)
    patterns = [[1], [-1], [1, -1], [1, 1, -1, -1], [1, 1, 0, 0], [1, 1] + [0] * 30, [1, 0, 0, 0]]
    x = np.array([np.resize(pattern, 64) for pattern in patterns] * 4, np.float32)
    for chunk in (1, None):
        ours = multiply(x, weight, isa=EVERY_ISA[isa], chunk=chunk)
        np.testing.assert_allclose(ours, x @ weight.floats().T, rtol=0.02, atol=1e-3)


@pytest.mark.parametrize("type", [name for name, f in FORMATS.items() if _is_crossed(f)])
def test_crossed_products_are_the_plain_ones_even_at_the_extremes(type):
    rng, isa = np.random.default_rng(0), EVERY_ISA["avx2-zen2"]
    blocks = random_matrix(type, 32, 256).read().copy()
    for row, fill in enumerate([0x00, 0xFF, 0x0F, 0xF0] * 6):  # runs of the extreme codes
        start = rng.integers(0, blocks.shape[1])
        blocks[row, start : start + 48] = fill
    weight = stored(blocks, type, 256)
    eights = rng.choice([-1, -0.7, -0.45, 0, 0.45, 0.7, 1], (600, 8))
    x = np.tile(eights, 32) * (rng.random((600, 32)) < rng.random((600, 1))).repeat(8, axis=1)
    crossed = multiply(x, weight, isa=isa)
    assert np.isfinite(crossed).all(axis=0).sum() > 8
    np.testing.assert_array_equal(crossed, multiply(x, weight, isa=isa, chunk=4))


@pytest.mark.parametrize("isa", ["avx2", "avx2-zen2"])
def test_the_head_makes_up_for_coarse_rounding(isa):
    weight, x = random_matrix("Q8_0", 70, 96), np.random.default_rng(0).normal(size=(29, 96))
    x[:, ::32] *= 30

    def head(ops):
        return ops.mul(ops.linear(ops.output_rows(ops.embed(Tensor.of("x", x))), weight), 0.5)

    logits, exact = run(head, len(x), isa=EVERY_ISA[isa]), weight.floats().astype(np.float64)
    assert np.abs((2 * logits - x @ exact.T) / np.linalg.norm(exact, axis=1)).max() < 0.01
    assert np.array_equal(run(head, len(x), isa=EVERY_ISA[isa], chunk=1), logits)


@pytest.mark.parametrize("type", ["F32", "F16", "BF16"])
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (3, 7), (33, 2), (17, 38)])
def test_float_matrices_may_have_any_shape(type, rows, columns):
    weight = random_matrix(type, rows, columns)
    x = np.random.default_rng(0).integers(-9, 9, (5, columns))
    np.testing.assert_allclose(multiply(x, weight), x @ weight.floats().T, atol=1e-4)


@pytest.mark.parametrize("type", ["Q8_0", "Q4_K"])
def test_nan_is_not_rounded_away_and_zero_stays_zero(type):
    x = np.zeros((2, 256))
    x[0, 77] = np.nan
    result = multiply(x, random_matrix(type, 16, 256))
    assert np.isnan(result[0]).all()
    assert (result[1] == 0).all()
