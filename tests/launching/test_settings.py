"""What job.yaml gets beyond its degrees: how it loads, its batch, and its paths."""

import pytest

from stratckpt import StratckptError, StratckptWarning
from stratckpt.jobs import loading
from stratckpt.jobs.job import Job
from stratckpt.jobs.parallelism import Parallelism
from stratckpt.launching.settings import LaunchSettings
from stratckpt.risks import Risk, RiskError
from stratckpt.storage.location import locate
from tests.jobs.support import at, parsed, varied_text

OLD = Parallelism(dp=2, mp=4)
BATCH_OF_8 = {"runner_config.gradient_accumulation_steps": 4}
SAVER = {"type": "CheckpointMonitor", "save_checkpoint_steps": 9}


def settings(**given):
    usual = {"old": OLD, "new": OLD, "loading": loading.CHECKPOINT2, "load_path": "/new"}
    return LaunchSettings(**usual | {"resumes": True, "batch_size": 8, "samples": 800} | given)


def written(changes=(), name="qwen3_dp2_mp4", **given):
    changes = (BATCH_OF_8 if "pynative" not in name else {}) | dict(changes)
    template = Job.from_text(locate("job.yaml"), varied_text(name, changes))
    return Job.from_text(locate("/new/job.yaml"), settings(**given).job(template).text)


def test_the_saving_settings_of_a_checkpoint_block_move_to_the_callback():
    block = {"prefix": "p", "save_max": 2, "save_path": "/saves/checkpoint", "load_balanced": True}
    job = written({"checkpoint": block, "callbacks": [SAVER]}, loading=loading.SAFETENSORS_RANKS)
    moved = {"prefix": "p", "keep_checkpoint_max": 2, "directory": "/saves"}
    assert job.config.get("callbacks") == [SAVER | moved | {"checkpoint_format": "safetensors"}]
    assert (job.loading, job.load_path) == (loading.SAFETENSORS_RANKS, "/new")
    assert job.config.get("balanced_load") is True


def test_a_job_that_cuts_on_load_lists_every_parameter_and_spares_the_old_strategy():
    job = written({"parallel.strategy_ckpt_config": {}}, loading=loading.UNIFIED)
    assert job.config.get("parallel.strategy_ckpt_config.only_trainable_params") is False
    assert job.config.get("output_dir") == "./output_from_new"


@pytest.mark.parametrize("key", [loading.HEALTH_THRESHOLD, "use_checkpoint_health_monitor"])
def test_the_health_monitor_cannot_override_the_load_path(key):
    changes = {key: 1.0, "checkpoint": {"load_path": "/a", "no_load_optim": False}}
    before = Job.from_text(locate("job.yaml"), varied_text("qwen3_dp2_mp4", changes))
    assert before.load_path == "./output/checkpoint"
    with pytest.warns(StratckptWarning, match="health monitor"):
        assert written(changes).load_path == "/new"


def test_data_is_found_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("text.idx", "a.json", "1"):
        (tmp_path / name).touch()
    loader = {"config": {"data_path": ["1", "text"]}, "data_files": "*.json", "path": "json"}
    found = written({"train_dataset.data_loader": loader}).config.get("train_dataset.data_loader")
    paths = {"config": {"data_path": ["1", f"{tmp_path}/text"]}, "data_files": f"{tmp_path}/*.json"}
    assert found == loader | paths


def test_degrees_that_cannot_keep_the_batch_are_refused_with_the_ways_out():
    with pytest.raises(StratckptError, match="dp 6 cannot keep the global batch of 8") as refusal:
        written(new=Parallelism(dp=6, mp=4))
    for phrase in ("--dp 4 (16 devices) or --dp 8", "2 samples again", "--new-batch 6"):
        assert phrase in refusal.value.hint


def test_the_offered_batch_is_one_that_repeats_no_sample():
    with pytest.raises(StratckptError, match="another batch, --new-batch 10"):
        written(new=Parallelism(dp=2, mp=2, pp=2, chunks=((2, 2),)), new_batch=13)


def test_a_new_batch_rescales_the_schedule():
    schedule = {"warmup_steps": 10, "total_steps": 1000, "decay_steps": -1, "warmup_ratio": 0}
    job = written({"lr_schedule": schedule}, new_batch=16)
    assert job.batch_size(OLD) == 16
    assert job.config.get("lr_schedule") == schedule | {"warmup_steps": 5, "total_steps": 500}


def test_going_back_to_the_saved_batch_rescales_only_a_schedule_written_for_another():
    def total_steps(saved_job):
        doubled = {"runner_config.batch_size": 2, "lr_schedule.total_steps": 1000}
        job = written(doubled, new_batch=8, saved_job=saved_job, is_saved_job=False)
        return job.config.get("lr_schedule.total_steps")

    alike, longer = (written({"lr_schedule.total_steps": steps}) for steps in (1000, 2000))
    assert [total_steps(job) for job in (None, alike, longer)] == [1000, 1000, 2000]


def test_a_new_batch_says_what_it_repeats():
    with pytest.warns(StratckptWarning, match="accepted FIT007.*sample 792, though 800"):
        written(new=Parallelism(dp=6, mp=4), new_batch=12)


def test_a_stated_batch_is_honoured_only_at_the_very_next_sample():
    assert written({"runner_config.batch_size": 2}).batch_size(OLD) == 16
    with pytest.raises(RiskError, match=r"sample 792(.|\n)*--new-batch 8"):
        written({"runner_config.batch_size": 3})
    with pytest.raises(RiskError, match="sample 768"):
        written({"runner_config.batch_size": 2, "runner_config.sink_size": 4})


def test_the_trainers_rounding_is_foreseen():
    """It takes int(49 * (2 / 98)) steps, which in floats is 0."""
    with pytest.raises(RiskError, match="sample 0, though 98"):
        written({"runner_config.gradient_accumulation_steps": 49}, batch_size=2, samples=98)


def test_a_ramp_keeps_its_end():
    eager = Parallelism(dp=4, mp=2, pp=2, ep=2, opt_shard="full", trainer="pynative")
    changes = {"training.rampup_batch_size": [8, 8, 10_000]}
    assert written(changes, "pynative8", old=eager, new=eager).batch_size(eager) == 32


def test_streaming_data_cannot_follow_another_dp():
    streams, wider = {"train_dataset.data_loader.streaming": True}, Parallelism(dp=4, mp=4)
    written(streams)
    with pytest.raises(RiskError, match="streaming"):
        written(streams, new=wider)
    with pytest.warns(StratckptWarning, match="FIT007"):
        written(streams, new=wider, accepted=[Risk.LOST_DATA_POSITION])


def test_the_batch_of_a_job_that_ran_with_its_degrees_off_is_that_of_one_device():
    changes = {"use_parallel": False, "runner_config.batch_size": 8}
    assert written(changes, old=Parallelism()).batch_size(OLD) == 8


def test_a_skip_stays_only_in_a_job_written_for_the_new_launch():
    skips, fresh = {"data_skip_steps": 5}, {"resumes": False}
    assert written(skips, **fresh, is_saved_job=False).config.get("data_skip_steps") == 5
    assert written(skips, **fresh).config.get("data_skip_steps") is None
    assert written(skips, skipped_samples=16).config.get("data_skip_steps") == 102


def test_without_a_yaml_a_batch_is_advised_only_where_dp_is_known():
    def advised(knows_dp):
        narrower = settings(new=Parallelism(dp=1, mp=4))
        lines = narrower.key_lines(with_degrees=True, is_mcore=True, knows_dp=knows_dp)
        return at(parsed("\n".join(lines)), "runner_config.gradient_accumulation_steps")

    assert (advised(True), advised(False)) == (8, None)
