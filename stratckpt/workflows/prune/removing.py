"""Removing saves, in an order that a kill at any moment leaves safe.

1. Abandoned saves go first, while the saves that show them to be so are still there. Then the
   oldest go.
2. A tracker or meta.json that names a save is pointed at one that stays.
3. One of the save's files is emptied, in one step, so that nothing takes it for whole.
4. Its other files go, and the empty one last. So the next `prune` finds what a kill has left.
"""

from collections.abc import Sequence

from stratckpt.forms.history import History
from stratckpt.forms.places import Save
from stratckpt.progress import Progress
from stratckpt.record.model import RECORD_FOLDER, read_parts
from stratckpt.storage.listing import each
from stratckpt.storage.location import Location
from stratckpt.workflows.prune.choosing import Verdict


def remove(history: History, verdicts: Sequence[Verdict], progress: Progress) -> None:
    """Remove the saves that are not kept, and then what is left of `resume`'s copies."""
    kept = [one.save for one in verdicts if one.kept]
    leaving = [one.save for one in reversed(verdicts) if not one.kept]
    leaving.sort(key=history.is_abandoned, reverse=True)
    sizes = [sum(save.stored.sizes().values()) for save in leaving]
    progress.start("removing", sum(sizes))
    for save, size in zip(leaving, sizes, strict=True):
        _remove_save(save, _successor(save, kept))
        progress.advance(size)
    for start in history.place.starts.values():
        if not any(save.folder is start for save in kept):
            _remove_output(start.path)


def _successor(save: Save, kept: Sequence[Save]) -> Save | None:
    """The newest finished save that stays beside this one."""
    beside = (x for x in kept if x.folder is save.folder and x.form is save.form)
    return next((x for x in beside if x.stored in x.series.finished()), None)


def _remove_save(save: Save, successor: Save | None) -> None:
    marker, *others = save.stored.files()
    pointers = save.stored.pointers(successor.stored if successor else None)
    for path, content in pointers.items():
        if content is not None:
            _replace(path, content)
    _replace(marker, b"")
    marker.store.sync_folder(marker.parent.path)
    each(Location.remove, others[::-1], marker)
    for path, content in pointers.items():
        if content is None:
            path.remove()
    marker.remove()
    if not save.stored.label:  # Rank folders stay, since a running job writes into them.
        _remove_if_empty(save.path)


def _replace(path: Location, content: bytes) -> None:
    path.store.discard_drafts_of(path.path, path.parent.path)
    path.write(content)


def _remove_output(root: Location) -> None:
    """Remove the files that a reshard's record lists, and the folders that this empties."""
    parts = read_parts(root / RECORD_FOLDER)
    listed = [root / name for part in parts.values() for name in (*part.files, *part.documents)]
    each(Location.remove, listed, root)
    folders = {folder for path in listed for folder in path.parents if root in folder.parents}
    for folder in sorted(folders, reverse=True):
        _remove_if_empty(folder)
    each(Location.remove, list(parts), root)
    _remove_if_empty(root / RECORD_FOLDER)
    _remove_if_empty(root)


def _remove_if_empty(folder: Location) -> None:
    # A link to a folder that still holds files must stay, though `remove` would take it.
    if folder.is_dir() and not folder.files() and not folder.folders():
        folder.remove()
