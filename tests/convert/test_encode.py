"""The quantizers, read back by the `gguf` package."""

import gguf
import numpy as np
import pytest

from forwardpass.jit.isa import supported_isas
from forwardpass.quant.encode import from_float32

# The relative error of llama.cpp's quantizers (`quantize_row_*_ref`) on `weights()`.
LLAMA_CPP = {
    "Q4_0": 0.097473,
    "Q5_0": 0.048386,
    "Q5_1": 0.04096,
    "Q8_0": 0.006076,
    "Q4_K": 0.07739,
    "Q5_K": 0.039407,
    "Q6_K": 0.019621,
}


def weights():
    """Heavy tails and uneven rows, as trained weights have."""
    rng = np.random.default_rng(0)
    return (rng.standard_t(8, (64, 1024)) * rng.uniform(0.01, 0.1, (64, 1))).astype(np.float32)


def round_trip(values, type_name):
    return gguf.quants.dequantize(
        from_float32(values, type_name), gguf.GGMLQuantizationType[type_name]
    )


def error(values, type_name):
    return np.linalg.norm(round_trip(values, type_name) - values) / np.linalg.norm(values)


@pytest.mark.parametrize("type_name", LLAMA_CPP)
def test_the_error_is_no_greater_than_llama_cpps(type_name):
    assert error(weights(), type_name) <= LLAMA_CPP[type_name]


@pytest.mark.parametrize("type_name", ["F32", "F16", "BF16"])
def test_floats_round_as_in_the_gguf_package(type_name):
    expected = gguf.quants.quantize(weights(), gguf.GGMLQuantizationType[type_name])
    assert from_float32(weights(), type_name).tobytes() == expected.tobytes()


@pytest.mark.parametrize("type_name", LLAMA_CPP)
def test_awkward_rows(type_name):
    noise = weights()[0, :256] * 10
    spike = np.eye(1, 256, 77)[0]
    rows = [0 * noise, 1e-30 * noise, 1e-42 * noise, spike, -spike, 0 * noise + 3, 0 * noise - 3]
    rows += [abs(noise) + 1, -abs(noise) - 1, noise / abs(noise).max() * 65504]
    values = np.array(rows, np.float32)
    allowed = abs(values).max(axis=1, keepdims=True) / 6 + 1e-20
    assert (abs(round_trip(values, type_name) - values) <= allowed).all()


@pytest.mark.parametrize("type_name", ["Q4_0", "Q5_0", "Q5_1", "Q8_0"])
def test_a_block_does_not_depend_on_its_neighbours(type_name):
    values = weights()[:3, :96]  # not a whole number of the kernel's spans
    alone = [from_float32(block, type_name) for block in values.reshape(-1, 32)]
    assert from_float32(values, type_name).tobytes() == np.concatenate(alone).tobytes()


def test_q8_0_avoids_the_code_that_overflows_other_kernels():
    values = np.concatenate([weights(), weights() * 1e-4])  # subnormal scales round coarsely
    assert from_float32(values, "Q8_0").reshape(-1, 34)[:, 2:].view(np.int8).min() == -127


@pytest.mark.parametrize("isa", [isa.name for isa in supported_isas()[1:]][-2:])
def test_lower_instruction_sets(isa, monkeypatch):
    monkeypatch.setenv("FORWARDPASS_ISA", isa)
    for type_name in ("Q4_K", "Q6_K"):
        assert error(weights(), type_name) <= LLAMA_CPP[type_name]
