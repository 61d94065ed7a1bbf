"""Matching metadata.json with the headers of the files that it names."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from stratckpt.checkpoint.model import Checkpoint, Placement, Tensor
from stratckpt.core.box import Shape
from stratckpt.core.layout import Layout
from stratckpt.core.mesh import LayoutError, Mesh
from stratckpt.core.names import is_accumulator
from stratckpt.findings import Fault, Problem, ProblemError
from stratckpt.forms import parts
from stratckpt.forms.checkpoint2.files import METADATA, saving_ranks
from stratckpt.forms.checkpoint2.layouts import Layouts, is_block
from stratckpt.forms.checkpoint2.metadata import Metadata, Storage
from stratckpt.storage.documents import file_within
from stratckpt.storage.listing import existing
from stratckpt.storage.location import Location
from stratckpt.strategy.model import Stage
from stratckpt.weights.files import WeightIndexer
from stratckpt.weights.index import WeightFile


class _Stored(NamedTuple):
    placement: Placement
    witnesses: Sequence[WeightFile]
    """One of its files for each distinct header."""


class Assembly:
    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._metadata = metadata = Metadata(folder / METADATA)
        self.listed = metadata.tensors.keys() | metadata.misfits.keys()
        ranks = metadata.rank_of_files()
        paths = {name: file_within(folder, name, metadata.path) for name in ranks}
        found = set(existing(paths.values()))
        present = [name for name, path in paths.items() if path in found]
        files = WeightIndexer().all([paths[name] for name in present])
        self._files = dict(zip(present, files, strict=True))
        self._rank_of = {file: ranks[name] for name, file in self._files.items()}
        self._lost_ranks = sorted({rank for name, rank in ranks.items() if name not in self._files})
        self._stored: dict[Storage | tuple[Storage, int], _Stored] = {}
        self._tensors: dict[str, Tensor] = {}
        self._problems = [self._mismatch(*misfit) for misfit in metadata.misfits.items()]

    def checkpoint(self, kind: str) -> Checkpoint:
        unseen, layouts = {}, {}
        for name, (shape, storage) in self._metadata.tensors.items():
            try:
                stored = self._place(storage, len(shape))
                # Pipeline jobs of MindFormers 1.8 to 2.0 list accumulators, and store none.
                if is_accumulator(name) and not any(
                    name in file.index.tensors for file in stored.witnesses
                ):
                    continue
                if not stored.witnesses:
                    unseen[name] = stored.placement.ranks
                    continue
                self._tensors[name] = self._tensor(name, shape, stored, storage.listed is not None)
                if storage.listed:
                    layouts[name] = storage.listed
            except LayoutError as error:
                self._problems.append(self._mismatch(name, error.message))
            except ProblemError as error:
                self._problems.append(error.problem)
        devices = 1 + max((max(one.placement.ranks) for one in self._stored.values()), default=0)
        job = Layouts(layouts, self._tensors)
        self._add_unlisted()
        strategy = job.strategy(self._metadata.path)
        savers = max((saving_ranks(file.path) for file in self._rank_of), default=0)
        if strategy and savers == strategy.devices + strategy.stage_devices:
            # A last stage that has only a tied head lists nothing, but its ranks count as savers.
            last = Stage(strategy.stage_count, path=strategy.path)
            strategy = replace(strategy, stages={**strategy.stages, last.number: last})
            devices = savers
        return Checkpoint(
            self._folder,
            kind,
            self._rank_of,
            self._tensors,
            devices,
            strategy,
            lost_ranks=self._lost_ranks,
            unseen=unseen,
            row_cuts_are_ambiguous=job.row_cuts_are_ambiguous,
            problems=self._problems,
        )

    def _place(self, storage: Storage, ndim: int) -> _Stored:
        key = storage if storage.listed else (storage, ndim)
        if key not in self._stored:
            layout, ranks = _holders(storage, ndim)
            local_rank = dict(zip(ranks, range(len(ranks)), strict=True))
            files: list[WeightFile | None] = [None] * len(ranks)
            shard_of_rank = layout.shard_of_rank
            for shard, rank, name in zip(
                storage.shards, storage.ranks, storage.file_names, strict=True
            ):
                local = local_rank.get(rank)
                if local is None or shard_of_rank[local] != shard:
                    raise LayoutError(
                        f"slice {shard} is stored by rank {rank}, which holds another"
                    )
                files[local] = files[local] or self._files.get(name)
            self._stored[key] = _Stored(Placement(layout, ranks, files), _witnesses(files))
        return self._stored[key]

    def _tensor(self, name: str, shape: Shape, stored: _Stored, has_layout: bool) -> Tensor:
        placement, dtype = stored.placement, None
        expected = placement.layout.box(shape, 0).shape
        for file in stored.witnesses:
            if not (held := file.index.tensors.get(name)):
                raise parts.listed_but_absent(name, file.path, self._metadata.path).error()
            dtype = dtype or held.dtype
            if held.dtype != dtype or held.shape != expected:
                pair = f"{held.dtype.name} {list(held.shape)}", f"{dtype.name} {list(expected)}"
                problem = self._mismatch(
                    name, f"{file.path.name} holds {pair[0]}; expected {pair[1]}"
                )
                raise replace(problem, actual=pair[0], expected=pair[1]).error()
        assert dtype
        return Tensor(name, dtype, shape, (placement,), has_layout)

    def _add_unlisted(self) -> None:
        """Add the scalars that optimizer files hold on every rank, and the metadata omits."""
        witnesses = _witnesses(list(self._rank_of))
        extra = {id(f.index.tensors): f.index.tensors.keys() - self.listed for f in witnesses}
        holders: dict[str, dict[int, WeightFile]] = {}
        for file, rank in self._rank_of.items():
            for name in extra[id(file.index.tensors)]:
                holders.setdefault(name, {}).setdefault(rank, file)
        for name, files in sorted(holders.items()):
            self._add_whole(name, files)

    def _add_whole(self, name: str, files: Mapping[int, WeightFile]) -> None:
        ranks = sorted(files)
        dtype, shape, _ = files[ranks[0]].index.tensors[name]
        if any(file.index.tensors[name][:2] != (dtype, shape) for file in files.values()):
            self._problems.append(self._mismatch(name, "it is not listed, and its shape varies"))
            return
        layout = Layout.replicated(len(shape), len(ranks))
        placement = Placement(layout, ranks, [files[rank] for rank in ranks])
        self._tensors[name] = Tensor(name, dtype, shape, (placement,), has_layout=False)

    def _mismatch(self, name: str, message: str) -> Problem:
        hint = f"{METADATA} does not describe these files; copy the folder again"
        return Problem(message, self._metadata.path, name, hint=hint, fault=Fault.SHARD_MISMATCH)


def _holders(storage: Storage, ndim: int) -> tuple[Layout, Sequence[int]]:
    """A tensor's layout over all the ranks that hold it.

    `rank_list` may name only the first `tp` group, or the first of two stages. Each other group of
    as many ranks holds the same shards, so the groups become one more mesh axis.
    """
    if not storage.listed:
        ranks = sorted(storage.first_holders) or [0]
        return Layout.replicated(ndim, len(ranks)), ranks
    layout, listed = storage.listed.layout, storage.listed.ranks
    count = len(listed)
    starts = sorted({rank - rank % count for rank in (listed[0], *storage.first_holders)})
    if len(starts) == 1 or not is_block(listed):
        return layout, listed
    repeated = Layout(Mesh((len(starts), *layout.mesh.sizes)), layout.tensor_map)
    return repeated, [rank for start in starts for rank in range(start, start + count)]


def _witnesses(files: Sequence[WeightFile | None]) -> list[WeightFile]:
    return list({id(file.index.tensors): file for file in reversed(files) if file}.values())[::-1]
