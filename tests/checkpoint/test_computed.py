"""Each operation, read in any bands from any sharding, gives what numpy gives."""

import tempfile
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from stratckpt import Reading, StratckptError
from stratckpt.checkpoint.recipes import recipe_of
from stratckpt.checkpoint.workers import Workers
from stratckpt.core.box import Box
from stratckpt.forms.opening import open_run
from stratckpt.storage.location import locate
from stratckpt.views import building
from stratckpt.weights.dtypes import BY_CODE
from tests import naive
from tests.naive import Cut
from tests.views.test_properties import CUTS, a_box
from tests.workflows.arithmetic.support import TYPES, storable

FLOATS = st.sampled_from(["F32", "BF16", "F16"])
SHAPE = 36, 48
few = settings(max_examples=15, phases=[Phase.generate])  # Shrinking would take minutes.


def sharded(draw, folder, *arrays):
    """Each array in a run of its own, cut in its own way."""
    tensors = []
    for array in arrays:
        cut = (
            draw(st.sampled_from(CUTS)) if array.ndim == 2 else Cut((2,), (0, -1, -1)[: array.ndim])
        )
        run = naive.save_run(Path(tempfile.mkdtemp(dir=folder)), storable({"w": array}), {"w": cut})
        tensors.append(open_run(locate(run), Reading()).tensors["w"])
    return tensors


def whole(folder, **arrays):
    path = naive.save(Path(folder, "m.safetensors"), storable(arrays))
    return dict(open_run(locate(path), Reading()).tensors)


def read(tensor, box=None, memory=None):
    box, workers = box or Box.whole(tensor.shape), Workers(memory, jobs=1)
    # Only the files that the planner would pick may be read.
    allowed = {c.file for one, part in tensor.origins(box) for _, c in one.stored_pieces(part)}
    with workers.reader(allowed) as reader:
        data = b"".join(reader.read(tensor, band).tobytes() for band in workers.bands(tensor, box))
    return np.frombuffer(data, TYPES[tensor.dtype.code]).reshape(box.shape)


def read_every_way(draw, tensor):
    """All of it, once any box in small bands has proved to have the same bytes."""
    found, box = read(tensor), a_box(draw, tensor.shape)
    part = found[box.slices_in(Box.whole(tensor.shape))]
    assert read(tensor, box, memory=4096).tobytes() == part.tobytes()
    return found


def noise(draw, shape, code):
    dice = np.random.default_rng(draw(st.integers(0, 1 << 16)))
    return (dice.normal(size=shape) * 2.0 ** dice.integers(-4, 3, shape)).astype(TYPES[code])


def lengths_of(columns):
    return np.linalg.norm(columns, axis=-2, keepdims=True)


def assert_rounded_once(found, exact, terms):
    """Within half a step of its type, and float32's error in adding up terms of this size."""
    half_step = np.abs(exact) * float(ml_dtypes.finfo(found.dtype).eps) / 2 + 3e-8
    assert (np.abs(found.astype(float) - exact) <= half_step + terms * 2**-21).all()


@few
@given(st.data())
def test_a_merge_adds_the_scaled_product(data):
    draw, lead = data.draw, data.draw(st.sampled_from([(), (), (4,)]))
    rank, scale = draw(st.sampled_from([6, 12, 72])), draw(st.floats(0.01, 8))
    shapes = (*lead, *SHAPE), (*lead, SHAPE[0], rank), (*lead, rank, SHAPE[1])
    arrays = [noise(draw, shape, draw(FLOATS)) for shape in shapes]
    weight, left, right = (one.astype(float) for one in arrays)
    exact = weight + scale * left @ right
    terms = np.abs(weight) + scale * np.linalg.norm(left, axis=-1)[..., None] * lengths_of(right)
    with tempfile.TemporaryDirectory() as folder:
        merged = building.plus_product(*sharded(draw, folder, *arrays), scale)
        if not lead and draw(st.booleans()):
            lengths = np.abs(noise(draw, SHAPE[:1], "F32"))
            merged = building.with_row_lengths(merged, *sharded(draw, folder, lengths))
            factors = (lengths / np.linalg.norm(exact, axis=1))[:, None]
            exact, terms = exact * factors, 2 * terms * factors
        assert_rounded_once(read_every_way(draw, merged), exact, terms)
        assert_rounded_once(read(building.cast(merged, BY_CODE["F32"])), exact, terms)


@few
@given(st.data())
def test_an_average_is_the_weighted_mean(data):
    draw, code = data.draw, data.draw(FLOATS)
    coefficients = draw(st.lists(st.just(1) | st.floats(0.1, 10), min_size=1, max_size=5))
    arrays = [noise(draw, SHAPE, code) for _ in coefficients]
    exact = np.average(np.array(arrays, float), 0, coefficients)
    with tempfile.TemporaryDirectory() as folder:
        tensors = sharded(draw, folder, *arrays)
        found = read_every_way(draw, building.averaged(tensors, coefficients, BY_CODE[code]))
        assert_rounded_once(found, exact, np.abs(np.array(arrays, float)).max(0))
        frozen = building.averaged(tensors[:1] * len(arrays), coefficients, BY_CODE[code])
        assert read(frozen).tobytes() == arrays[0].tobytes()


@few
@given(st.data())
def test_fp8_blocks_are_scaled_by_their_own_largest_value(data):
    draw = data.draw
    height, width = block = draw(st.tuples(st.integers(1, 40), st.integers(1, 50)))
    array = noise(draw, SHAPE, draw(FLOATS))
    array[:height, :width] = 0
    with tempfile.TemporaryDirectory() as folder:
        pair = building.quantized(*sharded(draw, folder, array), block, "s")
        values, scales = (read_every_way(draw, tensor) for tensor in pair)
    for (row, column), scale in np.ndenumerate(scales):
        at = np.s_[row * height : (row + 1) * height, column * width : (column + 1) * width]
        own = array[at].astype(np.float32)
        assert scale == (np.abs(own).max() / np.float32(448) if own.any() else 1)
        assert values[at].tobytes() == (own / scale).astype(values.dtype).tobytes()


def test_fp8_rounds_ties_to_even_and_nothing_else_to_a_tie(tmp_path):
    steps = np.arange(127, dtype=np.uint8).view(TYPES["F8_E4M3"]).astype(np.float32)
    ties = (steps[1:] + steps[:-1]) / 2
    row = np.concatenate([steps, ties, np.nextafter(ties, 0), np.nextafter(ties, 500)])
    array = np.stack([row, -row])
    values, scales = building.quantized(whole(tmp_path, w=array)["w"], array.shape, "s")
    assert read(scales) == 1
    assert read(values).tobytes() == array.astype(TYPES["F8_E4M3"]).tobytes()


@few
@given(st.data())
def test_fp4_takes_the_low_nibble_first(data):
    dice = np.random.default_rng(2)
    pairs, powers = (
        dice.integers(0, 256, (5, 16), np.uint8),
        dice.integers(120, 130, (5, 4), np.uint8),
    )
    codes = np.stack([pairs & 15, pairs >> 4], axis=2).reshape(5, 32)
    exact = codes.view(ml_dtypes.float4_e2m1fn).astype(float) * (2.0 ** (powers - 127.0)).repeat(
        8, 1
    )
    with tempfile.TemporaryDirectory() as folder:
        tensors = whole(folder, w=pairs.view(np.int8), s=powers)
        scale = building.Scale(replace(tensors["s"], dtype=BY_CODE["F8_E8M0"]), (1, 8))
        found = read_every_way(
            data.draw, building.dequantized(tensors["w"], scale, BY_CODE["BF16"])
        )
    assert found.tobytes() == exact.astype(found.dtype).tobytes()


def test_a_chain_of_arithmetic_rounds_once(tmp_path):
    """Each update is a third of bfloat16's step at 1, which a rounding in between would lose."""
    ones = np.ones((1, 1), TYPES["BF16"])
    one, third = whole(tmp_path, a=ones, b=np.full((1, 1), 2**-7 / 3, "f4")).values()
    once = building.renamed(building.plus_product(one, one, third, 1), "w")
    twice = building.plus_product(once, one, third, 1)
    assert (read(once), read(twice)) == (1, 1 + 2**-7)
    assert read(building.averaged([once, one], [2, -1], one.dtype)) == 1 + 2**-7


def test_values_that_do_not_fit_are_refused(tmp_path):
    held = whole(tmp_path, ids=np.array([1, 1 << 31]), w=np.array([3e38], TYPES["BF16"]))
    with pytest.raises(StratckptError, match="2147483648 does not fit in int32"):
        read(building.cast(held["ids"], BY_CODE["I32"]))
    with pytest.raises(StratckptError, match="too large"):
        read(building.scaled(held["w"], 2))


def test_recipes_keep_their_spelling(tmp_path):
    """Unfinished outputs hold digests of these. The first two are as version 2 had them."""
    held = whole(tmp_path, w=np.ones((4, 2), "u1"), s=np.ones((2, 1), "f4"))
    fp8 = replace(held["w"], dtype=BY_CODE["F8_E4M3"])
    plain = building.dequantized(fp8, building.Scale(held["s"], (2, 2)), BY_CODE["BF16"])
    view = building.cast(building.joined("j", [plain, plain], groups=2), BY_CODE["F16"])
    mean = building.averaged([held["s"]] * 2, [1, 2], BY_CODE["F32"])
    recipes = [
        view,
        building.cast(held["s"], BY_CODE["BF16"]),
        *building.quantized(mean, (2, 2), "t"),
    ]
    golden = Path(__file__).with_name("recipes.txt")
    assert list(map(recipe_of, recipes)) == golden.read_text().splitlines()
