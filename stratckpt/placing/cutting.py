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
from stratckpt.placing.notes import Notes
from stratckpt.placing.optimizer import OptimizerSharding
from stratckpt.placing.rescaling import UnknownRoleError
from stratckpt.strategy.files import Operator
from stratckpt.strategy.spec import LayoutSpec
from stratckpt.text import some

SEE_DEGREES = "`stratckpt infer degrees` lists the settings that fit"
_USE_THE_COMPILER = "keep that degree, or give the compiler's strategy with --to"


@dataclass(frozen=True)
class Cut:
    """How one kind of parameter is cut."""

    spec: LayoutSpec | None
    """None for a buffer that the trainer gives no layout."""
    operators: list[OperatorCuts]
    """The cuts of the operators that the template names for the parameter, in their order."""
    template: int = 0
    """The template's index among the inventory's strategies."""


class Cutting:
    """Cuts the kinds of an inventory for one parallelism."""

    def __init__(self, inventory: Inventory, olds: list[Parallelism], new: Parallelism) -> None:
        """`olds` has the parallelism of each of the inventory's strategies."""
        self.inventory, self.olds, self.new = inventory, olds, new
        self.optimizer = OptimizerSharding(new, inventory)
        self._notes = Notes()
        self._following_dp: list[str] = []
        self._batchless: list[str] = []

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

    def notes(self) -> Notes:
        """The remarks, guesses and keys that go with the cuts made so far."""
        notes = self._notes
        if self._following_dp:
            patterns = some(fold(self._following_dp))
            notes.remark(f"cut across data-parallel ranks too, as in the source: {patterns}")
        self.optimizer.remark(notes)
        notes.guesses |= self.guesses()
        return notes

    def guesses(self) -> dict[str, str]:
        """The cuts made so far that nothing settles, each with what to type to settle it."""
        guesses = self.optimizer.guesses()
        if self._batchless:
            cut = some(fold(self._batchless))
            doubt = (
                f"with dp 1 no batch is cut, so nothing shows which ranks share a slice of {cut}"
            )
            guesses[doubt] = "give --like STRATEGY, one of this model with dp and mp above 1"
        new, model = self.new, self.inventory.model
        has_both = new.trainer == "pynative" and new.mp > 1 and new.fsdp > 1
        if has_both and model and not model.family.has_known_mp_with_fsdp:
            doubt = (
                f"how MindFormers lays out {model.family.name} under both mp and FSDP is unknown"
            )
            guesses[doubt] = "pick --mp 1"
        return guesses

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
        else:
            layout, operators = self._rescaled(kind, template, is_tied_copy)
        if kind.role and kind.role.cut_unless_vocab_emb_dp:
            self._note_vocabulary(layout)
        spec = self.optimizer.apply(kind, layout)
        for own in kind.specs[0][:1]:
            if own.field or own.split_shape or own.indices_offset:
                manual = {"split_shape": own.split_shape, "indices_offset": own.indices_offset}
                spec = replace(spec, field=own.field, **manual)  # type: ignore[arg-type]
        return Cut(spec, operators, template)

    def _by_role(self, kind: Kind, parallelism: Parallelism) -> Layout:
        assert kind.role
        role, model = kind.role, self.inventory.model
        is_whole = role.cut_unless_vocab_emb_dp and self._keeps_vocabulary_whole(parallelism)
        is_whole |= bool(model and model.holds(role.uncut_when))
        ndim = kind.specs[0][0].ndim if kind.shape is None else len(kind.shape)
        return roles.graph_layout(role, ndim, kind.shape, parallelism, is_whole=is_whole)

    def _keeps_vocabulary_whole(self, parallelism: Parallelism) -> bool:
        """A legacy job's `vocab_emb_dp`, which MindFormers' trainer switches off in a pipeline."""
        job = self.inventory.job
        if parallelism.pp > 1 and self.inventory.is_for_launch:
            return False
        return job.config.switch(keys.VOCAB_EMB_DP, default=True) if job else True

    def _note_vocabulary(self, layout: Layout) -> None:
        """Note whether mp cuts the vocabulary, since a new job without a YAML must be told."""
        if self.inventory.job or self.new.mp == 1:
            return
        is_whole = layout.mesh_cuts[0] == 1
        is_whole &= self._notes.keys.get(keys.VOCAB_EMB_DP, True)  # Either weight may not divide.
        self._notes.keys[keys.VOCAB_EMB_DP] = is_whole
        if is_whole and self.new.pp > 1 and not self.inventory.is_for_launch:
            self._notes.remark(
                "mp does not cut the vocabulary, as in the source. MindFormers' trainer does in a "
                "pipeline: for its layouts, give --config JOB"
            )

    def _is_rescaled(self, kind: Kind, template: int) -> bool:
        """Whether a strategy knows better than the family's table how a parameter is cut."""
        assert kind.role
        old, specs = self.olds[template], kind.specs[template]
        if not specs or old.trainer != "graph" or (old.mp == 1 and self.new.mp > 1):
            return False
        cuts = specs[0].layout.mesh_cuts
        if self.inventory.is_legacy:  # Its operators have cuts, which only rescaling keeps.
            is_reset = self.new.pp > 1 and self.inventory.is_for_launch
            if not kind.role.is_vocabulary or not (self.inventory.job or is_reset):
                return True
            wanted = self._by_role(kind, replace(old, pp=self.new.pp))
            is_cut = self._by_role(kind, self.new).mesh_cuts[0] > 1
            return (
                cuts == wanted.mesh_cuts and is_cut == (cuts[0] > 1) and old.cp == self.new.cp == 1
            )
        if self.inventory.has_adapters:  # Adapters change their layers' cuts; the roles say how.
            return False
        is_as_expected = cuts == self._by_role(kind, old).mesh_cuts
        is_padded = kind.role.is_vocabulary and kind.shape is not None
        return self.inventory.source.has_layouts and not is_as_expected and not is_padded

    @cached_property
    def _template(self) -> int:
        """The strategy whose cuts are rescaled: the source's own, if it can tell."""
        source, *like = self.inventory.strategies
        old, new = self.olds[0], self.new
        hides_mp = old.mp == 1 and (new.mp > 1 or not any(source.operators()))
        hides_dp = old.replicas == 1 < new.replicas and min(self.olds[-1].dp, self.olds[-1].mp) > 1
        if like and (hides_mp or hides_dp):
            self._notes.remark(f"cuts are those of {like[0].path} ({self.olds[1].setting})")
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
        is_newly_replicated = old.dp == 1 < new.dp and new.mp > 1 and spec.layout.shards > 1
        if is_newly_replicated and not kind.role and _hide_the_batch(originals, spec.layout):
            self._batchless += kind.names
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


def _hide_the_batch(operators: list[Operator], layout: Layout) -> bool:
    """Whether a weight's operators leave open where dp will cut their activations.

    dp takes an activation's dim 0, unless that is cut already or counts experts.
    """
    return any(
        operator.primitive == "BatchMatMul"
        or operator.cuts[1 - rescaling.weight_input(operator, layout)][:1] not in ((), (1,))
        for operator in operators
        if len(operator.cuts) > 1
    )
