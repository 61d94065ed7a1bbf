"""What `--step` asks for, and which saves answer to it."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from stratckpt.checkpoint.model import Step
from stratckpt.errors import StratckptError
from stratckpt.forms.places import Save
from stratckpt.storage.listing import each
from stratckpt.storage.location import Location
from stratckpt.text import some

_STEP_CHOICE = re.compile(r"(?:([0-9]{1,18})_)?([0-9]{1,18})")


class StepChoice(NamedTuple):
    """A global step, or the `EPOCH_STEP` of a file's name."""

    epoch: int | None
    step: int

    @classmethod
    def of(cls, wanted: int | str) -> "StepChoice | None":
        """Parse a step. None for any other text, which may be a save's own name."""
        found = _STEP_CHOICE.fullmatch(str(wanted))
        return cls(int(found[1]) if found[1] else None, int(found[2])) if found else None

    def among(self, saves: Sequence[Save], where: Location) -> list[Save]:
        """The saves that it names. A number goes by names only where no counter contradicts it."""
        if self.epoch is not None:
            return [save for save in saves if save.stored.step == Step(self.epoch, self.step)]
        likely = self._likely(saves)
        each(lambda save: save.position, likely, where)
        found = [save for save in likely if save.global_step == self.step]
        return found or [save for save in likely if self._is_named(save)]

    def _likely(self, saves: Sequence[Save]) -> list[Save]:
        """Leave out the rest of a launch once the save that its name suggests proves right."""
        named = (x for x in saves if x.stored.named_step and x.stored.named_step.step == self.step)
        settled = {save.series: save for save in named if save.global_step == self.step}
        return [save for save in saves if settled.get(save.series, save) is save]

    def _is_named(self, save: Save) -> bool:
        position, step = save.position, save.stored.step
        is_named_so = step is not None and step.step == self.step
        if not position or not position.global_step:
            return is_named_so or bool(position and position.steps_done == self.step)
        return position.steps_done == self.step and (is_named_so or not save.stored.named_step)


def no_such_step(wanted: int | str, saves: Sequence[Save], where: Location) -> StratckptError:
    if not StepChoice.of(wanted):
        message = f"the step {wanted!r:.80} is neither a number nor EPOCH_STEP, nor a save's name"
        return StratckptError(message, where=where, hint="`stratckpt show RUN --steps` lists them")
    absent = f"there is no {saves[0].stored.noun} {wanted}"
    if len(saves) == 1:
        message = f"{absent}; this is {_described(saves[0])}, not {wanted}"
        return StratckptError(message, where=where, hint="leave out --step")
    counted = dict.fromkeys(str(save.global_step) for save in saves if save.global_step)
    named = dict.fromkeys(str(save.stored.step) for save in saves if save.stored.step)
    stored = f"the global steps are {some(list(counted), 8)}, and " if counted else ""
    return StratckptError(
        f"{absent}; {stored}the names have {some(list(named), 8) or 'no steps'}",
        where=where,
        hint="--step takes a global step, or the EPOCH_STEP at the end of a file's name",
    )


def several_saves(wanted: int | str, saves: Sequence[Save], where: Location) -> StratckptError:
    steps = [str(save.stored.step) for save in saves]
    if len(set(steps)) == len(steps) and not any(save.global_step for save in saves):
        message = f"several epochs have a step {wanted}: {some(steps, 8)}"
        hint = f"give the epoch too, as in --step {steps[0]}"
        return StratckptError(message, where=where, hint=hint)
    return StratckptError(
        f"several launches have a step {wanted}: {some([f'{x} in {x.name}' for x in saves], 4)}",
        where=where,
        hint=f"give {choices(saves[:4])}",
    )


def choices(saves: Sequence[Save]) -> str:
    """The options that tell these saves apart: global steps if those differ, or else names."""
    steps = [save.global_step for save in saves]
    are_distinct = all(steps) and len(set(steps)) == len(steps)
    return " or ".join(f"--step {x.global_step if are_distinct else x.name}" for x in saves)


def _described(save: Save) -> str:
    step = save.stored.step
    return f"step {step} ({save})" if step and save.global_step else str(save)
