"""Weight files that stand by themselves: what `merge --weights` and `convert` write."""

import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from stratckpt.formats.documents import STANDARD_STREAM
from stratckpt.formats.saving import require_space, sync_folder
from stratckpt.resharding.execute import write_files
from stratckpt.resharding.plan import Contents, OutputFile, Task
from stratckpt.resharding.sourcing import Sourcing
from stratckpt.runs.checkpoint import Checkpoint
from stratckpt.runs.workers import Progress, Workers

Job = tuple[Checkpoint, Contents, Path]


def write_single_files(jobs: Sequence[Job], workers: Workers, progress: Progress) -> int:
    """Each gets its name only when it is whole and synced. Returns the bytes written."""
    tasks = [Task(0, (OutputFile(str(path), contents),)) for _, contents, path in jobs]
    total = sum(task.size for task in tasks)
    if jobs and jobs[0][2] != STANDARD_STREAM:
        require_space(jobs[0][2], total)
    progress.start("writing", total)
    for task, (source, _, path) in zip(tasks, jobs, strict=True):
        sources = list(Sourcing(source).files_for([task]))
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
