"""The test on bits, against numpy's and ml_dtypes' own."""

import numpy as np
import pytest

from stratckpt.weights import finite, numbers
from stratckpt.weights.dtypes import BY_CODE


def patterns(size):
    """Every value of the top two bytes of each number, with zeros or ones below."""
    if size == 1:
        return np.arange(256, dtype="u1")
    shift = 8 * size - 16
    top = np.arange(1 << 16, dtype=f"<u{size}") << np.array(shift, f"<u{size}")
    return np.concatenate([top, top | np.array((1 << shift) - 1, top.dtype)])


@pytest.mark.parametrize(
    "dtype", [*filter(numbers.is_floating, BY_CODE.values())], ids=lambda d: d.code
)
def test_every_exponent_is_judged_as_numpy_judges_it(dtype):
    bits = patterns(dtype.size)
    if dtype.code == "C64":
        bits = np.concatenate([bits, bits >> np.uint64(32)])
    is_bad = ~np.isfinite(numbers.decode(bits, dtype))
    assert (finite.non_finite_mask(bits.view("u1").data, dtype) == is_bad).all()
    good, bad = bits[~is_bad], bits[is_bad]
    assert finite.is_finite(good.view("u1").data, dtype)
    for one in (bad.min(), bad.max(), *bad[:: len(bad) // 16 + 1]):
        assert not finite.is_finite(np.append(good, one).view("u1").data, dtype)


def test_integers_and_empty_tensors_are_finite():
    assert finite.is_finite(memoryview(b"\xff" * 8), BY_CODE["I32"])
    assert finite.is_finite(memoryview(b""), BY_CODE["F32"])
