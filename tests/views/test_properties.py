"""Any chain of views, read in any bands from any sharding, gives what numpy gives."""

import tempfile
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stratckpt import Reading, StratckptError
from stratckpt.checkpoint.workers import Workers
from stratckpt.core.box import Box
from stratckpt.forms.opening import open_run
from stratckpt.storage.location import locate
from stratckpt.views import building
from stratckpt.weights import casting
from stratckpt.weights.dtypes import BY_CODE
from tests import naive
from tests.naive import Cut

CUTS = [Cut((2, 3), axes) for axes in [(0, -1), (-1, 0), (1, 0), (-1, -1), ((1, 0), -1)]]
NUMPY = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}


def stored(folder, arrays, cut):
    run = naive.save_run(Path(folder), arrays, dict.fromkeys(arrays, cut))
    return open_run(locate(run), Reading()).tensors


def dealt(segments, dim, groups):
    shares = [np.split(segment, groups, dim) for segment in segments]
    return np.concatenate([share[group] for group in range(groups) for share in shares], dim)


def divisor(draw, length):
    return draw(st.sampled_from([n for n in range(1, length + 1) if length % n == 0]))


def step(draw, tensor, array):
    """One more view, and the same done to the array."""
    kind = draw(st.sampled_from(["split", "join", "transpose", "resize", "cast", "unit", "slice"]))
    dim = draw(st.integers(0, array.ndim - 1))
    length = array.shape[dim]
    if kind == "split":
        groups = divisor(draw, length)
        period = length // groups
        first = draw(st.sampled_from([period // 2, draw(st.integers(0, period))]))
        lengths = {"a": first * groups, "b": (period - first) * groups}
        chosen = draw(st.sampled_from([n for n, rows in enumerate(lengths.values()) if rows]))
        rows = [i for i in range(length) if (i % period >= first) == chosen]
        return building.split(tensor, lengths, dim=dim, groups=groups)[chosen], array.take(
            rows, dim
        )
    if kind == "join" and array.size < 5000:
        groups = divisor(draw, length)
        box = Box.whole(array.shape).with_span(dim, length - groups, length)
        tail = array[box.slices_in(Box.whole(array.shape))]
        view = building.joined("j", [tensor, building.sliced(tensor, box)], dim=dim, groups=groups)
        return view, dealt([array, tail], dim, groups)
    if kind == "transpose":
        axes = draw(st.permutations(range(array.ndim)))
        return building.permuted(tensor, axes), array.transpose(axes)
    if kind == "resize":
        rows = draw(st.integers(1, len(array) + 5))
        padding = np.zeros((5, *array.shape[1:]), array.dtype)
        return building.resized(tensor, rows), np.concatenate([array, padding])[:rows]
    if kind == "cast":
        code = draw(st.sampled_from(list(NUMPY)))
        return building.cast(tensor, BY_CODE[code]), array.astype(np.float32).astype(NUMPY[code])
    if kind == "unit" and array.ndim < 3:
        return building.permuted(tensor, (None, *range(array.ndim))), array[None]
    box = a_box(draw, array.shape)
    return building.sliced(tensor, box), array[box.slices_in(Box.whole(array.shape))]


def a_box(draw, shape):
    starts = [draw(st.integers(0, length - 1)) for length in shape]
    stops = [draw(st.integers(a + 1, n)) for a, n in zip(starts, shape, strict=True)]
    return Box(tuple(starts), tuple(stops))


@settings(max_examples=400)
@given(st.data())
def test_views_agree_with_numpy(data):
    array = np.random.default_rng(0).normal(size=(36, 48)).astype(np.float32)
    with tempfile.TemporaryDirectory() as folder:
        tensor = stored(folder, {"w": array}, data.draw(st.sampled_from(CUTS)))["w"]
        for _ in range(data.draw(st.integers(1, 5))):
            tensor, array = step(data.draw, tensor, array)
        assert tensor.shape == array.shape
        workers = Workers(data.draw(st.sampled_from([4096, 1 << 20])), jobs=1)
        whole = Box.whole(array.shape)
        for box in (whole, a_box(data.draw, array.shape)):
            # Only the files that the planner would pick may be read.
            origins = tensor.origins(box)
            allowed = {c.file for t, part in origins for _, c in t.stored_pieces(part)}
            with workers.reader(allowed) as reader:
                bands = [reader.read(tensor, band).tobytes() for band in workers.bands(tensor, box)]
            assert b"".join(bands) == array[box.slices_in(whole)].tobytes()


@settings(max_examples=60)
@given(st.data())
def test_dequantizing_takes_each_elements_own_block(data):
    block = data.draw(st.tuples(st.integers(1, 13), st.integers(1, 13)))
    rng = np.random.default_rng(1)
    bits = rng.integers(0, 0x7F, (12, 18), np.uint8)
    factors = rng.random((-(-12 // block[0]), -(-18 // block[1])), np.float32)
    spread = np.repeat(np.repeat(factors, block[0], 0), block[1], 1)[:12, :18]
    values = bits.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    expected = (values * spread).astype(ml_dtypes.bfloat16).T
    with tempfile.TemporaryDirectory() as folder:
        path = naive.save(Path(folder, "m.safetensors"), {"s": factors, "w": bits})
        tensors = dict(open_run(locate(path), Reading()).tensors)
        tensors["w"] = replace(tensors["w"], dtype=BY_CODE["F8_E4M3"])
        view = building.dequantized(
            tensors["w"], building.Scale(tensors["s"], block), BY_CODE["BF16"]
        )
        box = a_box(data.draw, expected.shape)
        with Workers().reader() as reader:
            found = reader.read(building.transposed(view), box).tobytes()
    assert found == expected[box.slices_in(Box.whole(expected.shape))].tobytes()


def cast(values, code):
    out = np.empty(values.shape, f"<u{BY_CODE[code].size}")
    casting.Rounding("w", BY_CODE[code]).into(out, values)
    return out.tolist()


def test_ties_go_to_the_even_neighbour():
    ties = np.array([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20, -0.0, np.inf], np.float32)
    assert cast(ties, "BF16") == [0x3F80, 0x3F82, 0x3F81, 0x8000, 0x7F80]
    assert cast(np.array([1 + 2**-11, 1 + 3 * 2**-11, 65519], np.float32), "F16") == [
        0x3C00,
        0x3C02,
        0x7BFF,
    ]


def test_float64_is_rounded_once():
    assert cast(np.array([1 + 2**-8 + 2**-40, 1 + 2**-8 - 2**-40]), "BF16") == [0x3F81, 0x3F80]


def test_a_nan_stays_one():
    low_payload = np.array([0x7F800001], np.uint32).view(np.float32)
    assert cast(low_payload, "BF16")[0] & 0x7FFF > 0x7F80
    assert cast(low_payload, "F16")[0] & 0x7FFF > 0x7C00


@pytest.mark.parametrize(
    ("values", "code"),
    [
        (np.array([np.nan, -65520], np.float32), "F16"),
        (np.array([3.4e38], np.float32), "BF16"),
        (np.array([1e39]), "F32"),
        (np.array([1e39]), "BF16"),
    ],
)
def test_a_finite_value_never_becomes_infinite(values, code):
    with pytest.raises(StratckptError, match="would become infinite"):
        cast(values, code)
