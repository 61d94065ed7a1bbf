"""Whole tensors in one file or several: unified safetensors, and Hugging Face style folders."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from stratckpt.checkpoint.model import Checkpoint, Tensor
from stratckpt.errors import StratckptError
from stratckpt.findings import Fault, Problem
from stratckpt.forms.saves import FileName, as_prefix
from stratckpt.options import Reading
from stratckpt.storage.documents import file_within, read_json
from stratckpt.storage.listing import existing, files_in
from stratckpt.storage.location import Location, locate
from stratckpt.strategy.loading import load_strategy
from stratckpt.text import counted, numbered
from stratckpt.weights.files import SUFFIXES, WeightIndexer
from stratckpt.weights.index import WeightFile
from stratckpt.weights.safetensors import INDEX_SUFFIX

NAME_MAP = "param_name_map.json"
UNIFIED_TITLE = "unified safetensors"
HYPER_PARAMETERS = "hyper_param"
_COUNTED_PART = re.compile(r"(.*)-([0-9]{1,6})-of-([0-9]{1,6})", re.DOTALL)
_UNIFIED_PART = re.compile(r"part([0-9]{1,6})")


def open_file(file: WeightFile) -> Checkpoint:
    name = FileName.of(file.path)
    return replace(Checkpoint.of_file(file), step=name.step, prefix=as_prefix(name.prefix))


def part_index(folder: Location) -> Location | None:
    """The file that says which part has each tensor."""
    indexes = (folder / NAME_MAP, *filter(is_index, files_in(folder)))
    return next((path for path in indexes if path.is_file()), None)


def is_index(file: Location) -> bool:
    return file.name == NAME_MAP or file.name.endswith(f".safetensors{INDEX_SUFFIX}")


def loose_files(folder: Location) -> list[Location]:
    """A folder's safetensors, or else its .ckpt files. Converted in place, it has both."""
    return files_in(folder, (".safetensors",)) or files_in(folder, (".ckpt",))


def open_parts(folder: Location) -> Checkpoint:
    if not (index := part_index(folder)):
        return open_unindexed(folder, loose_files(folder))
    weight_map = _weight_map(read_json(index, "weight-map"))
    paths = [file_within(folder, name, index) for name in sorted(set(weight_map.values()))]
    paths += [path for path in loose_files(folder) if path.stem == HYPER_PARAMETERS]
    paths = list(dict.fromkeys(paths))
    present = existing(paths)
    files = dict(zip(present, WeightIndexer().all(present), strict=True))
    by_name = {name: files.get(folder / name) for name in set(weight_map.values())}
    tensors, problems = {}, list(_stale_beside(index, paths))
    for name, file_name in weight_map.items():
        if (file := by_name[file_name]) and name in file.index.tensors:
            tensors[name] = Tensor.whole_in(file, name)
        else:
            problems.append(listed_but_absent(name, folder / file_name, index))
    problems += _add_unmapped(tensors, files.values(), weight_map)
    problems += missing_parts(folder, paths)
    ranks = dict.fromkeys(files.values(), 0)
    return Checkpoint(folder, _kind([index, *paths]), ranks, tensors, problems=problems)


def open_unindexed(folder: Location, paths: Sequence[Location]) -> Checkpoint:
    files, tensors = WeightIndexer().all(paths), dict[str, Tensor]()
    problems = [*_add_unmapped(tensors, files, {}), *missing_parts(folder, paths)]
    return Checkpoint(folder, _kind(paths), dict.fromkeys(files, 0), tensors, problems=problems)


def is_numbered_part(path: Location) -> bool:
    return _COUNTED_PART.fullmatch(path.stem) is not None


def missing_parts(where: Location, paths: Iterable[Location]) -> Iterator[Problem]:
    """What names such as `model-00001-of-00003` and `part2` show to be missing."""
    series: dict[tuple[str, int], set[int]] = defaultdict(set)
    unified = set()
    for path in paths:
        if found := _COUNTED_PART.fullmatch(path.stem):
            series[found[1], int(found[3])].add(int(found[2]))
        elif found := _UNIFIED_PART.fullmatch(path.stem):
            unified.add(int(found[1]))
    gaps = [
        (set(range(1, count) if 0 in numbers else range(1, count + 1)) - numbers, f" of {count}")
        for (_, count), numbers in series.items()
    ]
    gaps.append((set(range(max(unified, default=0))) - unified, ""))
    for absent, of_count in gaps:
        if absent:
            yield Problem(
                f"it lacks {numbered('part', absent)}{of_count}, as the file names show",
                where,
                hint="give a folder that has every part; --allow-missing goes on without them",
                fault=Fault.MISSING_PARTS,
            )


def listed_but_absent(name: str, path: Location, index: Location) -> Problem:
    fault = "lacks it" if path.exists() else "is missing"
    return Problem(
        f"listed as being in {path.name}, which {fault}",
        index,
        name,
        hint="copy the folder again",
        fault=Fault.MISSING_SHARDS,
    )


def as_unsharded(checkpoint: Checkpoint, reading: Reading) -> Checkpoint:
    """Take the tensors as whole. Raises if the user gave a strategy that cuts them."""
    if reading.strategy is None or reading.whole:
        return checkpoint
    strategy = load_strategy(locate(reading.strategy)).require_sound()
    if any(spec.layout.shards > 1 for _, _, spec in strategy.entries()):
        raise StratckptError(
            f"{strategy.path} cuts tensors over {counted(strategy.devices, 'rank')}, but there "
            "are no rank_N folders here, or files named PREFIX_N",
            where=checkpoint.path,
            hint="give the folder that has them; or drop --strategy, if these tensors are whole",
        )
    return checkpoint


def index_with_suffix(index: Location, suffix: str) -> bytes:
    document = read_json(index, "weight-map")
    weight_map = _weight_map(document)
    for name, file_name in weight_map.items():
        stem, dot, old = file_name.rpartition(".")
        weight_map[name] = stem + suffix if (dot + old).lower() in SUFFIXES else file_name
    return json.dumps(document, indent=2, ensure_ascii=False).encode() + b"\n"


def _weight_map(document: dict[str, Any]) -> dict[str, str]:
    inner = document.get("weight_map")
    return inner if isinstance(inner, dict) else document


def _kind(paths: Iterable[Location]) -> str:
    is_unified = any(path.name == NAME_MAP or path.stem == HYPER_PARAMETERS for path in paths)
    return UNIFIED_TITLE if is_unified else "whole tensors"


def _stale_beside(index: Location, listed: Sequence[Location]) -> Iterator[Problem]:
    """A whole file beside an index: transformers takes one, and MindFormers the other."""
    whole = index.parent / index.name.removesuffix(INDEX_SUFFIX)
    if whole != index and whole not in listed and whole.exists():
        yield Problem(
            f"it has both {whole.name} and an index of other files, which may be another model's",
            index.parent,
            hint=f"remove the one that is stale, or give {whole} itself",
            fault=Fault.MIXED_STEPS,
        )


def _add_unmapped(
    tensors: dict[str, Tensor], files: Iterable[WeightFile], weight_map: Mapping[str, str]
) -> Iterator[Problem]:
    for file in files:
        for name in file.index.tensors:
            if name in weight_map:
                continue
            if known := tensors.get(name):
                other = known.placements[0].copies[0][0].file.path
                yield Problem(
                    f"also in {other.name}, and nothing says which to take",
                    file.path,
                    name,
                    hint="name one file, or a --step; if these are ranks' shards, give --strategy",
                    fault=Fault.MIXED_STEPS,
                )
                return
            tensors[name] = Tensor.whole_in(file, name)
