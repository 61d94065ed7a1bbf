"""The names that MindSpore generates for nodes and communication groups."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

_SEED = 0xC70F6907
_MULTIPLIER = 0xC6A4A7935BD1E995
_WORD = (1 << 64) - 1


def string_hash(text: str) -> int:
    """`std::hash<std::string>` as libstdc++ computes it: MurmurHash64A.

    >>> string_hash("op")
    11847825557956913410
    """
    data = text.encode()
    state = _SEED ^ _scaled(len(data))
    for start in range(0, len(data), 8):
        chunk = data[start : start + 8]
        word = int.from_bytes(chunk, "little")
        if len(chunk) == 8:
            word = _scaled(_mixed(_scaled(word)))
        state = _scaled(state ^ word)
    return _mixed(_scaled(_mixed(state)))


def group_name(ranks: Iterable[int]) -> str:
    """The name of a communication group, other than the world group.

    >>> group_name([3, 1])
    '2-4190060298023907007'
    """
    members = sorted(ranks)
    return f"{len(members)}-{string_hash('-'.join(map(str, members)))}"


def hashes_names(environment: Mapping[str, str]) -> bool:
    """Whether MindSpore hashes instance names under these environment variables."""
    return environment.get("USING_HASH_NAME", "") in ("", "on")


@dataclass(frozen=True)
class Naming:
    """What the nodes that replace an operator are named after."""

    instance: str
    """The primitive's instance name: the attribute of the Cell that holds it."""
    full: str
    """The node's name with its scope, as in `Default/MatMul-op0`."""
    hashed: bool = True

    def replacement(self, number: int, op: str = "") -> str:
        return f"{self._spelled(self.instance)}{op}{number}"

    def forward(self, position: int) -> str:
        return f"forward_op_{self._spelled(f'{self.full}_{position}')}"

    def redistribution(self, position: int, op: str = "") -> str:
        suffix = f"{op}_" if op else ""
        return f"redistribution_op_{self._spelled(f'{self.full}_{position}')}{suffix}"

    def _spelled(self, name: str) -> str:
        return str(string_hash(name)) if self.hashed else name


def _scaled(value: int) -> int:
    return value * _MULTIPLIER & _WORD


def _mixed(value: int) -> int:
    return value ^ value >> 47
