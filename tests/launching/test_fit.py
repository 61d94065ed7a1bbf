"""`reshard`, `diff` and `validate --resumes` agree on whether a job takes up a save."""

import shutil

import pytest

from tests import naive
from tests.jobs.support import SAVES, varied, yaml_of
from tests.support import cli, fails, report

GRAPH, PYNATIVE = SAVES["graph"], SAVES["pynative8"]
MODEL = "model.model_config"
LOADER = "train_dataset.data_loader"
RESUMING = {
    "graph": {
        "checkpoint": {"load_path": str(GRAPH / "checkpoint"), "no_load_optim": False},
        "load_ckpt_format": "safetensors",
    },
    "pynative8": {"checkpoint.load_path": str(PYNATIVE / "checkpoint")},
}


@pytest.fixture
def job(tmp_path):
    """A sample's job, made to resume from the sample, with some keys changed."""

    def made(changes, name="graph", file="new.yaml"):
        return varied(name, tmp_path / file, RESUMING[name] | changes)

    return made


def errors(path, run=GRAPH, *options):
    found = cli("validate", path, "--resumes", run, *options, "--format", "json", code=None)
    codes = {one["code"] for one in found.json["findings"] if one["severity"] == "error"}
    assert found.code == bool(codes)
    return codes


@pytest.mark.parametrize(
    ("changes", "code", "named"),
    [
        ({f"{MODEL}.num_nextn_predict_layers": 0}, "FIT002", "mtp.layers"),
        ({f"{MODEL}.n_shared_experts": 0}, "FIT002", "shared_experts"),
        ({f"{MODEL}.num_experts_per_tok": 1}, "FIT003", "num_experts_per_tok 1, not 2"),
        ({f"{MODEL}.rope_theta": 500000.0}, "FIT003", "rope_theta"),
        ({f"{MODEL}.routed_scaling_factor": 2.5}, "FIT003", "routed_scaling_factor"),
        ({f"{MODEL}.params_dtype": "bfloat16"}, "FIT003", "would round"),
        ({"optimizer.type": "PmaAdamW"}, "FIT004", "pma_weight_ema"),
    ],
)
def test_a_job_for_other_training_is_refused_until_accepted(changes, code, named, job, tmp_path):
    path, out = job(changes), tmp_path / "out"
    fails("reshard", GRAPH, "--to", path, "-o", out, saying=[named, f"--accept {code}"])
    assert not out.exists()
    assert report("diff", "diff", GRAPH, path, code=1)["verdict"] == "incompatible"
    assert code in errors(path)
    accepted = cli("reshard", GRAPH, "--to", path, "--accept", code, "--dry-run")
    assert f"accepted {code}" in accepted.said


def test_a_job_with_weights_that_the_save_lacks_is_refused(job):
    words = "reshard", GRAPH, "--exclude", "mtp.*", "--to", job({}), "--dry-run"
    fails(*words, saying=["mtp.layers.0", "--accept FIT001"])
    cli(*words, "--accept", "FIT001", "--no-optimizer")


def test_a_job_of_other_shapes_cannot_be_accepted(job):
    path = job({f"{MODEL}.intermediate_size": 32})
    said = fails("reshard", GRAPH, "--to", path, "--dry-run", saying="another model").said
    assert "--accept" not in said
    assert errors(path) == {"FIT009"}
    fails("reshard", GRAPH, "--to", path, "--accept", "FIT009", saying="FIT001, FIT002")


def test_two_yamls_are_compared_as_models(job):
    path = job({f"{MODEL}.num_experts_per_tok": 1})
    assert "num_experts_per_tok" in cli("diff", yaml_of("graph"), path, code=1).said
    assert "loads as it is" in cli("diff", yaml_of("graph"), job({"seed": 7})).out


def test_what_the_other_trainers_job_drops_is_found_too(job):
    path = job({"model.num_nextn_predict_layers": 0}, "pynative8")
    assert "no place for" in cli("diff", GRAPH, path, code=1).said
    assert "needs a reshard" in cli("diff", GRAPH, job({}, "pynative8"), code=1).out


@pytest.mark.parametrize(
    ("changes", "codes"),
    [
        ({}, []),
        ({"parallel_config.expert_parallel": 4}, []),
        ({f"{MODEL}.seq_length": 16}, []),
        ({"lr_schedule.total_steps": 100_000}, []),
        ({"lr_schedule.total_steps": 100}, ["FIT014"]),
        ({"checkpoint.no_load_optim": True}, ["FIT013"]),
        ({"checkpoint.load_path": ""}, ["FIT013"]),
        ({"checkpoint.load_path": str(PYNATIVE / "checkpoint")}, ["FIT013"]),
        ({"checkpoint": None, "load_checkpoint": str(GRAPH), "resume_training": True}, ["FIT013"]),
        ({"runner_config.batch_size": 3}, ["FIT006"]),
        ({"optimizer.weight_decay": 0.1}, ["FIT006"]),
        ({"optimizer.use_fused": True}, ["FIT010", "JOB032"]),
        ({f"{MODEL}.use_interleaved_weight_layout_mlp": False}, ["FIT011"]),
    ],
)
def test_validate_says_whether_a_job_goes_on_from_a_save(changes, codes, job):
    assert sorted(errors(job(changes))) == codes


def test_a_pynative_job_must_have_steps_left(job):
    assert not errors(job({}, "pynative8"), PYNATIVE)
    assert errors(job({"training.steps": 100}, "pynative8"), PYNATIVE) == {"FIT014"}


def test_other_data_is_another_place_in_it(job, tmp_path):
    def loader(seed):
        return {LOADER: {"type": "BlendedMegatronDatasetDataLoader", "config": {"seed": seed}}}

    saved, new = job(loader(1), file="old.yaml"), job(loader(2))
    assert errors(new, GRAPH, "--config", saved) == {"FIT007"}
    fails("reshard", GRAPH, "--config", saved, "--to", new, "--dry-run", saying="config.seed")
    cli("reshard", GRAPH, "--config", saved, "--to", new, "--no-optimizer", "--dry-run")


@pytest.mark.parametrize("form", ["checkpoint2", "safetensors", "ckpt", "unified"])
def test_every_job_that_reshard_writes_resumes(form, tmp_path):
    out = tmp_path / "out"
    cli("reshard", GRAPH, "--mp", 1, "--pp", 1, "--dp", 4, "--as", form, "-o", out)
    assert not errors(out / "job.yaml", out)


def test_rank_folders_need_their_own_degrees_or_a_job_that_reshards(tmp_path):
    out = tmp_path / "out"
    cli("reshard", GRAPH, "--as", "safetensors", "-o", out)
    text = (out / "job.yaml").read_text().replace("expert_parallel: 2", "expert_parallel: 4")
    (path := tmp_path / "new.yaml").write_text(text)
    assert errors(path, out) == {"FIT012"}
    path.write_text(text.replace("auto_trans_ckpt: False", "auto_trans_ckpt: True"))
    assert not errors(path, out)


def test_without_evidence_no_command_says_that_a_job_fits(job, tmp_path):
    run = tmp_path / "run"
    shutil.copytree(GRAPH / "checkpoint", run / "checkpoint")
    path = job({"checkpoint.load_path": str(run / "checkpoint")})
    assert errors(path, run) == {"FIT015"}
    assert report("diff", "diff", run, path, code=1)["verdict"] == "unknown"
    fails("reshard", run, "--to", path, "--dry-run", saying="--fused-fixed '*'")
    assert not errors(path, run, "--config", yaml_of("graph"))


def test_a_nan_is_not_resumed_from_until_accepted(tmp_path):
    saved, name = naive.load(GRAPH / "full.safetensors"), "adam_v.output_layer.weight"
    spoilt = saved[name]._replace(data=saved[name].data[:-4] + b"\xff" * 4)
    naive.save(source := tmp_path / "whole.safetensors", saved | {name: spoilt})
    words = "reshard", source, "--to", yaml_of("graph"), "--fused-fixed", "*", "--as", "ckpt"
    fails(*words, "-o", tmp_path / "out", saying=[name, "--accept DAT005"])
    assert not (tmp_path / "out/job.yaml").exists()
    cli(*words, "-o", tmp_path / "out", "--accept", "not-finite")
