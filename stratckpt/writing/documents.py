"""Comparing and writing the files of a plan that hold no weights."""

import hashlib
from collections.abc import Mapping

from stratckpt.options import JOB_FILE
from stratckpt.planning.documents import Document, Streamed, chunks_of
from stratckpt.planning.plan import Plan
from stratckpt.storage.listing import each
from stratckpt.storage.location import Location


def last_documents(plan: Plan) -> list[str]:
    """The documents that are written last, so that a node may launch as soon as it sees one."""
    return sorted({*plan.advisory, JOB_FILE} & plan.documents.keys())


def digest_of(document: Document) -> str:
    total = hashlib.sha256()
    for _, chunk in chunks_of(document):
        total.update(chunk)
    return total.hexdigest()


def holds(path: Location, document: Document | None) -> bool:
    """Whether the file is there, and is that document byte for byte."""
    status = None if document is None else path.store.status(path.path)
    if document is None or status is None or status.size != len(document) or not path.is_file():
        return False
    with path.store.open(path.path, status) as source:
        return all(source.read(at, len(chunk)) == chunk for at, chunk in chunks_of(document))


def save_documents(root: Location, documents: Mapping[str, Document], via: Location) -> None:
    """Write those that are not there yet. Drafts go in the folder `via`."""
    items = [(root / name, document) for name, document in documents.items()]
    small = {}
    for (path, document), is_there in zip(
        items, each(lambda item: holds(*item), items, root), strict=True
    ):
        if is_there:
            continue
        if isinstance(document, Streamed):
            _save_streamed(path, document, via)
        else:
            small[path.path] = document
    root.store.put_all(small, via.path)


def _save_streamed(path: Location, document: Streamed, via: Location) -> None:
    draft = path.store.create([path.path], len(document), via.path, link=False)
    try:
        for offset, chunk in chunks_of(document):
            draft.write(chunk, offset)
        [ticket] = draft.finish()
    except BaseException:
        draft.discard()
        raise
    path.store.commit(ticket, path.path, via.path)
