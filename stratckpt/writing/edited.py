"""Documents of an output that the user may have edited since, and whose edits are nowhere else.

An edited job.yaml is never replaced, since a script would go on to launch another job. Any other
edited document, and a job.yaml of which no record can tell, is first copied beside the record.
"""

from collections.abc import Collection, Mapping
from itertools import count
from shlex import quote
from zlib import crc32

from stratckpt.core.limits import MAX_DOCUMENT_BYTES
from stratckpt.errors import StratckptError, warn
from stratckpt.options import JOB_FILE
from stratckpt.planning.plan import Plan
from stratckpt.record.model import RECORD_FOLDER
from stratckpt.storage.location import Location
from stratckpt.writing.documents import holds

_EDITABLE = (JOB_FILE, "config.json")
"""How their names end. Training rewrites most other documents."""


def editable_crcs(plan: Plan) -> dict[str, int]:
    """What a record keeps, so that a later command can tell an edit."""
    documents = ((name, data) for name, data in plan.documents.items() if name.endswith(_EDITABLE))
    return {name: crc32(data) for name, data in documents if isinstance(data, bytes)}


def is_edited(root: Location, name: str, recorded: Mapping[str, int]) -> bool:
    """Whether a document is there, and is known not to be as it was written."""
    path = root / name
    return name in recorded and path.is_file() and crc32(_read(path)) != recorded[name]


def require_job_unedited(root: Location, plan: Plan, recorded: Mapping[str, int]) -> None:
    path = root / JOB_FILE
    if is_edited(root, JOB_FILE, recorded) and not holds(path, plan.documents.get(JOB_FILE)):
        move = "aws s3 mv" if root.store.is_remote else "mv"
        raise StratckptError(
            "it was edited after it was written, and a new one would lack the edits",
            where=path,
            hint="make those that you need in the YAML that this command is given, and then: "
            f"{move} {quote(str(path))} {quote(f'{path}.old')}",
        )


def keep_copies(
    root: Location, leaving: Collection[str], plan: Plan, recorded: Mapping[str, int]
) -> None:
    """Copy those of the documents about to be removed that may hold edits."""
    for name in sorted({*recorded, JOB_FILE}.intersection(leaving)):
        path = root / name
        may_be_edited = is_edited(root, name, recorded) if name in recorded else path.is_file()
        if may_be_edited and not holds(path, plan.documents.get(name)):
            data = _read(path)
            copies = (root / RECORD_FOLDER / f"{path.name}.old{n or ''}" for n in count())
            copy = next(one for one in copies if not one.exists() or holds(one, data))
            copy.write(data)
            warn(f"{path} is replaced; in case it was edited, the old one is kept as {copy}")


def _read(path: Location) -> bytes:
    """Read a document without `Location.read`, which would make it one of the command's inputs."""
    return path.store.read(path.path, MAX_DOCUMENT_BYTES) or b""
