"""Whichever request of a reshard fails, and however, nothing is lost and nothing is left.

STRATCKPT_EVERY_CALL=1 tries every kind of failure at every request, and not at a spread of them.
"""

import itertools
import os
import threading

import numpy as np
import pytest

import stratckpt
from stratckpt.errors import StratckptError
from stratckpt.storage import leases
from tests import naive
from tests.storage.memory import broken, refusal

EXHAUSTIVE = bool(os.environ.get("STRATCKPT_EVERY_CALL"))


class Failure:
    """One of these meets request number `moment`:

    dropped, unheard   it is not carried out, or its answer is lost; the next attempt works
    empty              it gets a 200 without a result, and is not carried out
    killed, done       no request works from then on; this one is not carried out, or is
    late               as killed, but the service carries it out during the next command
    """

    def __init__(self, kind, moment):
        self.kind, self.moment, self.has_struck, self.pending = kind, moment, False, None
        self._numbers, self._turn = itertools.count(), threading.Lock()

    def __call__(self, operation, arguments, carry_out):
        with self._turn:
            number = next(self._numbers)
        if number != self.moment:
            if number > self.moment and self.kind in ("killed", "done", "late"):
                raise broken()
            return carry_out()
        self.has_struck = True
        if self.kind == "empty":
            if operation in ("get_object", "head_object"):
                raise refusal(500, "InternalError")
            return {}
        if self.kind in ("unheard", "done"):
            _quietly(carry_out)
        self.pending = carry_out if self.kind == "late" else None
        raise broken()


def _quietly(carry_out):
    with pytest.raises(Exception):  # noqa: B017
        carry_out()
        raise StopIteration


def after(count, pending):
    """Carries out `pending` just before request number `count`."""
    numbers = itertools.count()

    def meddle(operation, arguments, carry_out):
        if pending and next(numbers) == count:
            _quietly(pending)
        return carry_out()

    return meddle


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    def source(start):
        tensors = {"w": naive.counting(4, 4, start=start), "step_num": np.array(10)}
        return naive.save_run(
            tmp_path_factory.mktemp("run"), tensors, {"w": naive.Cut((2,), (0, -1))}
        )

    return source(0), source(100)


@pytest.mark.parametrize("replacing", [False, True])
@pytest.mark.parametrize(
    ("kind", "stride"),
    [("done", 2), ("killed", 7), ("late", 7), ("dropped", 11), ("unheard", 3), ("empty", 3)],
)
def test_a_failure_at_any_request(memory, sources, monkeypatch, kind, stride, replacing):
    def reshard(source=sources[0]):
        stratckpt.reshard(source, f"{memory.url}/out", form="ckpt", force=replacing, jobs=1)

    def visible():
        return {k: v for k, v in memory.snapshot("out").items() if not k.startswith(".")}

    reshard()
    whole, memory.objects = memory.snapshot("out"), {}
    if replacing:
        reshard(sources[1])
    before, old = dict(memory.objects), memory.snapshot("out")
    for moment in itertools.count(0, 1 if EXHAUSTIVE else stride * (3 if replacing else 1)):
        memory.objects, memory.uploads = dict(before), {}
        memory.meddle = failure = Failure(kind, moment)
        monkeypatch.setattr(leases, "LEASE_SECONDS", 60)
        try:
            reshard()
        except StratckptError:
            assert kind in ("killed", "done", "late", "empty"), moment
            memory.behave()
            assert visible().items() <= whole.items() or visible().items() <= old.items(), moment
            if visible() not in (whole, old):
                with pytest.raises(StratckptError):
                    stratckpt.open(f"{memory.url}/out")
            if visible() != whole or ".stratckpt/job.json" in memory.snapshot("out"):
                monkeypatch.setattr(leases, "LEASE_SECONDS", 0.02)
                memory.meddle, was_whole = after(moment % 40, failure.pending), visible() == whole
                try:
                    reshard()
                except StratckptError as error:  # The late request was the one that finishes it.
                    assert failure.pending and was_whole and "exists" in error.message, moment
                assert kind in ("late", "empty") or memory.snapshot("out") == whole, moment
        assert visible() == whole, moment
        assert kind in ("late", "empty") or not memory.uploads, moment
        memory.behave()
        assert stratckpt.validate(f"{memory.url}/out", deep=True, select=["RUN"]).ok, moment
        if not failure.has_struck:
            assert moment > 50
            return
