"""`reshard JOB -o FILE.yaml`."""

import pytest

from tests.jobs.support import at, parsed, varied, yaml_of
from tests.support import EXAMPLES, cli, fails

MOE, QWEN = EXAMPLES / "qwen3_moe" / "job.yaml", "qwen3_dp2_mp2_pp2_v2_opt"
DP, STEPS = "parallel_config.data_parallel", "runner_config.gradient_accumulation_steps"


@pytest.mark.parametrize(
    ("job", "flags", "expected"),
    [
        (MOE, "--dp 4", {DP: 4, STEPS: 12, "parallel.dataset_strategy": [[4, 1]] * 4}),
        (MOE, "--devices 16", {DP: 4, STEPS: 12}),
        (MOE, "--dp 10 --new-batch 50", {DP: 10, STEPS: 5}),
        (yaml_of(QWEN), "--trainer pynative --pp 1", {"parallelism.tensor_parallel": 2}),
        (yaml_of(QWEN), "--trainer pynative", {"parallelism.pipeline_parallel": 1}),
        (yaml_of("pynative8"), "--mp 4", {"parallelism.tensor_parallel": 4}),
        (yaml_of("pynative8"), "--trainer graph --devices 8", {DP: 2}),
        (yaml_of("pynative16"), "--mp 2", {"parallelism.data_parallel_shard": 8}),
    ],
)
def test_the_new_job_is_valid_and_loads_nothing(job, flags, expected, tmp_path):
    new = tmp_path / "new.yaml"
    cli("reshard", job, "-o", new, *flags.split())
    values = parsed(new.read_text())
    assert {key: at(values, key) for key in expected} == expected
    assert not values.get("load_checkpoint") and not at(values, "checkpoint.load_path")
    assert list(tmp_path.iterdir()) == [new]
    cli("validate", new)


def test_comments_stay(tmp_path):
    cli("reshard", MOE, "-o", tmp_path / "new.yaml", "--dp", 4)
    assert "&dp 4  # one replica on each node" in (tmp_path / "new.yaml").read_text()


@pytest.mark.parametrize(
    ("job", "flags", "saying"),
    [
        (MOE, "", "there is no target"),
        (MOE, "--dp 10", "cannot keep the global batch of 48"),
        (MOE, "--mp 3", "3"),
        (yaml_of(QWEN), "--trainer pynative --pp 2", "pipeline_parallel"),
        (yaml_of("pynative8"), "--trainer graph", "--devices N"),
    ],
)
def test_refusals(job, flags, saying, tmp_path):
    fails("reshard", job, "-o", tmp_path / "new.yaml", *flags.split(), saying=saying)
    assert not list(tmp_path.iterdir())


def test_weights_that_the_new_job_could_not_load_are_refused(tmp_path):
    job = varied("qwen3_dp2_mp4", tmp_path / "job.yaml", {"load_checkpoint": "base"})
    command = "reshard", job, "-o", tmp_path / "new.yaml", "--mp", 2
    fails(*command, saying=["load_checkpoint", "stratckpt reshard base"])
    varied("qwen3_dp2_mp4", job, {"load_checkpoint": "base", "auto_trans_ckpt": True})
    cli(*command)
    fails(*command, saying="--force")
    fails("reshard", job, "-o", job, "--mp", 2, "--force", saying="the output is the source")
