"""What a resume reads beside the tensors, which an output must hold too: counters and side files.

An output without the optimizer's state only starts a fresh job, so it needs none of them.
"""

import re
from collections.abc import Sequence

from stratckpt.checkpoint.counters import BATCH_SIZE, GLOBAL_STEP, read_counter
from stratckpt.checkpoint.model import Checkpoint
from stratckpt.errors import StratckptError, warn
from stratckpt.findings import Fault, Problem
from stratckpt.forms.form import Form, Request
from stratckpt.forms.side_files import read_small
from stratckpt.risks import Risk
from stratckpt.strategy.model import Strategy
from stratckpt.text import some

STEP_COUNTERS = ("epoch_num", "step_num", GLOBAL_STEP, BATCH_SIZE)
"""Those that say where in the data and the schedule a save stands."""
_OF_ONE_RANK = re.compile(r"rank_?[0-9]")
_START_AFRESH = "or start a fresh job from the weights, with --no-optimizer"


def require_counters(request: Request, form: Form, needed: Sequence[str] = ()) -> None:
    """Refuse optimizer state without the `needed` counters, or with a step that is in doubt."""
    source = request.source
    if not (request.may_resume and source.has_optimizer_state):
        return
    for problem in source.problems:
        if problem.fault is not Fault.DOUBTFUL_STEP:
            continue
        if problem.actual is None:  # The counters' file is lost.
            needed = list(dict.fromkeys([*STEP_COUNTERS, *needed]))
        elif GLOBAL_STEP not in request.stated_counters:
            stated = f"--counter {GLOBAL_STEP}={problem.actual}"
            hint = f"{problem.hint}, and then vouch for it with {stated}; {_START_AFRESH}"
            raise StratckptError(problem.message, where=problem.file, hint=hint)
    if absent := [n for n in needed if n not in source.extras and read_counter(source, n) is None]:
        options = (
            "--global-batch-size N" if n == BATCH_SIZE else f"--counter {n}=N" for n in absent
        )
        raise StratckptError(
            f"a resume from {form.title} needs {', '.join(absent)}, which the source lacks",
            where=source.path,
            hint=f"give the saved job's values, {' '.join(options)}; {_START_AFRESH}",
        )


def side_documents(request: Request) -> dict[str, bytes]:
    """The source's side files by name. Refuses to lose one that a resume may read.

    One rank's file, such as its place in the data, is right only for a job with the same meshes.
    """
    source, target = request.source, request.assignment.strategy
    keeps_ranks = source.strategy is not None and _meshes(source.strategy) == _meshes(target)
    fitting = (p for p in source.side_files if keeps_ranks or not _OF_ONE_RANK.search(p.name))
    small = read_small(fitting)
    lost = [path.name for path in source.side_files if path not in small]
    if lost and request.may_resume and source.has_optimizer_state:
        message = (
            f"the output cannot hold {some(lost, 4)}: a file of one rank does not fit other "
            "degrees, and folders and large files are not copied"
        )
        hint = "move them out of the save, if the job does not read them"
        Risk.LOST_SIDE_FILES.refuse(Problem(message, source.path, hint=hint), request.accepted)
    elif lost:
        _note_left_out(lost)
    return {path.name: data for path, data in small.items()}


def note_side_files(source: Checkpoint) -> None:
    """Name the side files that a lone weight file leaves behind. No trainer resumes from one."""
    if source.side_files:
        _note_left_out([path.name for path in source.side_files])


def _note_left_out(names: Sequence[str]) -> None:
    warn(f"leaving out {some(names, 8)}, which the source has and the output cannot hold")


def _meshes(strategy: Strategy) -> tuple[int, set[tuple[int, ...]]]:
    meshes = {spec.layout.without_optimizer_shards().mesh for _, _, spec in strategy.entries()}
    return strategy.devices, {tuple(n for n in mesh.sizes if n > 1) for mesh in meshes}
