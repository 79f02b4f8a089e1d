"""Every tensor type through the kernels, against the `gguf` package's dequantization."""

import numpy as np
import pytest
from kernel_rig import EVERY_ISA, embed, multiply, random_matrix, stored

from forwardpass.jit.isa import host_isa
from forwardpass.quant.types import TYPES, row_bytes

# Between them, these take every path of the generators.
TELLING_TYPES = ["BF16", "F16", "Q4_0", "Q8_0", "Q5_K", "Q6_K", "IQ4_NL"]
CASES = [(type, host_isa().name) for type in TYPES]
CASES += [(t, isa) for t in TELLING_TYPES for isa in EVERY_ISA if isa != host_isa().name]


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


@pytest.mark.parametrize("isa", EVERY_ISA)
@pytest.mark.parametrize("type", ["Q8_0", "Q4_0", "IQ4_NL"])
def test_the_largest_codes_do_not_overflow(type, isa):
    fills = [0x7F, 0x80, 0x81, 0xFF, 0x00, 0xF0]
    blocks = np.repeat(np.array(fills, np.uint8)[:, None], row_bytes(type, 32), axis=1)
    blocks[:, :2] = np.array([1.0], np.float16).view(np.uint8)
    weight = stored(np.tile(blocks, 2), type, 64)
    patterns = [[1], [-1], [1, -1], [1, 1, -1, -1], [1, 1, 0, 0], [1, 1] + [0] * 30, [1, 0, 0, 0]]
    x = np.array([np.resize(pattern, 64) for pattern in patterns] * 3, np.float32)
    for chunk in (1, None):
        ours = multiply(x, weight, isa=EVERY_ISA[isa], chunk=chunk)
        np.testing.assert_allclose(ours, x @ weight.floats().T, rtol=0.02, atol=1e-3)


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
