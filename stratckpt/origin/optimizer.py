"""An optimizer, as the names of its state show it, or as a job describes it."""

from collections.abc import Collection
from dataclasses import dataclass

from stratckpt.core import names
from stratckpt.jobs import keys
from stratckpt.jobs.job import Job

MASTER = "main_param"
"""The pynative trainer's float32 copy of a 16-bit weight."""
_PLAIN, _FUSED = ("adam_m", "adam_v"), ("exp_avg", "exp_avg_sq")
_NAMED_AS_ADAM = ("AdamW", "PmaAdamW", "Muon", "AdamWeightDecay", "FP32StateAdamWeightDecay")


@dataclass(frozen=True)
class Optimizer:
    state: frozenset[str]
    """The prefixes of its state's names, such as "adam_m". Without accumulators and masters."""
    lags: bool = False
    """Whether its `global_step` is one less than the steps done, as the fused AdamW's is."""

    @classmethod
    def shown_by(cls, state: Collection[str]) -> "Optimizer | None":
        """The optimizer that the names of its state show. None if there is no state."""
        found = {name.removeprefix("optimizer.").partition(".")[0] for name in state}
        found -= {names.ACCUMULATOR, MASTER}
        return cls(frozenset(found), lags=found.issuperset(_FUSED)) if found else None

    @classmethod
    def of_job(cls, job: Job) -> "Optimizer | None":
        """A job's optimizer. None if it names none, or one whose state is not known."""
        config = job.config
        if (kind := config.get(keys.OPTIMIZER_TYPE)) not in _NAMED_AS_ADAM:
            return None
        is_fused = kind in ("AdamW", "PmaAdamW") and any(map(config.get, keys.FUSED_OPTIMIZER))
        state = set(_FUSED if is_fused and job.trainer == "graph" else _PLAIN)
        if is_fused and config.get("optimizer.amsgrad"):
            state.add("max_exp_avg_sq")
        if kind == "PmaAdamW":
            state.add(f"pma_weight_{config.get('optimizer.fused_algo', 'ema')}")
        return cls(frozenset(state | {"muon_m"} if kind == "Muon" else state), lags=is_fused)

    def __str__(self) -> str:
        return ", ".join(sorted(self.state))

    @property
    def lacked_moment(self) -> str | None:
        """The missing Adam moment, if it has only one. Other optimizers may keep just one."""
        lacked = [moment for moment in _PLAIN if moment not in self.state]
        return lacked[0] if len(lacked) == 1 else None

    def renaming_for(self, wanted: "Optimizer") -> dict[str, str]:
        """The prefixes that hold what `wanted` has under others: Adam's moments have two names."""
        for old, new in ((_PLAIN, _FUSED), (_FUSED, _PLAIN)):
            is_needed = self.state.issuperset(old) and wanted.state.issuperset(new)
            if is_needed and self.state.isdisjoint(new):
                return dict(zip(old, new, strict=True))
        return {}

    def renamed_for(self, wanted: "Optimizer") -> frozenset[str]:
        renaming = self.renaming_for(wanted)
        return frozenset(renaming.get(prefix, prefix) for prefix in self.state)
