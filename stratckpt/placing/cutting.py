"""Giving each kind of parameter its layout: by its role, or by rescaling one that it has had."""

from dataclasses import dataclass, replace
from functools import cached_property

from stratckpt.core import names
from stratckpt.core.cuts import OperatorCuts
from stratckpt.core.layout import Layout
from stratckpt.core.mesh import LayoutError
from stratckpt.core.patterns import fold
from stratckpt.errors import StratckptError
from stratckpt.jobs import keys
from stratckpt.jobs.parallelism import Parallelism
from stratckpt.models import Weight
from stratckpt.models.huggingface import has_huggingface_names
from stratckpt.origin.evidence import STACKED_EXPERTS
from stratckpt.placing import rescaling, roles
from stratckpt.placing.inventory import Inventory, Kind
from stratckpt.placing.optimizer import OptimizerSharding
from stratckpt.placing.rescaling import UnknownRoleError
from stratckpt.strategy.spec import LayoutSpec
from stratckpt.text import some

SEE_DEGREES = "`stratckpt infer degrees` lists the settings that fit"
_USE_THE_COMPILER = "keep that degree, or give the compiler's strategy with --to"


@dataclass(frozen=True)
class Cut:
    spec: LayoutSpec | None
    """None for a buffer that the trainer gives no layout."""
    operators: list[OperatorCuts]
    """For the operators that the template names for the parameter, in their order."""
    template: int = 0
    """Which of the inventory's strategies that is."""


class Cutting:
    def __init__(self, inventory: Inventory, olds: list[Parallelism], new: Parallelism) -> None:
        """`olds` has the parallelism of each of the inventory's strategies."""
        self.inventory, self.olds, self.new = inventory, olds, new
        self._optimizer = OptimizerSharding(new, inventory)
        self._assumed: dict[str, None] = {}
        self._following_dp: list[str] = []

    def cut(self, kind: Kind, *, is_tied_copy: bool = False) -> Cut:
        try:
            if self.new.trainer == "pynative":
                cut = Cut(self._pynative(kind), [])
            else:
                cut = self._graph(kind, is_tied_copy)
            if cut.spec and kind.shape is not None:
                cut.spec.layout.grid(kind.shape)
        except (LayoutError, UnknownRoleError) as error:
            hint = _USE_THE_COMPILER if isinstance(error, UnknownRoleError) else SEE_DEGREES
            raise StratckptError(f"{kind.names[0]}: {error.message}", hint=hint) from None
        return cut

    def notes(self) -> list[str]:
        notes = list(self._assumed)
        if self._following_dp:
            patterns = some(fold(self._following_dp))
            notes.append(f"cut across data-parallel ranks too, as in the source: {patterns}")
        return notes + self._optimizer.notes()

    def _pynative(self, kind: Kind) -> LayoutSpec | None:
        name, role, own = kind.names[0], kind.role, kind.specs[0]
        shows_mp = self.olds[0].mp > 1 or self.new.mp == 1
        if not role and own and own[0].axis_names and shows_mp:
            role = roles.role_shown(name, own[0])
        elif not role and self.olds[0].trainer == "pynative" and self.new.mp == 1:
            role = Weight(name, {}, is_routed=bool(STACKED_EXPERTS.search(name)))
        if not role or kind.shape is None:
            raise StratckptError(
                f"{name}: nothing says how the pynative trainer cuts it",
                hint="keep the trainer and mp; MindFormers reshards Checkpoint 2.0 as it loads it",
            )
        return roles.pynative_spec(role, kind.shape, self.new)

    def _graph(self, kind: Kind, is_tied_copy: bool) -> Cut:
        by_role = self._by_role(kind, self.new) if kind.role else None
        template = self._template if kind.specs[self._template] else 0
        if by_role and not self._is_rescaled(kind, template):
            layout, template = by_role, 0
            operators: list[OperatorCuts] = [() for _ in self.inventory.operators[0][kind.names[0]]]
            if kind.role and kind.role.cut_unless_vocab_emb_dp and not self.inventory.job:
                self._assumed["vocab_emb_dp is True, the default; --config says otherwise"] = None
        else:
            layout, operators = self._rescaled(kind, template, is_tied_copy)
        spec = replace(self._optimizer.apply(kind, layout), tensor_shape=kind.shape)
        for own in kind.specs[0][:1]:
            manual = {"split_shape": own.split_shape, "indices_offset": own.indices_offset}
            spec = replace(spec, field=own.field, **manual)  # type: ignore[arg-type]
        return Cut(spec, operators, template)

    def _by_role(self, kind: Kind, parallelism: Parallelism) -> Layout:
        assert kind.role
        job = self.inventory.job
        is_whole = job.config.switch(keys.VOCAB_EMB_DP, default=True) if job else True
        ndim = kind.specs[0][0].ndim if kind.shape is None else len(kind.shape)
        return roles.graph_layout(kind.role, ndim, kind.shape, parallelism, vocab_emb_dp=is_whole)

    def _is_rescaled(self, kind: Kind, template: int) -> bool:
        """Whether a strategy knows better than the family's table how a parameter is cut."""
        assert kind.role
        old, specs = self.olds[template], kind.specs[template]
        if not specs or old.trainer != "graph" or (old.mp == 1 and self.new.mp > 1):
            return False
        is_as_expected = specs[0].layout.mesh_cuts == self._by_role(kind, old).mesh_cuts
        if self.inventory.is_legacy:  # Its operators have cuts, which only rescaling keeps.
            is_chosen_by_job = kind.role.is_vocabulary and self.inventory.job is not None
            return not is_chosen_by_job or (is_as_expected and old.cp == self.new.cp == 1)
        is_padded = kind.role.is_vocabulary and kind.shape is not None
        return self.inventory.source.has_layouts and not is_as_expected and not is_padded

    @cached_property
    def _template(self) -> int:
        """The strategy whose cuts are rescaled: the source's own, if it can tell."""
        source, *like = self.inventory.strategies
        if like and self.olds[0].mp == 1 and (self.new.mp > 1 or not any(source.operators())):
            self._assumed[f"cuts are those of {like[0].path} ({self.olds[1].setting})"] = None
            return 1
        return 0

    def _rescaled(
        self, kind: Kind, template: int, is_tied_copy: bool
    ) -> tuple[Layout, list[OperatorCuts]]:
        name, old, new = kind.names[0], self.olds[template].mesh, self.new.mesh
        self._require_example(kind, template)
        spec = kind.specs[template][-1 if is_tied_copy else 0]
        if kind.shape is not None and spec.ndim > len(kind.shape):
            spec = spec.fitted(kind.shape)
        originals = self.inventory.operators[template][name]
        if old.dp == 1 and new.dp > 1 and any(operator.cuts for operator in originals):
            note = "with dp 1 no batch is cut; every operator is taken to cut its own by dp"
            self._assumed[note] = None
        if self._holds_experts(name, spec.layout, old):
            layout = rescaling.rescale_experts(spec.layout, old, new)
            return layout, [operator.cuts if old == new else () for operator in originals]
        if old != new and rescaling.follows_dp(spec.layout, old):
            self._following_dp += kind.names
        return rescaling.rescale(spec.layout, originals, old, new)

    def _holds_experts(self, name: str, layout: Layout, old: Parallelism) -> bool:
        if not layout.ndim or max(old.ep, self.new.ep) == 1:
            return False
        # A job may state an ep for experts that go by another name.
        is_cut_by_ep = layout.mesh_cuts[0] == old.ep and old.ep not in (1, old.mp)
        return is_cut_by_ep or bool(STACKED_EXPERTS.search(name))

    def _require_example(self, kind: Kind, template: int) -> None:
        name, strategies = kind.names[0], self.inventory.strategies
        if self.olds[template].trainer != "graph" or not kind.specs[template]:
            raise UnknownRoleError("nothing says how the graph trainer cuts it")
        if self.new.mp == 1 or self.olds[template].mp > 1:
            return
        is_known_in_part = self.inventory.model or self.olds[self._template].mp > 1
        if names.is_per_rank(name) and is_known_in_part:
            return
        if template != self._template and is_known_in_part:
            raise StratckptError(
                f"it has no layout for {some(kind.names)}",
                where=strategies[-1].path,
                hint="--like takes a strategy of the same model, with every stage",
            )
        what = name if is_known_in_part else "them"
        hint = "give --like STRATEGY, any strategy of this model with mp above 1"
        if has_huggingface_names(self.inventory.source.parameters):
            hint = f"for a known family, `reshard --names mindformers` knows the cuts; else {hint}"
        raise StratckptError(
            f"with mp 1 no weight is cut, so nothing says how mp {self.new.mp} would cut {what}",
            where=strategies[template].path,
            hint=hint,
        )
