"""The keys to set by hand, where there is no YAML to make a job.yaml from."""

from dataclasses import dataclass, field
from typing import Any

from stratckpt.jobs import keys
from stratckpt.jobs.batch import batch_settings, fewest_micro_batches
from stratckpt.jobs.constraints import Counts
from stratckpt.jobs.degrees import degree_settings
from stratckpt.jobs.loading import Loading, launch_keys, loading_keys
from stratckpt.jobs.parallelism import Parallelism
from stratckpt.jobs.yaml_values import block_lines, with_value
from stratckpt.launching.batching import BatchChoice

_DATA_COLUMNS = 4
"""Megatron data has that many, unless it makes an attention mask."""


@dataclass
class KeyLines:
    """Keys that suit any job of the model, each with a remark if it needs one."""

    old: Parallelism
    new: Parallelism
    counts: Counts
    _values: keys.Keys = field(default_factory=dict)
    _remarks: dict[str, str] = field(default_factory=dict)

    def add(self, key: str, value: object, remark: str = "") -> None:
        self._values[key] = value
        if remark:
            self._remarks[key] = remark

    def add_loading(self, loading: Loading, path: str, *, resumes: bool) -> None:
        self._values |= loading_keys(loading, self.new.trainer, path, None, resumes=resumes)
        self._remarks[keys.CHECKPOINT] = "a checkpoint: block would override these keys"

    def add_degrees(self, loading: Loading, *, is_mcore: bool) -> None:
        """Add the degrees, without the defaults that the old job is known to have had too."""
        old, new, own = self.old, self.new, keys.KEYS[self.new.trainer]
        shown = {key for key, _, is_default in degree_settings(old) if not is_default}
        shown |= {own[name] for name in ("dp", "mp", "pp", "cp") if name in own}
        shown |= {keys.SHARDS_OPTIMIZER, keys.SHARDING_THRESHOLD}
        for key, value, is_default in degree_settings(new):
            if not is_default or self._is_old_unknown or key in shown:
                self.add(key, value)
        if new.mp > 1 and (self.counts.experts or new.ep > 1 or new.trainer == "pynative"):
            self.add(own["sequence_parallel"], True)
        if new.trainer == "pynative":
            return
        self._values |= launch_keys(new, loading)
        if is_mcore and new.mp == 1 and (old.mp > 1 or self._is_old_unknown):
            self.add(own["sequence_parallel"], False)
        if new.interleave > 1 and not new.folds_back:
            self.add(own["scheduler"], "1f1b", "or the job's own")
        if is_mcore and (new.dp != old.dp or self._is_old_unknown):
            self.add(keys.DATASET_STRATEGY, [[new.dp, 1]] * _DATA_COLUMNS, "a row for each column")

    def add_batch(self, choice: BatchChoice, *, knows_dp: bool = True) -> None:
        """Add the keys that keep the batch, where the degrees would change it."""
        old, new = self.old, self.new
        if (new.dp, new.pp) == (old.dp, old.pp) and not choice.asked:
            return
        if knows_dp and (batch := choice.without_job(self.counts)):
            for key, value, _ in batch_settings(batch, new):
                if key != keys.BATCH_COPIES:
                    self.add(key, value)
            remark = f"for a global batch of {batch.size}"
            self._remarks[keys.KEYS[new.trainer]["micro_size"]] = remark
        elif new.trainer == "graph" and new.pp > 1:
            remark = "or more, to keep the global batch"
            self.add(keys.MICRO_BATCHES, fewest_micro_batches(new), remark)

    def spelled(self) -> list[str]:
        nested: dict[str, Any] = {}
        for key, value in self._values.items():
            nested = with_value(nested, tuple(key.split(".")), value)
        ends = {f"{k.rpartition('.')[2]}: ": f"  # {text}" for k, text in self._remarks.items()}
        return [
            line + next((end for start, end in ends.items() if line.strip().startswith(start)), "")
            for line in block_lines(nested)
        ]

    @property
    def _is_old_unknown(self) -> bool:
        """Whether the source is whole tensors, which show nothing of the job that saved them."""
        return self.old.devices == 1 < self.new.devices
