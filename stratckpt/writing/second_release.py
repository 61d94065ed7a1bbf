"""Knowing the same command in an output that version 2 left unfinished.

Its identities are spelt as today's, so it is usually carried on as it is. Where today's plan for
that command has other bytes, its finished ranks are of no use, and the command begins again.
"""

import json

from stratckpt.record.identity import Identity
from stratckpt.record.model import Record
from stratckpt.writing.identity import DOCUMENTS


def is_same_command(old: Record, new: Record) -> bool:
    """Whether version 2 wrote `old`, from the same source and options and to the same files."""
    facts = {key: old.identity.plan.get(key, "") for key in ("source", "files")}
    options = json.loads(json.dumps(new.about.get("options")))
    return (
        DOCUMENTS not in old.identity.plan
        and not new.identity.conflict(Identity(old.identity.source, facts))
        and _agrees(old.about.get("options"), options)
    )


def _agrees(old: object, new: object) -> bool:
    """Whether options are the same. Those that version 2 lacked must be unset."""
    if isinstance(old, dict) and isinstance(new, dict):
        return all(_agrees(old[key], x) if key in old else not x for key, x in new.items())
    return old == new
