"""Whatever befalls a run, the next launch has the newest sound save's values and position."""

import os
import shutil
import signal
from itertools import count
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests import saboteur
from tests.support import cli
from tests.workflows.resume.trainer import JOBS, State, write_job

_LIVES = int(os.environ.get("STRATCKPT_LIVES", "2"))
_EVENTS = st.lists(
    st.fixed_dictionaries(
        {
            "devices": st.sampled_from([1, 2, 4, 4, 8]),
            "rollback": st.none() | st.none() | st.integers(0, 5),
            "skip": st.sampled_from([None, None, None, 0, 1, 3]),
            "saves": st.sampled_from([1, 2, 0]),
            "end": st.sampled_from(["preempted", "killed in a save", "diverged", "resume killed"]),
            "prune": st.sampled_from([None, None, 1, 2]),
        }
    ),
    min_size=3,
    max_size=7,
)


class Life:
    """What a run should hold: the sound saves on its line, and the skip made at each."""

    def __init__(self):
        self.saves, self.skips = [], {}

    def start(self, event):
        """The options to restart with, and the state that the launch must then have."""
        options = []
        if self.saves and event["rollback"] is not None:
            del self.saves[event["rollback"] % len(self.saves) + 1 :]
            options += ["--step", self.saves[-1].step]
        if not self.saves:
            return options, State()
        if event["skip"] is not None:
            self.skips[self.saves[-1]] = event["skip"]
            options += ["--skip-batches", event["skip"]]
        return options, self.saves[-1].skipping(self.skips.get(self.saves[-1], 0))

    def saved(self, state):
        self.skips.pop(state, None)  # A rollback may lead to the same state again.
        self.saves.append(state)

    def pruned(self):
        steps = cli("show", "output", "--steps", "--format", "json", code=None).json["steps"]
        left = {x["global_step"] for x in steps if x["whole"] and not x["abandoned"]}
        assert self.saves[-1].step in left
        self.saves = [save for save in self.saves if save.step in left]


def files():
    return {path: path.read_bytes() for path in Path("output").rglob("*") if path.is_file()}


@pytest.mark.parametrize("kind", JOBS)
@settings(max_examples=_LIVES, phases=[Phase.generate])  # Shrinking takes many minutes.
@given(events=_EVENTS)
def test_every_launch_goes_on_from_the_newest_sound_save(kind, events, restart, tmp_path_factory):
    os.chdir(tmp_path_factory.mktemp("life"))
    write_job(kind)
    life = Life()
    for event in events:
        devices, before = event["devices"], files()
        options, expected = life.start(event)
        launch = restart(devices, *options)
        assert before.items() <= files().items()
        if event["end"] == "resume killed" and Path(launch.path) not in map(Path.resolve, before):
            Path(launch.path).with_name("launch.json").unlink()  # The last thing that it writes.
            launch = restart(devices, *options)
        assert launch.state == expected
        assert restart(devices).path == launch.path
        for _ in range(event["saves"]):
            life.saved(launch.train(2))
        if event["end"] == "killed in a save":
            launch.train(1, killed=True)
        elif event["end"] == "diverged" and life.saves:
            launch.train(1, poisoned=True)
        if event["prune"] and life.saves:
            cli("prune", "output", "--keep-last", event["prune"], "--yes")
            life.pruned()
    assert restart(4).state == life.start({"rollback": None, "skip": None})[1]


def test_a_kill_at_any_moment_leaves_the_next_command_its_way(restart, tmp_path):
    write_job("ranks", output_dir=str(tmp_path / "output"))
    saved = restart(4).train(2)
    line = "resume", tmp_path / "job.yaml", "--devices", 2
    for turn, moment in enumerate(count(1, max(40 // _LIVES, 1))):
        process = saboteur.start(line, tmp_path / "log", saboteur.kill, moment)
        if (code := saboteur.exit_code(process)) == 0:
            break
        assert code == -signal.SIGKILL
        assert restart([2, 8, 4][turn % 3]).state == saved
        for folder in sorted(Path("output").glob("launch_*"))[1:]:
            shutil.rmtree(folder)
    assert turn
