"""What an output folder remembers of a job, so that the same command can carry on."""

import hashlib
import shutil
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import orjson

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.planning.plan import Task
from stratckpt.storage.saving import save_document

Replacing = Literal["nothing", "a part", "a whole"]
"""What the folder held when the job began."""


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode(errors="backslashreplace")).hexdigest()


class Journal:
    """job.json says which plan is under way, and a receipt that a rank's files are whole."""

    def __init__(self, folder: Path, fingerprint: str, source: Checkpoint) -> None:
        self._job = folder / "job.json"
        self._receipts = folder / "receipts"
        self._fingerprint = fingerprint
        files = sorted(source.files, key=lambda file: file.path)
        self._view = digest([socket.gethostname(), [str(file.path.resolve()) for file in files]])
        self._source = digest([(f.path.name, f.index.size, f.modified_ns) for f in files])

    @property
    def exists(self) -> bool:
        return self._job.exists()

    @property
    def replacing(self) -> Replacing:
        replacing: Replacing = _load(self._job).get("replacing", "nothing")
        return replacing

    def objection(self, own: Sequence[Task]) -> str | None:
        """Why the job in this folder is not this one."""
        if _load(self._job).get("fingerprint") != self._fingerprint:
            return "another source, step, target or options"
        ranks = {str(task.rank) for task in own}
        for path in self._receipts.glob("[0-9]*"):
            receipt = _load(path)
            # Another machine's copy of the source has times of its own.
            comparable = path.name in ranks or receipt.get("view") == self._view
            if comparable and receipt.get("source", self._source) != self._source:
                return "source files that have changed since"
        return None

    def begin(self, replacing: Replacing) -> None:
        shutil.rmtree(self._receipts, ignore_errors=True)
        self.record(replacing)

    def record(self, replacing: Replacing) -> None:
        job = {"fingerprint": self._fingerprint, "replacing": replacing}
        save_document(self._job, orjson.dumps(job))

    def sign(self, task: Task, paths: Sequence[Path]) -> None:
        """Not synced: losing a receipt only costs writing its rank again."""
        receipt = {"view": self._view, "source": self._source, "files": list(map(_stamp, paths))}
        save_document(self._receipts / str(task.rank), orjson.dumps(receipt), sync=False)

    def vouches_for(self, task: Task, number: int, path: Path) -> bool:
        """Whether `path` is the task's file of this number, as it was when it was finished."""
        if not path.is_file():
            return False
        stamps: list[list[int]] = _load(self._receipts / str(task.rank)).get("files", [])
        return stamps[number : number + 1] == [_stamp(path)]


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def _load(path: Path) -> dict[str, Any]:
    try:
        record = orjson.loads(path.read_bytes())
    except (FileNotFoundError, orjson.JSONDecodeError):
        return {}
    return record if isinstance(record, dict) else {}
