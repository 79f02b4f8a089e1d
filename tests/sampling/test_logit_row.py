"""The kernels over the vocabulary, against their NumPy twins, which sort."""

import numpy as np
import pytest

from forwardpass.backends.cpu.logit_row import CpuLogitRow
from forwardpass.backends.logit_row import BROKEN, LOWEST_FLOOR, NumpyLogitRow
from forwardpass.jit.isa import supported_isas

SHAPES = {
    "peaked": lambda random, size: -1.5 * np.log(random.permutation(size) + 1.0),
    "wide": lambda random, size: random.normal(0, 40, size),
    "flat": lambda random, size: random.normal(0, 0.01, size),
    "ties": lambda random, size: random.integers(0, 4, size),
    "equal": lambda random, size: np.zeros(size),
}


@pytest.fixture(params=[isa.name for isa in supported_isas()])
def isa(request, monkeypatch):
    monkeypatch.setenv("FORWARDPASS_ISA", request.param)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("size", [1, 3, 255, 256, 257, 9001, 150_000])
def test_kernels_equal_numpy(isa, shape, size):
    random = np.random.default_rng(size)
    ours, twin = CpuLogitRow(size), NumpyLogitRow(size)
    ours.logits[:] = twin.logits[:] = SHAPES[shape](random, size)
    allowed = np.packbits(np.append(True, random.random(size - 1) < 0.8), bitorder="little")
    ours.mask(allowed), twin.mask(allowed)
    np.testing.assert_array_equal(ours.logits, twin.logits)
    best = twin.best()
    assert ours.best() == best
    assert ours.weigh(best, 0.7) == pytest.approx(twin.weigh(best, 0.7), rel=1e-5)
    np.testing.assert_allclose(ours.weights, twin.weights, rtol=2e-5, atol=1e-36)

    twin.weights[:] = ours.weights  # from here on, the same numbers must give the same floors
    for count in (1, 2, 40, size // 2 + 1, size, 10**30):
        floor = ours.floor_for_count(LOWEST_FLOOR, count)
        assert floor == twin.floor_for_count(LOWEST_FLOOR, count)
    for floor in (LOWEST_FLOOR, twin.floor_for_count(LOWEST_FLOOR, 300)):
        for share in (0, 1e-8, 0.3, 0.9, 0.99):
            low, high = (twin.floor_for_share(floor, share * near) for near in (1.0001, 0.9999))
            assert low <= ours.floor_for_share(floor, share) <= high
        for point in (0, *random.random(3), 1 - 2**-53):
            token = ours.draw(floor, point)
            assert ours.weights[token] >= floor
            assert twin.draw(floor, point - 1e-6) <= token <= twin.draw(floor, point + 1e-6)


@pytest.mark.parametrize("kind", [CpuLogitRow, NumpyLogitRow])
@pytest.mark.parametrize("place", [0, 300, 999])
def test_one_nan_is_found(kind, place):
    row = kind(1000)
    row.logits[:] = np.arange(1000)
    row.logits[place] = np.nan
    assert row.best() == BROKEN
