"""What a command refuses although a user may really want it. `--accept CODE` goes on.

`stratckpt rules CODE` explains each, from the text in `validation.rules`.
"""

from collections.abc import Collection
from dataclasses import replace
from enum import Enum

from stratckpt.errors import StratckptError, warn
from stratckpt.findings import Fault, Problem, ProblemError


class Risk(Enum):
    MISSING_WEIGHTS = "FIT001"
    DROPPED_TENSORS = "FIT002"
    OTHER_MODEL = "FIT003"
    OTHER_OPTIMIZER = "FIT004"
    OTHER_ADAPTERS = "FIT005"
    OTHER_TRAINING = "FIT006"
    LOST_DATA_POSITION = "FIT007"
    GUESSED_LAYOUT = "FIT008"
    UNSTATED_KEY = "LOS001"
    TRAINED_ROWS = "LOS002"
    LOST_SIDE_FILES = "LOS003"
    LOST_LAYOUTS = "LOS004"
    LOST_ROW_IDS = "LOS005"
    NOT_FINITE = "DAT005"

    @classmethod
    def named(cls, word: str) -> "Risk":
        """The risk with this code, or with this rule's name.

        >>> Risk.named("fit003") is Risk.named("other-model")
        True
        """
        for risk in cls:
            if word.upper() == risk.value or word.lower() == risk.rule_name:
                return risk
        raise StratckptError(
            f"--accept {word!r:.40} is not a refusal that can be overruled",
            hint=f"those are {', '.join(risk.value for risk in cls)}",
        )

    @classmethod
    def of(cls, fault: Fault | None) -> "Risk | None":
        """The risk of a fault that may be accepted. The two have one name."""
        return cls.__members__.get(fault.name) if fault else None

    @property
    def rule_name(self) -> str:
        return self.name.lower().replace("_", "-")

    def refuse(self, problem: Problem, accepted: Collection["Risk"]) -> None:
        """Raise `problem`, unless this risk is accepted. Its hint is the better way out, if any."""
        if self not in accepted:
            way_out = f"{problem.hint}; or, to" if problem.hint else "to"
            hint = f"{way_out} go on all the same, --accept {self.value}"
            raise RiskError(self, replace(problem, hint=hint))
        warn(f"accepted {self.value}: {problem.text}")


class RiskError(ProblemError):
    def __init__(self, risk: Risk, problem: Problem) -> None:
        super().__init__(problem)
        self.risk = risk
