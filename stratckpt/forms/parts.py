"""Whole tensors in one file or several: unified safetensors, and Hugging Face style folders."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path, PurePosixPath

from stratckpt.checkpoint.model import Checkpoint, Placement, Tensor
from stratckpt.core.layout import Layout
from stratckpt.core.limits import MAX_DIMS
from stratckpt.findings import Fault, Problem
from stratckpt.forms.saves import FileName
from stratckpt.storage.documents import FormatError, read_json
from stratckpt.strategy.loading import files_in
from stratckpt.weights.files import WeightIndexer
from stratckpt.weights.index import WeightFile

NAME_MAP = "param_name_map.json"
HYPER_PARAMETERS = "hyper_param.safetensors"
_HUGGING_FACE_INDEX = "*.safetensors.index.json"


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


def part_index(folder: Path) -> Path | None:
    """The file that says which part has each tensor."""
    indexes = (folder / NAME_MAP, *sorted(folder.glob(_HUGGING_FACE_INDEX)))
    return next((path for path in indexes if path.is_file()), None)


def open_parts(folder: Path) -> Checkpoint:
    index = part_index(folder)
    weight_map = _read_weight_map(index) if index else {}
    if index:
        paths = [file_within(folder, name, index) for name in sorted(set(weight_map.values()))]
        paths += [path for path in [folder / HYPER_PARAMETERS] if path.exists()]
    else:
        paths = files_in(folder, (".safetensors",)) or files_in(folder, (".ckpt",))
    indexer = WeightIndexer()
    files = {path: indexer(path) for path in dict.fromkeys(paths) if path.exists()}
    unified = index == folder / NAME_MAP or folder / HYPER_PARAMETERS in files
    kind = "unified safetensors" if unified else "whole tensors"
    checkpoint = Checkpoint(folder, kind, dict.fromkeys(files.values(), 0), {})

    for name, file_name in weight_map.items():
        file = files.get(folder / file_name)
        if file and name in file.index.tensors:
            checkpoint.tensors[name] = whole_tensor(name, file)
        else:
            checkpoint.problems.append(listed_but_absent(name, folder / file_name, index or folder))
    _add_unmapped(checkpoint, files.values(), weight_map)
    return checkpoint


def whole_tensor(name: str, file: WeightFile) -> Tensor:
    dtype, shape, _ = file.index.tensors[name]
    return Tensor(name, dtype, shape, (_whole_in(file, len(shape)),), has_layout=False)


@lru_cache(maxsize=MAX_DIMS)
def _whole_in(file: WeightFile, ndim: int) -> Placement:
    return Placement(Layout.replicated(ndim), (0,), (file,))


def file_within(folder: Path, name: str, index: Path) -> Path:
    """A file that `index` names. Links are followed: model caches are made of them."""
    relative = PurePosixPath(name)
    if relative.is_absolute() or ".." in relative.parts or not relative.parts or "\0" in name:
        raise FormatError(
            f"the file name {name!r} points outside the folder",
            where=index,
            hint="names in an index are relative to its folder, and stay within it",
        )
    return folder / relative


def listed_but_absent(name: str, path: Path, index: Path) -> Problem:
    fault = "lacks it" if path.exists() else "is missing"
    return Problem(
        f"listed as being in {path.name}, which {fault}",
        index,
        name,
        hint="copy the folder again",
        fault=Fault.MISSING_SHARDS,
    )


def _read_weight_map(index: Path) -> dict[str, str]:
    document = read_json(index, "weight-map")
    inner = document.get("weight_map")
    return dict(inner if isinstance(inner, dict) else document)


def _add_unmapped(
    checkpoint: Checkpoint, files: Iterable[WeightFile], weight_map: Mapping[str, str]
) -> None:
    for file in files:
        for name in file.index.tensors:
            if name in weight_map:
                continue
            if known := checkpoint.tensors.get(name):
                other = known.placements[0].copies[0][0].file.path
                problem = Problem(
                    f"also in {other.name}, and nothing says which to take",
                    file.path,
                    name,
                    hint="name one file; or if these are ranks' shards, put each in a rank_N "
                    "folder and give --strategy",
                    fault=Fault.MIXED_STEPS,
                )
                checkpoint.problems.append(problem)
                return
            checkpoint.tensors[name] = whole_tensor(name, file)
