"""What an adapter does to a model's tensors, whoever saved it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from stratckpt.checkpoint.model import Tensor
from stratckpt.core.box import Shape
from stratckpt.core.names import natural_order
from stratckpt.errors import StratckptError
from stratckpt.text import counted, dims, some
from stratckpt.views import building
from stratckpt.weights.dtypes import PLAIN_FLOATS

_OTHER_BASE = "give the model that the adapter was trained on"


class Update(NamedTuple):
    """A weight gains `scale * left @ right`."""

    left: Tensor
    right: Tensor
    scale: float
    lengths: Tensor | None = None
    """For DoRA, the length that each row then gets."""

    @property
    def shape(self) -> Shape:
        """The shape of the weight."""
        return *self.left.shape[:-1], self.right.shape[-1]

    @property
    def rank(self) -> int:
        return self.left.shape[-1]

    @classmethod
    def checked(
        cls, left: Tensor, right: Tensor, scale: float, where: object, lengths: Tensor | None = None
    ) -> "Update":
        """An update from these factors. Raises unless they can be multiplied."""
        a, b = left.shape, right.shape
        if not (2 <= len(a) == len(b) <= 3 and a[:-2] == b[:-2] and a[-1] == b[-2] and a[-1]):
            raise StratckptError(
                f"{left.name} is {dims(a)} and {right.name} is {dims(b)}, so they are not the "
                "factors of one adapter",
                where=where,
            )
        if lengths and lengths.shape != a[:1]:
            message = f"{lengths.name} is {dims(lengths.shape)}; expected {dims(a[:1])}"
            raise StratckptError(message, where=where)
        for tensor in filter(None, (left, right, lengths)):
            _require_float(tensor, where)
        return cls(left, right, scale, lengths)

    def applied_to(self, weight: Tensor) -> Tensor:
        result: Tensor = building.plus_product(weight, self.left, self.right, self.scale)
        return building.with_row_lengths(result, self.lengths) if self.lengths else result


@dataclass(frozen=True)
class Updates:
    """An adapter's changes to a base, each under the name of the base's tensor."""

    where: object
    added: Mapping[str, Update]
    replaced: Mapping[str, Tensor] = field(default_factory=dict)
    """Tensors that were trained whole."""
    originals: Mapping[str, Tensor] = field(default_factory=dict)
    """The adapter's own copies of base weights. They go in before anything else."""

    @property
    def shapes(self) -> dict[str, Shape]:
        """The shapes of the tensors that it changes."""
        changes: dict[str, Tensor | Update] = {**self.originals, **self.replaced, **self.added}
        return {name: change.shape for name, change in changes.items()}

    def changes_one_of(self, *names: str) -> bool:
        return any(name in self.added or name in self.replaced for name in names)

    def merged_into(
        self, base: Mapping[str, Tensor], embedding: str | None = None, head: str | None = None
    ) -> dict[str, Tensor]:
        """`base` with the updates applied. A base without a `head` ties it to the `embedding`.

        An adapter changes each of the two by itself, so they are untied if it changes either.
        """
        tensors = dict(base)
        self._replace(tensors, {n: t for n, t in self.originals.items() if n != head or n in base})
        is_tied = embedding in tensors and head not in tensors
        if embedding and head and is_tied and self.changes_one_of(embedding, head):
            tensors[head] = building.renamed(tensors[embedding], head)
        self._replace(tensors, self.replaced)
        self._require_fit(tensors, self.added)
        for name, update in self.added.items():
            _require_float(tensors[name], self.where)
            tensors[name] = update.applied_to(tensors[name])
        return tensors

    def _replace(self, tensors: dict[str, Tensor], new: Mapping[str, Tensor]) -> None:
        """Put `new` into `tensors`. Each takes the type of the tensor that it replaces."""
        self._require_fit(tensors, new)
        for name, tensor in new.items():
            dtype = tensors[name].dtype
            is_cast = {dtype.code, tensor.dtype.code} <= PLAIN_FLOATS
            tensors[name] = building.renamed(tensor, name)
            if is_cast:  # As arithmetic, so that --dtype starts from the adapter's own values.
                tensors[name] = building.provisionally_cast(tensors[name], dtype)

    def _require_fit(self, base: Mapping[str, Tensor], new: Mapping[str, Tensor | Update]) -> None:
        shapes = {name: base[name].shape for name in new if name in base}
        require_fit(shapes, {name: change.shape for name, change in new.items()}, self.where)


def require_fit(base: Mapping[str, Shape], changed: Mapping[str, Shape], where: object) -> None:
    """Raise unless a base has every tensor that an adapter changes, in the same shape."""
    if absent := sorted(changed.keys() - base.keys(), key=natural_order):
        raise StratckptError(
            f"the adapter changes {counted(len(absent), 'tensor')} that the base lacks: "
            f"{some(absent, 2)}",
            where=where,
            hint=_OTHER_BASE,
        )
    for name, shape in changed.items():
        if shape != base[name]:
            has_more_rows = shape[1:] == base[name][1:] and shape > base[name]
            tokens = "; if it added tokens, first write the base with --vocab"
            raise StratckptError(
                f"the adapter is for a {name} of shape {dims(shape)}, and the base's is "
                f"{dims(base[name])}",
                where=where,
                hint=_OTHER_BASE + (tokens if has_more_rows else ""),
            )


def _require_float(tensor: Tensor, where: object) -> None:
    if tensor.dtype.code not in PLAIN_FLOATS:
        message = f"{tensor.name} is {tensor.dtype.name}; only unquantized floats can be merged"
        raise StratckptError(message, where=where)
