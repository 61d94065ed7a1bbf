"""What a reshard is for: the new job's form and layouts, and how to launch it."""

from dataclasses import dataclass

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.checkpoint.outline import Outline
from stratckpt.errors import StratckptError
from stratckpt.jobs.derivation.derive import Deriver
from stratckpt.options import Degrees, Reading, StrPath
from stratckpt.results import Derivation, FormName
from stratckpt.storage.location import locate
from stratckpt.strategy.loading import load_strategy
from stratckpt.strategy.model import Strategy
from stratckpt.workflows.sources import read_outline


@dataclass(frozen=True)
class Target:
    to: StrPath | Degrees | None
    form: FormName

    @classmethod
    def of(
        cls,
        source: Checkpoint,
        to: StrPath | Degrees | None,
        form: FormName | None,
        reading: Reading,
    ) -> "Target":
        return cls(to, form or source.format)

    def place(self, source: Checkpoint) -> tuple[Strategy, Derivation | None]:
        """The layouts for the tensors of `source`, as they are after any views."""
        if self.to is None:
            return source.strategy or Strategy(source.path, {}), None
        if not isinstance(self.to, Degrees):
            return load_strategy(locate(self.to)).require_whole(), None
        outline = Outline.of(source)
        if source.unseen.keys() - outline.shapes.keys():
            raise StratckptError(
                "this machine cannot see every tensor's shape, so it might derive another target",
                where=source.path,
                hint="derive it once, with `stratckpt reshard STRATEGY -o FILE …`, and give "
                "--to FILE",
            )
        return deriver_for(outline, self.to).derive(self.to)


def deriver_for(source: Outline, degrees: Degrees) -> Deriver:
    return Deriver(source, read_outline(locate(degrees.like)).strategy if degrees.like else None)
