"""Weight files that stand by themselves: what `merge --weights` and `convert` write."""

import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.checkpoint.workers import Workers
from stratckpt.planning.plan import OutputFile, Task
from stratckpt.planning.sourcing import Sourcing
from stratckpt.progress import Progress
from stratckpt.storage.documents import STANDARD_STREAM
from stratckpt.storage.saving import require_space, sync_folder
from stratckpt.writing.execute import write_files

Job = tuple[Checkpoint, OutputFile]
"""The file's name is its whole path."""


def write_single_files(jobs: Sequence[Job], workers: Workers, progress: Progress) -> int:
    """Each gets its name only when it is whole and synced. Returns the bytes written."""
    tasks = [Task(0, (file,)) for _, file in jobs]
    sourcing = {id(source): Sourcing(source) for source, _ in jobs}
    needs = [list(sourcing[id(s)].files_for([t])) for (s, _), t in zip(jobs, tasks, strict=True)]
    total = sum(task.size for task in tasks)
    if jobs and Path(jobs[0][1].name) != STANDARD_STREAM:
        require_space(Path(jobs[0][1].name), total)
    progress.start("writing", total)
    for task, sources in zip(tasks, needs, strict=True):
        path = Path(task.files[0].name)
        if path == STANDARD_STREAM:  # Threads write in any order, which a pipe cannot take.
            with tempfile.TemporaryDirectory() as folder:
                [written] = write_files(task.files, sources, Path(folder), workers, progress)
                with written.open("rb") as file:
                    shutil.copyfileobj(file, sys.stdout.buffer)
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        [written] = write_files(task.files, sources, path.parent, workers, progress)
        written.replace(path)
        sync_folder(path.parent)
    return total
