"""Locks made of files, for a bucket or a mount that has none of the kernel's.

A lease is a file with a unique name, which its holder rewrites every few seconds. A rival that
sees it unchanged for `LEASE_SECONDS`, by its own clock, removes it.

A command takes its turn in a folder in two steps, and either is enough to keep two apart:

1. It writes a lease, and waits until a listing shows no other. This serves OBS and other services
   that ignore the conditions of a write.
2. It puts that lease's name in the file `turn`, by a conditional write. This serves NFS and
   gateways, whose listings may be out of date.
"""

import os
import random
import re
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from stratckpt.storage.listing import each
from stratckpt.storage.location import Location
from stratckpt.storage.store import StoreError
from stratckpt.text import spans

LEASE_SECONDS = 10.0
_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_LEASE_BYTES = 1 << 20
_TURN, _FOR_TURN, _FOR_RANKS = "turn", "lease-", "ranks-"
_LEASE_NAME = re.compile(rf"({_FOR_TURN}|{_FOR_RANKS})[0-9a-f]{{16}}")


def is_lease_file(path: Location) -> bool:
    return path.name == _TURN or bool(_LEASE_NAME.fullmatch(path.name))


class LeaseLocks:
    """`locks.Locks`, as one lease for each turn in the folder and one for the command's ranks."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._for_turn: _Lease | None = None
        self._for_ranks: _Lease | None = None
        self._first_seen: dict[tuple[Location, object], float] = {}

    @contextmanager
    def folder(self) -> Iterator[None]:
        try:
            self._wait_for_turn()
            yield
        finally:
            with suppress(StoreError, OSError):  # What is left behind expires.
                if self._for_turn and self._for_turn.has_turn and self._for_turn.is_held():
                    (self._folder / _TURN).remove()
            self._step_back()

    def claim(self, ranks: Iterable[int]) -> bool:
        wanted, rivals = list(spans(ranks)), self._rivals(_FOR_RANKS)
        taken = dict(zip(rivals, each(_spans_in, list(rivals), self._folder), strict=True))
        if self._is_any_alive({p: rivals[p] for p in rivals if _overlap(wanted, taken[p])}):
            return False
        self._for_ranks = _Lease(self._folder, _FOR_RANKS, " ".join(f"{a}-{b}" for a, b in wanted))
        self._for_ranks.begin()
        return True

    def is_alone(self) -> bool:
        return not self._is_any_alive(self._rivals(_FOR_RANKS))

    def require_held(self) -> None:
        if not all(lease.is_held() for lease in (self._for_turn, self._for_ranks) if lease):
            raise StoreError(
                f"another command took over here, after this one was silent for "
                f"{LEASE_SECONDS:.0f} s",
                where=self._folder.parent,
                hint="wait for that one, and run this command again",
            )

    def close(self) -> None:
        if self._for_ranks:
            self._for_ranks.end()
            self._for_ranks = None

    def _wait_for_turn(self) -> None:
        """Wait for this command's turn in the folder.

        Of rivals that see each other, the first by name keeps its lease, and the others withdraw.
        """
        rivals: Iterable[Location] = ()
        for pause in _pauses():
            if not rivals and not self._for_turn:
                self._for_turn = _Lease(self._folder, _FOR_TURN)
                self._for_turn.begin()
            rivals = self._rivals(_FOR_TURN)
            if own := self._for_turn:
                if not own.is_held() or any(rival < own.path for rival in rivals):
                    self._step_back()
                elif not rivals and self._sign_turn(own):
                    return
            time.sleep(pause)

    def _sign_turn(self, own: "_Lease") -> bool:
        def is_free(signed: bytes | None) -> bool:
            name = (signed or b"").decode(errors="replace")
            is_rival = name != own.path.name and _LEASE_NAME.fullmatch(name)
            return not is_rival or _read(self._folder / name) is None

        own.has_turn = (self._folder / _TURN).write_if(own.path.name.encode(), is_free)
        return own.has_turn

    def _step_back(self) -> None:
        if self._for_turn:
            self._for_turn.end()
            self._for_turn = None

    def _rivals(self, kind: str) -> dict[Location, object]:
        """Others' leases of one kind, each with its version. Expired ones are removed."""
        own = {lease.path for lease in (self._for_turn, self._for_ranks) if lease}
        looked_at, found = time.monotonic(), dict[Location, object]()
        self._folder.store.refresh()
        for path in self._folder.files():
            if path in own or not _LEASE_NAME.fullmatch(path.name):
                continue
            # NFS caches a file's times, but not its bytes once it is opened again.
            version = path.store.status(path.path) if path.store.is_remote else _read(path)
            since = self._first_seen.setdefault((path, version), time.monotonic())
            if looked_at - since >= LEASE_SECONDS:
                path.remove()
            elif version is not None and path.name.startswith(kind):
                found[path] = version
        return found

    def _is_any_alive(self, rivals: dict[Location, object]) -> bool:
        """Wait until one of these leases is renewed, or all have ended."""
        pauses = _pauses()
        while rivals:
            time.sleep(next(pauses))
            latest = {p: version for p, version in self._rivals(_FOR_RANKS).items() if p in rivals}
            if not latest.items() <= rivals.items():
                return True
            rivals = latest
        return False


class _Lease:
    def __init__(self, folder: Location, kind: str, note: str = "") -> None:
        self.path = folder / f"{kind}{os.urandom(8).hex()}"
        self.has_turn = False
        self._note = note
        self._renewed_at = time.monotonic()
        self._is_lost = False
        self._renewing = threading.Lock()
        self._ended = threading.Event()

    def begin(self) -> None:
        self.path.write(self._next_text(), sync=False)
        threading.Thread(target=self._keep, daemon=True).start()

    def is_held(self) -> bool:
        """Whether no rival has removed the lease. It takes a request only if renewals are late."""
        if time.monotonic() - self._renewed_at > LEASE_SECONDS / 2:
            self._renew()
        return not self._is_lost

    def end(self) -> None:
        self._ended.set()
        with self._renewing, suppress(StoreError, OSError):  # What is left behind expires.
            self.path.remove()

    def _keep(self) -> None:
        while not self._ended.wait(LEASE_SECONDS / 5):
            with suppress(Exception):  # `is_held` tries again, and reports it.
                self._renew()

    def _renew(self) -> None:
        with self._renewing:
            if not self._ended.is_set() and not self._is_lost:
                started = time.monotonic()
                self._is_lost = not self.path.write_if(self._next_text(), lambda x: x is not None)
                self._renewed_at = started

    def _next_text(self) -> bytes:
        return f"{os.urandom(8).hex()} {self._note}".encode()


def _read(path: Location) -> bytes | None:
    with suppress(FileNotFoundError):
        return path.store.read(path.path, _LONGEST_LEASE_BYTES)
    return None


def _spans_in(lease: Location) -> list[tuple[int, int]]:
    found = re.findall(rb" (\d{1,9})-(\d{1,9})", _read(lease) or b"")
    return [(int(first), int(last)) for first, last in found]


def _overlap(ours: Iterable[tuple[int, int]], theirs: list[tuple[int, int]]) -> bool:
    return any(a <= last and first <= b for a, b in ours for first, last in theirs)


def _pauses() -> Iterator[float]:
    pause = _FIRST_PAUSE_SECONDS
    while True:
        pause = min(pause, LEASE_SECONDS / 10)
        yield pause * random.uniform(0.5, 1)
        pause *= 2
