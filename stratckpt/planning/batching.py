"""Cutting the work into batches of ranks, which are written together and so share their reads."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain

from stratckpt.core.layout import Layout
from stratckpt.planning.plan import Contents, Task
from stratckpt.planning.schedule import side_by_side
from stratckpt.planning.sourcing import Sourcing

_Equals = list[Task]
"""Ranks with equal files, which count as one."""

_USUAL_BATCH = 16
_LEAST_BATCH_BYTES = 256 << 20  # A smaller one would cost more in overhead than it could save.
_REREADING = 0.01
"""The share of the source that smaller batches may read again, such as replicated norms."""
_ORDERS_TRIED = 3


def batches(
    tasks: Sequence[Task], sourcing: Sourcing, at_least: int, largest: int, *, grow: bool
) -> list[list[Task]]:
    """Group tasks into `at_least` batches, if there are that many tasks.

    A smaller batch loses less to an interruption, so it may `grow` only while other batches
    would read the same bytes, up to `largest` ranks.
    """
    by_stage: dict[int, dict[object, _Equals]] = defaultdict(dict)
    for task in tasks:
        equal = tuple(file.identity for file in task.files)
        by_stage[task.stage].setdefault(equal, []).append(task)
    share = -(-sum(map(len, by_stage.values())) // at_least)
    result = []
    for stage in by_stage.values():
        ranks = list(stage.values())
        ranks = _sorted_by(_widest_shared(ranks[0][0]), ranks)
        limit = min(len(ranks), largest)
        size = min(_USUAL_BATCH, share, limit)
        while size < min(share, limit) and size * ranks[0][0].size < _LEAST_BATCH_BYTES:
            size = min(2 * size, share, limit)
        while grow and size < limit and _rereading(ranks, size) > _REREADING:
            size = min(2 * size, limit)
        result += _cut(_by_source(ranks, size, sourcing), size)
    return result


def _by_source(ranks: list[_Equals], size: int, sourcing: Sourcing) -> list[_Equals]:
    """The order in which batches open the fewest files, among those that read no more.

    A batch then tends to read whole files, in long requests, and to finish their checksums.
    """
    if size >= len(ranks):
        return ranks
    nbytes: Counter[Layout] = Counter()
    for file in ranks[0][0].files:
        for entry, count in file.contents.routes.items():
            nbytes[entry.layout] += count
    tolerated = max(_rereading(ranks, size), _REREADING)
    others = (_sorted_by(layout, ranks) for layout, _ in nbytes.most_common(_ORDERS_TRIED))
    return min(
        [ranks, *(order for order in others if _rereading(order, size) <= tolerated)],
        key=lambda order: sum(len(sourcing.files_for(batch)) for batch in _cut(order, size)),
    )


def _sorted_by(layout: Layout | None, ranks: list[_Equals]) -> list[_Equals]:
    if layout is None:
        return ranks
    return sorted(ranks, key=lambda equals: layout.shard_of_rank[equals[0].files[0].local_rank])


def _cut(ranks: Sequence[_Equals], size: int) -> list[list[Task]]:
    return [list(chain(*ranks[at : at + size])) for at in range(0, len(ranks), size)]


def _rereading(ranks: Sequence[_Equals], size: int) -> float:
    """The bytes that batches of `size` read again, as a share of those that they read at all."""
    nbytes: dict[Contents, Counter[tuple[Layout, int]]] = {}
    readers: dict[object, set[int]] = defaultdict(set)
    sizes: dict[object, float] = {}
    for number, (task, *_) in enumerate(ranks):
        for kind, (_, contents, rank, _) in enumerate(task.files):
            if contents not in nbytes:
                nbytes[contents] = Counter()
                for entry, count in contents.routes.items():
                    nbytes[contents][entry.layout, side_by_side(entry)] += count
            for (layout, width), count in nbytes[contents].items():
                rows = kind, layout, width, layout.shard_of_rank[rank] // width
                readers[rows].add(number // size)
                sizes[rows] = count * width / layout.shards
    again = sum(sizes[rows] * (len(found) - 1) for rows, found in readers.items())
    return again / max(sum(sizes.values()), 1)


def _widest_shared(task: Task) -> Layout | None:
    """The layout whose shard order puts together the ranks that can share the most reading."""
    shared: Counter[Layout] = Counter()
    for file in task.files:
        for (_, layout), nbytes in file.contents.routes.items():
            sharers = layout.mesh.devices // layout.cuts[0] if layout.ndim else 1
            if layout.shards > 1 and sharers > 1:
                shared[layout] += nbytes * (sharers - 1)
    return max(shared, key=shared.__getitem__, default=None)
