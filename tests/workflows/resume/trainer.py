"""A stand-in for MindFormers' trainers: it loads what a job names, trains, and saves as they do.

Every float of a save is that of a fixed model plus one number, its state. A step mixes the place in
the data into that number, so it shows both which save was loaded and which batches were read.
"""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml
from safetensors.numpy import load_file, save_file

import stratckpt
from stratckpt.jobs.job import Job
from stratckpt.storage.location import Location

BATCH = 8
MODEL = {
    "model_type": "qwen3",
    "num_hidden_layers": 1,
    "vocab_size": 8,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 2,
    "use_contiguous_weight_layout_attention": False,
}
_GRAPH = {
    "run_mode": "train",
    "use_legacy": False,
    "use_parallel": True,
    "output_dir": "output",
    "load_ckpt_format": "safetensors",
    "runner_config": {"batch_size": 1, "gradient_accumulation_steps": 4},
    "optimizer": {"type": "AdamW"},
    "lr_schedule": {"type": "CosineWithWarmUpLR", "learning_rate": 0.1, "total_steps": 1000},
    "parallel_config": {"data_parallel": 2, "model_parallel": 2},
    "parallel": {"parallel_mode": 1, "strategy_ckpt_config": {"only_trainable_params": False}},
    "callbacks": [{"type": "CheckpointMonitor", "checkpoint_format": "safetensors"}],
    "model": {"model_config": MODEL},
}
JOBS = {
    "ranks": _GRAPH,
    "checkpoint2": _GRAPH | {"checkpoint": {"prefix": "tiny"}},
    "pynative": {
        "checkpoint": {"save_path": "output"},
        "training": {"steps": 1000, "global_batch_size": BATCH},
        "optimizer": {"type": "AdamW"},
        "parallelism": {"tensor_parallel": 2, "sequence_parallel": True},
        "model": MODEL,
    },
}
_LAYOUT_SECTIONS = "parallel_config", "parallel", "parallelism", "runner_config", "training"


class State(NamedTuple):
    step: int = 0
    sample: int = 0
    """Where the data goes on."""
    value: float = 0

    def after(self, steps, batch=BATCH):
        state = self
        for _ in range(steps):
            value = (state.value * 3 + state.sample + 1) % 1009
            state = State(state.step + 1, state.sample + batch, value)
        return state

    def skipping(self, batches):
        return self._replace(sample=self.sample + batches * BATCH)


def write_job(kind, path="job.yaml", **sections):
    Path(path).write_text(yaml.safe_dump(JOBS[kind] | sections, sort_keys=False))
    return Path(path)


def read_yaml(path):
    return yaml.safe_load(Path(path).read_text())


@dataclass
class Launch:
    """One launch of a job. `cache` keeps the fixed model as each setting lays it out."""

    path: Path
    devices: int
    cache: Path

    def __post_init__(self):
        self.job = job = read_yaml(self.path)
        self.kind = "checkpoint2" if job.get("checkpoint") else "ranks"
        if "parallelism" in job:
            self.kind, self.batch = "pynative", job["training"]["global_batch_size"]
            self.saves = Path(job["checkpoint"]["save_path"])
        else:
            degrees, runner = job["parallel_config"], job["runner_config"]
            sizes = (degrees.get(f"{x}_parallel", 1) for x in ("data", "model", "context"))
            assert np.prod(list(sizes)) == self.devices
            count = runner.get("gradient_accumulation_steps", 1)
            self.batch = degrees["data_parallel"] * runner["batch_size"] * count
            self.saves = Path(job["output_dir"]) / "checkpoint"
        self.fixed = self._fixed_model()
        self.state = self._load()
        self.first_step = self.state.step

    def train(self, steps, *, poisoned=False, killed=False):
        """Train, and save once. Gives the state that was saved."""
        self.state = self.state.after(steps, self.batch)
        files = self._save_ranks() if self.kind == "ranks" else self._save_iteration()
        for path in files if poisoned else ():
            poison(path)
        if killed:
            files[-1].write_bytes(files[-1].read_bytes()[:-40])
        elif self.kind != "ranks":
            (self.saves / "latest_checkpointed_iteration.txt").write_text(str(self.state.step))
        return self.state

    def _fixed_model(self):
        sections = {key: self.job[key] for key in _LAYOUT_SECTIONS if key in self.job}
        name = re.sub(r"\D+", "_", f"{self.devices} {self.batch} {sections}")
        folder = self.cache / f"{self.kind}{name}"
        if not folder.exists():
            whole = whole_model(self.cache / "whole.safetensors", self.batch)
            job = write_job(self.kind, self.cache / "job.yaml", **sections)
            reading = stratckpt.Reading(fused_fixed=["*"])
            stratckpt.reshard(whole, folder, job, devices=self.devices, reading=reading)
        return folder

    def _load(self):
        job, block = self.job, self.job.get("checkpoint") or {}
        if not (path := block.get("load_path") or job.get("load_checkpoint")):
            return State(sample=(job.get("data_skip_steps") or 0) * self.batch)
        files, counters = (self._find_ranks if self.kind == "ranks" else self._find_iteration)(path)
        is_resumed = job["resume_training"] if self.kind == "ranks" else not block["no_load_optim"]
        [value] = {
            float(offset)
            for loaded, fixed in files
            for name, array in _floats(fixed).items()
            if is_resumed or not name.startswith("adam_")
            for offset in np.unique(_like(loaded[name], array) - array)
        }
        if not is_resumed:
            return State(value=value)
        step = int(counters["global_step"] * counters["global_batch_size"] / self.batch)
        if self.kind == "pynative":
            # The learning rate follows the optimizer's own count, which is loaded as it is.
            assert {x["global_step"].item() for x, _ in files if "global_step" in x} == {step}
            return State(step, counters["consumed_samples"], value)
        return State(step, (job.get("data_skip_steps") or step) * self.batch, value)

    def _find_ranks(self, path):
        folders = sorted(Path(path).glob("rank_*"), key=lambda x: int(x.name[5:]))
        assert len(folders) == self.devices
        files = []
        for rank, folder in enumerate(folders):
            name = self.job["resume_training"]
            if not isinstance(name, str):
                name = json.loads((folder / "meta.json").read_text())["last_ckpt_file"]
            [fixed] = (self.fixed / "checkpoint" / folder.name).glob("*.safetensors")
            files.append((load_file(folder / re.sub(r"rank_\d+", f"rank_{rank}", name)), fixed))
        return files, {name: x.item() for name, x in files[0][0].items() if x.size == 1}

    def _find_iteration(self, path):
        folder = Path(path)
        if (tracker := folder / "latest_checkpointed_iteration.txt").exists():
            folder /= f"iteration_{int(tracker.read_text()):08d}"
        files = []
        for fixed in self.fixed.glob("checkpoint/iteration_*/*.safetensors"):
            for found in folder.glob("*" + "-".join(fixed.name.split("-")[-3:])):
                files.append((load_file(found), fixed))
        assert len(files) >= self.devices
        return files, json.loads((folder / "common.json").read_text())

    def _counters(self):
        counts = dict.fromkeys(("epoch_num", "step_num", "global_step"), self.state.step)
        return counts | {"global_batch_size": self.batch}

    def _write(self, fixed, path):
        tensors = load_file(fixed)
        tensors |= {name: x + np.float32(self.state.value) for name, x in _floats(fixed).items()}
        counted = self._counters().items()
        tensors |= {name: np.full_like(tensors[name], n) for name, n in counted if name in tensors}
        path.parent.mkdir(parents=True, exist_ok=True)
        assert not path.exists(), "a save was written over"
        save_file(tensors, path, {"format": "ms"})
        return path

    def _save_ranks(self):
        if (self.fixed / "strategy").exists():
            shutil.copytree(
                self.fixed / "strategy", self.saves.parent / "strategy", dirs_exist_ok=True
            )
        step, files = self.state.step - self.first_step, []  # Each launch counts its files from 1.
        for rank in range(self.devices):
            [fixed] = self.fixed.glob(f"checkpoint/rank_{rank}/*.safetensors")
            path = self.saves / f"rank_{rank}" / f"tiny_rank_{rank}-1_{step}.safetensors"
            files.append(self._write(fixed, path))
            meta = {"last_epoch": 1, "last_step": step, "last_ckpt_file": path.name}
            path.with_name("meta.json").write_text(json.dumps(meta))
        return files

    def _save_iteration(self):
        [fixed] = self.fixed.glob("checkpoint/iteration_*")
        folder = self.saves / f"iteration_{self.state.step:08d}"
        files = [self._write(x, folder / x.name) for x in sorted(fixed.glob("*.safetensors"))]
        shutil.copy(fixed / "metadata.json", folder)
        common = json.loads((fixed / "common.json").read_text()) | self._counters()
        if self.kind == "pynative":
            common |= {"consumed_samples": self.state.sample, "step_num": 1000, "epoch_num": 1}
        (folder / "common.json").write_text(json.dumps(common))
        return files


def whole_model(path, batch=BATCH):
    """The fixed model in one file, with Adam's moments and the counters of step 1."""
    tensors, first = {}, 0
    model = Job.from_text(Location(), yaml.safe_dump(_GRAPH)).model
    for name, parameter in model.require_parameters().items():
        for prefix in ("", "adam_m.", "adam_v."):
            values = np.arange(first, first := first + np.prod(parameter.shape), dtype=np.float32)
            tensors[prefix + name] = values.reshape(parameter.shape)
    counters = {"epoch_num": 1, "step_num": 1, "global_batch_size": batch}
    tensors |= {name: np.array(count) for name, count in counters.items()}
    tensors |= {"global_step": np.array([1], np.int32), "loss_scale": np.array(1, np.float32)}
    save_file(tensors, path)
    return path


def poison(path):
    """Fill a tensor of this file with NaNs."""
    tensors = load_file(path)
    name = next(name for name in tensors if "linear_fc2" in name)
    tensors[name] = np.full_like(tensors[name], np.nan)
    save_file(tensors, path, {"format": "ms"})


def _floats(path):
    return {n: x for n, x in load_file(path).items() if x.dtype == np.float32 and x.ndim}


def _like(loaded, wanted):
    assert loaded.shape == wanted.shape
    return loaded
