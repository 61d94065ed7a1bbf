"""Random meshes, maps and shapes against the naive model."""

import math
import tempfile
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import stratckpt
from stratckpt.core.box import Box
from stratckpt.core.layout import Layout
from stratckpt.core.patterns import fold
from tests import naive

MESHES = {
    1: [(1,)],
    2: [(2,), (1, 2)],
    3: [(3,)],
    4: [(4,), (2, 2)],
    6: [(6,), (2, 3), (3, 2)],
    8: [(8,), (2, 4), (4, 2), (2, 2, 2), (2, 1, 4)],
    12: [(3, 4), (2, 3, 2), (6, 2)],
}
DTYPES = ["<f4", "<f2", "<f8", "i1", "<i8", "<u2", naive.BFLOAT16]


@st.composite
def cuts(draw, devices, ndim):
    mesh = draw(st.sampled_from(MESHES[devices]))
    dims = [[] for _ in range(ndim)]
    for axis in draw(st.permutations(range(len(mesh)))):
        if (dim := draw(st.integers(-1, ndim - 1))) >= 0:
            dims[dim].append(axis)
    tensor_map = tuple(tuple(axes) if len(axes) > 1 else (*axes, -1)[0] for axes in dims)
    replicas = len(naive.Cut(mesh, tensor_map).replicas(0))
    sizes = [0, -1, 2 * replicas, *(n for n in range(2, replicas) if replicas % n == 0)]
    return naive.Cut(mesh, tensor_map, draw(st.sampled_from(sizes)))


@st.composite
def jobs(draw, ndims):
    """Stages that each hold a tensor or more. Some tensors are in several."""
    devices, count = draw(st.sampled_from(list(MESHES))), draw(st.integers(1, 2))
    stages = [{} for _ in range(count)]
    for number, ndim in enumerate(ndims):
        for stage in {number % count, draw(st.integers(0, count - 1))}:
            stages[stage][f"t{number}"] = draw(cuts(devices, ndim))
    return stages


def shape_for(all_cuts, factors):
    """The smallest shape that all divide, times `factors`."""
    probe = np.empty((24,) * len(factors))
    parts = [[24 // n for n in cut.shard(probe, 0).shape] for cut in all_cuts]
    return tuple(math.lcm(*ns) * factor for *ns, factor in zip(*parts, factors, strict=True))


@settings(max_examples=80)
@given(st.data())
def test_any_layout_reshards_to_any_other_and_back(data):
    ndims = data.draw(st.lists(st.integers(0, 3), min_size=2, max_size=4))
    a, b = data.draw(jobs(ndims)), data.draw(jobs(ndims))
    tensors = {"counter": np.array(7), "empty": np.zeros((0, 3), "<f4")}
    for number, ndim in enumerate(ndims):
        name = f"t{number}"
        factors = data.draw(st.tuples(*[st.integers(1, 5)] * ndim))
        shape = shape_for([stage[name] for stage in a + b if name in stage], factors)
        shape = (*shape[:-1], 8 * shape[-1]) if shape else ()  # Shards are not equal by chance.
        tensors[name] = naive.noise(*shape, dtype=data.draw(st.sampled_from(DTYPES)), seed=number)
    suffix, form = (data.draw(st.sampled_from(["ckpt", "safetensors"])) for _ in range(2))
    memory = data.draw(st.sampled_from([4096, 50_000, None]))
    with tempfile.TemporaryDirectory() as folder:
        first, second, third = (Path(folder, name) for name in "abc")
        naive.save_run(first, tensors, *a, suffix=f".{suffix}", checksum=suffix == "ckpt")
        target = naive.save_strategy(Path(folder, "target.ckpt"), *b)
        stratckpt.reshard(first, second, target, form=form, memory=memory)
        assert naive.load_run(second) == naive.slices(tensors, *b)
        assert stratckpt.diff_values(first, second, memory=memory).equal
        stratckpt.reshard(second, third, first)
        assert naive.load_run(third) == naive.load_run(first)


@given(st.data())
def test_a_layout_gives_each_rank_the_naive_slice(data):
    ndim, devices = data.draw(st.integers(1, 3)), data.draw(st.sampled_from(list(MESHES)))
    cut = data.draw(cuts(devices, ndim))
    full = naive.counting(*shape_for([cut], [2] * ndim))
    replicas = len(cut.replicas(0))
    pieces = replicas if cut.opt < 0 else min(cut.opt or 1, replicas)
    layout = Layout.of(cut.mesh, cut.map, optimizer_shards=pieces)
    for rank in range(devices):
        box = layout.box(full.shape, rank)
        assert np.array_equal(full[box.slices_in(Box.whole(full.shape))], cut.shard(full, rank))
    assert layout.squeezed().places_like(layout)


@given(st.lists(st.integers(0, 6), max_size=4), st.integers(1, 50))
def test_bands_cover_a_box_once_and_in_order(shape, limit):
    full, whole = naive.counting(*shape), Box.whole(tuple(shape))
    bands = [np.ravel(full[band.slices_in(whole)]) for band in whole.bands(limit)]
    assert all(0 < band.size <= limit for band in bands)
    assert [value for band in bands for value in band] == list(full.ravel())


@given(st.lists(st.integers(1, 9), min_size=2, max_size=4), st.sampled_from([1, 2]))
def test_manual_splits_move_by_row(blocks, columns):
    tensors = {"table": naive.noise(2 * sum(blocks), 4 * columns)}
    rows = tuple(2 * block for block in blocks)
    a = {"table": naive.Cut((len(blocks), columns), (1, 0), blocks=rows)}
    b = {"table": naive.Cut((len(blocks),), (0, -1), blocks=rows[::-1])}
    even = {"table": naive.Cut((2,), (0, -1))}
    with tempfile.TemporaryDirectory() as folder:
        source = naive.save_run(Path(folder, "source"), tensors, a)
        for number, stage in enumerate([b, even, a]):
            output = Path(folder, str(number))
            stratckpt.reshard(source, output, naive.save_strategy(Path(folder, "t.ckpt"), stage))
            assert naive.load_run(output) == naive.slices(tensors, stage)
            source = output


def expanded(pattern, among):
    head, brace, rest = pattern.partition("{")
    if not brace:
        return {n for n in among if n.startswith(head[:-1])} if head.endswith("*") else {head}
    choices, _, tail = rest.partition("}")
    words = []
    for choice in choices.split(","):
        first, dots, last = choice.partition("..")
        words += map(str, range(int(first), int(last) + 1)) if dots else [choice]
    return {name for word in words for name in expanded(head + word + tail, among)}


NAMES = st.lists(st.sampled_from(["a", "b", "c", "0", "1", "2", "01"]), min_size=1, max_size=4)


@settings(max_examples=300)
@given(st.sets(NAMES.map(".".join), max_size=30), st.sets(NAMES.map(".".join), max_size=10))
def test_folded_names_spell_exactly_the_names(names, others):
    among = names | others
    assert {name for pattern in fold(names, among) for name in expanded(pattern, among)} == names
