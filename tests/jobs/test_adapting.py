"""The same job under other degrees."""

from dataclasses import replace

import pytest

from stratckpt.jobs import recompute
from stratckpt.jobs.adapting import adapt
from stratckpt.jobs.batch import GlobalBatch
from stratckpt.jobs.constraints import Counts, with_fitting_shards
from stratckpt.jobs.job import Job
from stratckpt.jobs.parallelism import Parallelism, even_chunks
from stratckpt.jobs.rules import broken_rules
from stratckpt.storage.location import locate
from tests.jobs.support import at, parsed, varied_text

DENSE, STAGED, MOE = "qwen3_dp2_mp4", "qwen3_dp2_mp2_pp2_v2_opt", "moe_dp8_ep8"
MODEL, DEGREES = "model.model_config", "parallel_config"
SCHEDULER = "parallel.pipeline_config.pipeline_scheduler"
SIZE = "parallel.parallel_optimizer_config.optimizer_weight_shard_size"
ACCUMULATION = "runner_config.gradient_accumulation_steps"
RECOMPUTE, RAMP = "recompute_config.recompute", "training.rampup_batch_size"
LISTED = "parallelism.pipeline_parallel_layers_per_stage"


def job_of(name, changes):
    return Job.from_text(locate("job.yaml"), varied_text(name, changes))


def degrees(layers=4, **given):
    new = Parallelism(**given)
    return replace(new, chunks=even_chunks(layers, new.pp, new.interleave))


def eager(**given):
    return degrees(2, trainer="pynative", opt_shard="full", **given)


def moved(name, changes, new, **more):
    """The values in the adapted job's text, which must break no rule."""
    text = adapt(job_of(name, changes), new, **more).require().text
    assert not list(broken_rules(Job.from_text(locate("job.yaml"), text), new.devices))
    return parsed(text)


@pytest.mark.parametrize(
    ("name", "changes", "new", "expected"),
    [
        (
            DENSE,
            {f"{DEGREES}.use_seq_parallel": True},
            degrees(dp=2),
            {f"{DEGREES}.use_seq_parallel": False},
        ),
        (
            MOE,
            {},
            degrees(dp=4, mp=2, ep=4),
            {f"{DEGREES}.use_seq_parallel": True, ACCUMULATION: 2},
        ),
        (DENSE, {}, degrees(mp=2, pp=2, interleave=2), {SCHEDULER: "1f1b"}),
        (STAGED, {SCHEDULER: "seqpipe"}, degrees(dp=4), {SCHEDULER: "1f1b"}),
        (STAGED, {SCHEDULER: "seqpipe"}, degrees(pp=4), {SCHEDULER: "seqpipe"}),
        (STAGED, {SIZE: 8}, degrees(dp=4, opt_shard=8), {SIZE: -1}),
        (STAGED, {RECOMPUTE: [[1, 1], [0, 0]]}, degrees(dp=4), {RECOMPUTE: [2]}),
        (DENSE, {RECOMPUTE: [3]}, degrees(mp=2, pp=2), {RECOMPUTE: [2, 1]}),
        (DENSE, {RECOMPUTE: [[1, 1]]}, degrees(dp=2), {RECOMPUTE: True}),
        (
            DENSE,
            {
                "runner_config.sink_mode": False,
                "runner_config.sink_size": 9,
                "load_checkpoint": "a",
            },
            degrees(dp=2),
            {"runner_config.sink_mode": True, "runner_config.sink_size": 1},
        ),
        (
            MOE,
            {f"{MODEL}.moe_token_dispatcher_type": "alltoall_deredundency"},
            degrees(dp=4, ep=4),
            {f"{MODEL}.moe_token_dispatcher_type": "alltoall"},
        ),
        (
            DENSE,
            {"runner_wrapper": {"type": "MFTrainOneStepCell"}},
            degrees(mp=4),
            {"runner_wrapper.use_clip_grad": False, ACCUMULATION: 2},
        ),
        (
            STAGED,
            {"runner_wrapper": {"type": "MFTrainOneStepCell"}},
            degrees(dp=4),
            {"runner_wrapper.use_clip_grad": True, f"{DEGREES}.micro_batch_num": 1},
        ),
        (
            MOE,
            {"callbacks": [{"type": "TopkBiasBalanceCallback"}]},
            degrees(dp=2),
            {"callbacks": [{"type": "TopkBiasBalanceCallback", "gradient_accumulation_steps": 4}]},
        ),
        ("pynative16", {LISTED: None}, eager(dp=4, pp=2), {LISTED: "auto"}),
        ("pynative16", {}, eager(dp=4, mp=2), {"parallelism.sequence_parallel": True}),
        ("pynative16", {}, eager(dp=4, cp=2), {"model.use_attn_mask_compression": True}),
        (
            "pynative8",
            {RAMP: [8, 8, 100], "training.local_batch_size": 4},
            eager(dp=4),
            {"training.local_batch_size": 2, "training.global_batch_size": 32, RAMP: [8, 8, 100]},
        ),
    ],
)
def test_what_follows_from_new_degrees(name, changes, new, expected):
    values = moved(name, changes, new)
    assert {key: at(values, key) for key in expected} == expected


def test_a_legacy_job_stays_plainly_data_parallel_while_it_can():
    legacy = {"use_legacy": True, MODEL: {"type": "LlamaConfig", "num_layers": 4}}
    legacy |= {DEGREES: {"data_parallel": 4}, "runner_config.batch_size": 2}
    legacy |= {"parallel": {"parallel_mode": 0, "gradients_mean": True}}
    assert moved(DENSE, legacy, degrees(dp=8))["parallel"] == legacy["parallel"]
    accumulating = moved(DENSE, legacy, degrees(dp=2))
    assert accumulating["parallel"] == {"parallel_mode": 1, "gradients_mean": False}


@pytest.mark.parametrize(
    "new", [degrees(dp=2), degrees(mp=2, pp=2), degrees(), degrees(dp=2, cp=4)]
)
@pytest.mark.parametrize("is_full_batch", [False, True])
def test_a_scaled_learning_rate_stays(new, is_full_batch):
    def rate(values):
        """As the trainer scales it: by the devices, and the batch that each reads."""
        names = "data_parallel", "model_parallel", "context_parallel", "pipeline_stage"
        dp, mp, cp, pp = (values[DEGREES].get(name, 1) for name in names)
        count = at(values, f"{DEGREES}.micro_batch_num" if pp > 1 else ACCUMULATION) or 1
        batch = values["runner_config"]["batch_size"] * count * (dp if is_full_batch else 1)
        return dp * mp * cp * pp * batch / values.get("lr_scale_factor", 256)

    changes = {"lr_scale": True} | ({"parallel": {"full_batch": True}} if is_full_batch else {})
    assert rate(moved(DENSE, changes, new)) == rate(parsed(varied_text(DENSE, changes)))


@pytest.mark.parametrize(
    ("name", "changes", "new", "phrase"),
    [
        (DENSE, {}, degrees(dp=4), "dp 4 cannot keep the global batch of 2"),
        (DENSE, {}, degrees(dp=2, pp=2), "dp 2 and pp 2 cannot keep"),
        (DENSE, {}, degrees(mp=8), "4 KV heads"),
        (DENSE, {"runner_config.batch_size": 3}, degrees(dp=3), "not 3"),
        ("pynative8", {RAMP: [8, 4, 100]}, eager(dp=8), "through a batch of 12"),
    ],
)
def test_obstacles(name, changes, new, phrase):
    [obstacle] = adapt(job_of(name, changes), new).obstacles
    assert phrase in obstacle.message and obstacle.line


def test_sizes_that_the_yaml_omits_can_be_given():
    job = job_of(DENSE, {MODEL: {"model_type": "other"}})
    assert not adapt(job, Parallelism(mp=8)).obstacles
    assert adapt(job, Parallelism(mp=8), counts=Counts(heads=4)).obstacles


def test_micro_batches_shrink_to_reach_the_very_next_sample():
    values = moved("pynative8", {"training.local_batch_size": 8}, eager(dp=4), samples=40)
    assert values["training"]["local_batch_size"] == 2


@pytest.mark.parametrize(
    ("old", "size", "new", "expected"),
    [
        (GlobalBatch(8, 2, 3), 48, Parallelism(dp=6), GlobalBatch(6, 2, 4)),
        (GlobalBatch(2, 4), 8, Parallelism(dp=2, pp=4), GlobalBatch(2, 1, 4)),
        (GlobalBatch(2, 4), 8, Parallelism(dp=2, pp=2, folds_back=True), GlobalBatch(2, 1, 4)),
        (GlobalBatch(8), 8, Parallelism(), GlobalBatch(1, 8)),
        (GlobalBatch(4, 1, 2, copies=2), 16, Parallelism(dp=2), GlobalBatch(2, 1, 4, copies=2)),
        (GlobalBatch(4, 1, 2, copies=2), 16, Parallelism(dp=16), GlobalBatch(16)),
        (GlobalBatch(8), 16, Parallelism(dp=6), None),
        (GlobalBatch(8), 8, Parallelism(dp=8, pp=2), None),
    ],
)
def test_dealing_a_batch(old, size, new, expected):
    assert old.dealt(size, new) == expected


@pytest.mark.parametrize(
    ("new", "uses_muon", "size"),
    [
        (Parallelism(dp=2, mp=2, opt_shard=4), False, 4),
        (Parallelism(dp=2, mp=2, opt_shard=4), True, 2),
        (Parallelism(mp=2, opt_shard=2), True, "off"),
        (Parallelism(dp=6, opt_shard="full"), True, 2),
        (Parallelism(dp=10, opt_shard=3, trainer="pynative"), False, 2),
    ],
)
def test_the_shards_that_fit(new, uses_muon, size):
    assert with_fitting_shards(new, Counts(experts=4), uses_muon=uses_muon).opt_shard == size


def test_recomputed_layers_keep_their_places_when_the_pipeline_folds_back():
    flat = degrees(8, pp=2, interleave=2)
    assert recompute.redealt([3, 0], flat, replace(flat, folds_back=True)) == [[2, 0], [0, 1]]
