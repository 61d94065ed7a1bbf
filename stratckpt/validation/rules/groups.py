"""GRP: communication-group files."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from stratckpt.core.limits import MAX_DEVICES
from stratckpt.findings import Problem
from stratckpt.operators import group_name
from stratckpt.strategy.files import Group, GroupFile
from stratckpt.text import numbered
from stratckpt.validation.registry import Checks

_GENERATED_NAME = re.compile(r"([0-9]{1,20})-[0-9]+")
_SAVE_AGAIN = "save the file again, with GROUP_INFO_FILE set"


@dataclass(frozen=True)
class Groups:
    file: GroupFile
    devices: int | None

    @property
    def lists(self) -> list[Group]:
        restore = self.file.restore_ranks
        return [*self.file.groups, *([Group("ckpt_restore_rank_list", restore)] if restore else [])]


GROUPS = Checks[Groups]()


@GROUPS.rule("GRP001")
def rank_out_of_range(groups: Groups) -> Iterator[Problem]:
    """A group has a rank that the job does not.

    The job's size is what --devices gives, or else that of the world group if the file has it.
    """
    worlds = (len(ranks) for name, ranks in groups.file.groups if name.endswith("_world_group"))
    devices = groups.devices or next(worlds, MAX_DEVICES)
    for name, ranks in groups.lists:
        if beyond := [rank for rank in ranks if rank >= devices]:
            expected = f"0-{devices - 1}"
            message = f"it has {numbered('rank', beyond)}; expected {expected}"
            hint = "check that the file is this job's"
            yield Problem(message, groups.file.path, name, max(beyond), expected, hint)


@GROUPS.rule("GRP002")
def rank_repeated(groups: Groups) -> Iterator[Problem]:
    """A group lists a rank twice.

    A collective has one place for each rank.
    """
    for name, ranks in groups.lists:
        for rank, count in Counter(ranks).most_common(1):
            if count > 1:
                message = f"it has rank {rank} {count} times; expected once"
                yield Problem(message, groups.file.path, name, count, 1, _SAVE_AGAIN)


@GROUPS.rule("GRP003")
def name_unlike_size(groups: Groups) -> Iterator[Problem]:
    """A group's name gives another size than the group has.

    The compiler names a group SIZE-HASH. Other names, such as the world group's, pass.
    """
    for name, ranks in groups.file.groups:
        if (parts := _GENERATED_NAME.fullmatch(name)) and int(parts[1]) != len(ranks):
            message = f"it has {len(ranks)} ranks; its name says {parts[1]}"
            yield Problem(message, groups.file.path, name, len(ranks), int(parts[1]), _SAVE_AGAIN)


@GROUPS.rule("GRP004")
def name_unlike_hash(groups: Groups) -> Iterator[Problem]:
    """A group's name is not the hash of its ranks.

    Ranks find each other by that name, so those that compute it afresh would wait in vain.
    """
    for name, ranks in groups.file.groups:
        parts = _GENERATED_NAME.fullmatch(name)
        if parts and int(parts[1]) == len(ranks) and name != (expected := group_name(ranks)):
            message = f"the group of {numbered('rank', ranks)} is named {expected}"
            yield Problem(message, groups.file.path, name, name, expected, _SAVE_AGAIN)
