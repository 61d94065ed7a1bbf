"""Where drafts get their names."""

import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple, Protocol

from stratckpt.errors import StratckptError
from stratckpt.planning.plan import Plan, Task
from stratckpt.storage.listing import statuses
from stratckpt.storage.local_drafts import draft_suffix
from stratckpt.storage.location import STANDARD_STREAM, Location, locate
from stratckpt.storage.store import not_stored
from stratckpt.weights.safetensors import INDEX_SUFFIX
from stratckpt.writing.execute import Batch, Drafted
from stratckpt.writing.safety import require_writable

_PIPE_CHUNK_BYTES = 1 << 20


class Preview(NamedTuple):
    remaining: Sequence[Task]
    """Those of the command's tasks that no earlier command has finished."""
    litter_bytes: int = 0
    """At most this much space comes free once the output is claimed."""


class Output(Protocol):
    """Where weights go. Its methods are called in this order. Only `claim` and later ones write."""

    root: Location

    def preview(self) -> Preview:
        """What is left to do. Raises if the output is not this command's to write."""

    def claim(self) -> Sequence[Task]:
        """Take the output for this command. Returns the tasks that are left to do."""

    def path_of(self, name: str) -> Location: ...

    def work_folder(self, tasks: Sequence[Task]) -> Location: ...

    def accept(self, batch: Batch, files: Mapping[str, Drafted]) -> None:
        """Take drafts whose source files have passed their checks."""

    def finish(self) -> Sequence[Task]:
        """Put in place all that can be. Returns the tasks that other commands still owe."""

    def close(self, *, is_hopeless: bool) -> None:
        """Let go of the output. `is_hopeless` after a failure that would only come again."""


class LooseFiles:
    """Files that each stand alone, named by the plan in full. They appear together, at the end."""

    def __init__(self, plan: Plan, *, force: bool) -> None:
        self._plan = plan
        self._force = force
        self._waiting: list[tuple[Drafted, Location, Location]] = []
        self._cleanup = ExitStack()
        self.root = locate(plan.weight_names[0])
        self._is_pipe = self.root == STANDARD_STREAM
        if self._is_pipe:  # Threads write in any order, which a pipe cannot take.
            self.root = locate(self._cleanup.enter_context(tempfile.TemporaryDirectory())) / "-"

    def preview(self) -> Preview:
        for name in self._plan.weight_names:
            require_writable(locate(name), force=self._force)
            if not self._is_pipe and (index := locate(name + INDEX_SUFFIX)).exists():
                raise StratckptError(
                    f"loaders would take it in place of the parts that {index.name} lists",
                    where=name,
                    hint="pick another name or folder",
                )
        beside = (
            p for p in self.root.parent.files() if p.name.endswith(draft_suffix(self.root.path))
        )
        return Preview(self._plan.tasks, sum(path.status().size for path in beside))

    def claim(self) -> Sequence[Task]:
        for path in map(self.path_of, self._plan.weight_names):
            path.store.discard_drafts_of(path.path, path.parent.path)
        return self._plan.tasks

    def path_of(self, name: str) -> Location:
        return self.root if self._is_pipe else locate(name)

    def work_folder(self, tasks: Sequence[Task]) -> Location:
        return self.path_of(tasks[0].files[0].name).parent

    def accept(self, batch: Batch, files: Mapping[str, Drafted]) -> None:
        self._waiting += [(file, batch.paths[name], batch.via) for name, file in files.items()]

    def finish(self) -> Sequence[Task]:
        sizes = {path: file.sums.size for file, path, _ in self._waiting}
        while self._waiting:
            file, path, via = self._waiting[-1]
            path.store.commit(file.ticket, path.path, via.path)
            path.store.sync_folder(path.parent.path)
            self._waiting.pop()
        for (path, size), found in zip(sizes.items(), statuses(list(sizes)), strict=True):
            if found is None or found.size != size:
                raise not_stored(path, size, found)
        if self._is_pipe:
            with self.root.open() as source:
                for at in range(0, size := source.status.size, _PIPE_CHUNK_BYTES):
                    sys.stdout.buffer.write(source.read(at, min(_PIPE_CHUNK_BYTES, size - at)))
        return ()

    def close(self, *, is_hopeless: bool) -> None:
        with self._cleanup:
            for file, path, via in self._waiting:
                path.store.discard(file.ticket, path.path, via.path)
