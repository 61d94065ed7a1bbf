"""Memory follows the budget, and open files the limit, whatever the model's size."""

import resource
import subprocess

from benchmarks.llama import Llama
from benchmarks.memory import peaks
from tests import naive
from tests.naive import Cut, noise
from tests.support import PROGRAM


def test_tensors_far_larger_than_the_budget_cost_no_memory(tmp_path):
    def peaks_with(vocabulary):
        model = Llama(2, 4, layers=2, hidden=64, ffn=64, vocabulary=vocabulary)
        return peaks(model, tmp_path / str(vocabulary), "--memory", "1M")[1]

    small, large = peaks_with(64), peaks_with(1 << 17)  # The second has six tensors of 32 MiB.
    assert {
        name: large[name] - small[name] for name in small if large[name] > small[name] + 12
    } == {}


def test_1024_ranks_need_few_open_files(tmp_path):
    tensors = {"w": noise(1024, 4), "bias": noise(8, seed=1)}
    before = {"w": Cut((256, 4), (1, 0)), "bias": Cut((256, 4), (-1,))}
    after = {"w": Cut((512, 2), (0, -1), opt=-1), "bias": Cut((512, 2), (0,))}
    source = naive.save_run(tmp_path / "source", tensors, before)
    target = naive.save_strategy(tmp_path / "target.ckpt", after)
    for arguments in (
        ["reshard", source, "--to", target, "-o", tmp_path / "out", "--jobs", "8"],
        ["diff", "--values", source, tmp_path / "out"],
        ["merge", "--weights", tmp_path / "out", "-o", tmp_path / "whole.ckpt"],
    ):
        subprocess.run(
            [*PROGRAM, *arguments],
            check=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)),
        )
    assert naive.load(tmp_path / "whole.ckpt")["w"].data == tensors["w"].tobytes()
    last = naive.load(naive.rank_file(tmp_path / "out", 1023))
    assert last["w"].data == tensors["w"][-1].tobytes()
