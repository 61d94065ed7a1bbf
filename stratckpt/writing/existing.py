"""What an output folder already holds, and whether it is safe to write there."""

import re
from collections.abc import Iterator
from pathlib import Path

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.errors import StratckptError
from stratckpt.forms import parts
from stratckpt.forms.saves import META_FILE, WEIGHTS_FOLDER, FileName, rank_folders
from stratckpt.planning.plan import Plan
from stratckpt.storage.saving import require_disjoint
from stratckpt.strategy.loading import STRATEGY_FOLDER, files_in
from stratckpt.text import some
from stratckpt.weights.files import SUFFIXES

_STRATEGY_FILE = re.compile(r"ckpt_strategy_rank_[0-9]+\.ckpt")
_PART_FILE = re.compile(r"part[0-9]+\.safetensors")
_ITERATION_FILE = re.compile(r".*(model|opt)-[0-9]{7}-[0-9]{7}\.safetensors", re.DOTALL)


def require_apart(root: Path, plan: Plan, source: Checkpoint) -> None:
    if root.exists() and not root.is_dir():
        raise StratckptError("the output exists, and is not a folder", where=root)
    read = source.paths
    if source.path.is_dir():  # Rank folders may be links to anywhere.
        read += {file.path.parent for file in source.files}
    folders = {(root / name).parent for name in (*plan.weight_names, *plan.documents)}
    require_disjoint(read, [root, *folders], root)


def earlier_output(root: Path, plan: Plan) -> set[str]:
    """The files in `root` that a reshard writes. All others are the user's, and are left alone."""
    planned = {*plan.weight_names, *plan.documents}
    found = {str(path.relative_to(root)) for path in _recognised(root, planned)}
    return found | {name for name in planned if (root / name).exists()}


def _recognised(root: Path, planned: set[str]) -> Iterator[Path]:
    yield from _named(root / STRATEGY_FOLDER, _STRATEGY_FILE)
    if (root / parts.NAME_MAP).exists():
        yield from _named(root, _PART_FILE)
        yield from filter(Path.exists, (root / parts.NAME_MAP, root / parts.HYPER_PARAMETERS))
    # Other iterations of a Checkpoint 2.0 folder stand by themselves, so they stay.
    for folder in {Path(name).parent for name in planned if _ITERATION_FILE.fullmatch(name)}:
        yield from _named(root / folder, _ITERATION_FILE)
    for rank, folder in rank_folders(root / WEIGHTS_FOLDER).items():
        named = {path: FileName.of(path) for path in files_in(folder, SUFFIXES)}
        saves = [path for path, name in named.items() if name.rank == rank and name.step]
        if len({named[path] for path in saves}) > 1:
            raise StratckptError(
                f"it holds several saves, like a training folder: {some([p.name for p in saves])}",
                where=folder,
                hint="pick another output; not even --force replaces these",
            )
        yield from saves
        yield from filter(Path.exists, [folder / META_FILE])


def _named(folder: Path, pattern: re.Pattern[str]) -> list[Path]:
    return (
        [path for path in folder.iterdir() if pattern.fullmatch(path.name)]
        if folder.is_dir()
        else []
    )
