"""Whole tensors in one file or several: unified safetensors, and Hugging Face style folders."""

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache

from stratckpt.checkpoint.model import Checkpoint, Placement, Tensor
from stratckpt.core.layout import Layout
from stratckpt.core.limits import MAX_DIMS
from stratckpt.errors import StratckptError
from stratckpt.findings import Fault, Problem
from stratckpt.forms.saves import FileName
from stratckpt.options import Reading
from stratckpt.storage.documents import file_within, read_json
from stratckpt.storage.listing import files_in
from stratckpt.storage.location import Location, locate
from stratckpt.strategy.loading import load_strategy
from stratckpt.text import counted
from stratckpt.weights.files import WeightIndexer
from stratckpt.weights.index import WeightFile

NAME_MAP = "param_name_map.json"
HYPER_PARAMETERS = "hyper_param.safetensors"
_HUGGING_FACE_INDEX = ".safetensors.index.json"


def open_file(file: WeightFile) -> Checkpoint:
    name = FileName.of(file.path)
    tensors = {name: whole_tensor(name, file) for name in file.index.tensors}
    return Checkpoint(
        file.path,
        "one file",
        {file: 0},
        tensors,
        step=name.step,
        prefix=name.prefix or "checkpoint",
    )


def part_index(folder: Location) -> Location | None:
    """The file that says which part has each tensor."""
    indexes = (
        folder / NAME_MAP,
        *(p for p in files_in(folder) if p.name.endswith(_HUGGING_FACE_INDEX)),
    )
    return next((path for path in indexes if path.is_file()), None)


def open_parts(folder: Location) -> Checkpoint:
    index = part_index(folder)
    weight_map = _read_weight_map(index) if index else {}
    if index:
        paths = [file_within(folder, name, index) for name in sorted(set(weight_map.values()))]
        paths += [path for path in [folder / HYPER_PARAMETERS] if path.exists()]
    else:
        paths = files_in(folder, (".safetensors",)) or files_in(folder, (".ckpt",))
    present = [path for path in dict.fromkeys(paths) if path.exists()]
    files = dict(zip(present, WeightIndexer().all(present), strict=True))
    unified = index == folder / NAME_MAP or folder / HYPER_PARAMETERS in files
    kind = "unified safetensors" if unified else "whole tensors"
    tensors, problems = {}, []
    for name, file_name in weight_map.items():
        file = files.get(folder / file_name)
        if file and name in file.index.tensors:
            tensors[name] = whole_tensor(name, file)
        else:
            problems.append(listed_but_absent(name, folder / file_name, index or folder))
    problems += _add_unmapped(tensors, files.values(), weight_map)
    return Checkpoint(folder, kind, dict.fromkeys(files.values(), 0), tensors, problems=problems)


def whole_tensor(name: str, file: WeightFile) -> Tensor:
    dtype, shape, _ = file.index.tensors[name]
    return Tensor(name, dtype, shape, (_whole_in(file, len(shape)),), has_layout=False)


@lru_cache(maxsize=MAX_DIMS)
def _whole_in(file: WeightFile, ndim: int) -> Placement:
    return Placement(Layout.replicated(ndim), (0,), (file,))


def listed_but_absent(name: str, path: Location, index: Location) -> Problem:
    fault = "lacks it" if path.exists() else "is missing"
    return Problem(
        f"listed as being in {path.name}, which {fault}",
        index,
        name,
        hint="copy the folder again",
        fault=Fault.MISSING_SHARDS,
    )


def _read_weight_map(index: Location) -> dict[str, str]:
    document = read_json(index, "weight-map")
    inner = document.get("weight_map")
    return dict(inner if isinstance(inner, dict) else document)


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
                    hint="name one file; or if these are ranks' shards, put each in a rank_N "
                    "folder and give --strategy",
                    fault=Fault.MIXED_STEPS,
                )
                return
            tensors[name] = whole_tensor(name, file)


def as_unsharded(checkpoint: Checkpoint, reading: Reading) -> Checkpoint:
    if reading.strategy is None or reading.whole:
        return checkpoint
    strategy = load_strategy(locate(reading.strategy)).require_sound()
    if any(spec.layout.shards > 1 for _, _, spec in strategy.entries()):
        raise StratckptError(
            f"{strategy.path} cuts tensors over {counted(strategy.devices, 'rank')}, but there "
            "are no rank_N folders here",
            where=checkpoint.path,
            hint="give the folder that has them; or drop --strategy, if these tensors are whole",
        )
    return checkpoint
