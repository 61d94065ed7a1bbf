"""One MindFormers parameter, to and from the Hugging Face tensors that it joins.

Routed experts are stacked and transposed: `weight1[e*H + h, f]` is `gate[e][f, h]`, and `up`
follows `gate` in each row. The pynative trainer has the same elements as `[E, H, 2F]`.
"""

from collections.abc import Iterator, Mapping, Sequence

from stratckpt.checkpoint.model import Tensor
from stratckpt.core.box import Box
from stratckpt.errors import StratckptError
from stratckpt.models import Model, Parameter
from stratckpt.models.huggingface import segments_of, tensors_of
from stratckpt.views.building import cast, joined, permuted, renamed, sliced, split, transposed
from stratckpt.weights.dtypes import BY_CODE


def default_groups(parameter: Parameter, model: Model) -> int:
    return model.sizes[parameter.weight.groups] if parameter.weight.groups else 1


def assembled(parameter: Parameter, model: Model, tensors: Mapping[str, Tensor]) -> Tensor:
    """A parameter, in the default row order, from `tensors` whose shapes have been checked."""
    name, dim = parameter.name, parameter.weight.joined_dim
    if len({tensors[segment].dtype for segment, _ in tensors_of(parameter, model)}) > 1:
        raise StratckptError(
            f"{name}: the tensors that it joins have different types",
            hint="cast the model first, with --as huggingface and --dtype",
        )

    def segments(expert: int) -> list[Tensor]:
        return [tensors[segment] for segment in segments_of(parameter, model, expert)]

    if parameter.weight.is_routed:
        experts = range(model.sizes.experts)
        matrices = [joined(name, list(map(transposed, segments(e))), dim=1) for e in experts]
        return _stacked(name, matrices, len(parameter.shape))
    first, *others = segments(0)
    if parameter.weight.is_table:
        first = cast(first, BY_CODE["I32"])
    groups = _checked(default_groups(parameter, model), parameter, model)
    return (
        joined(name, [first, *others], dim=dim, groups=groups) if others else renamed(first, name)
    )


def taken_apart(
    tensor: Tensor, parameter: Parameter, model: Model, groups: int
) -> Iterator[Tensor]:
    """The inverse of `assembled`, for a tensor whose fused rows are in `groups` groups."""

    dim = parameter.weight.joined_dim

    def lengths(expert: int) -> dict[str, int]:
        return {name: shape[dim] for name, shape in segments_of(parameter, model, expert).items()}

    if parameter.weight.is_routed:
        last = len(tensor.shape) - 1
        for expert, box in enumerate(_expert_boxes(tensor, model.sizes.experts)):
            for segment in split(tensor, lengths(expert), dim=last, within=box):
                yield permuted(segment, (last, last - 1))
    elif len(parameter.weight.rows) == 1:
        yield renamed(tensor, *lengths(0))
    else:
        yield from split(tensor, lengths(0), dim=dim, groups=_checked(groups, parameter, model))


def restacked(tensor: Tensor, experts: int, ndim: int) -> Tensor:
    """Routed experts in the other trainer's shape."""
    if len(tensor.shape) == ndim:
        return tensor
    last = len(tensor.shape) - 1
    matrices = [
        permuted(sliced(tensor, b), (last - 1, last)) for b in _expert_boxes(tensor, experts)
    ]
    return _stacked(tensor.name, matrices, ndim)


def _stacked(name: str, matrices: Sequence[Tensor], ndim: int) -> Tensor:
    return joined(name, matrices if ndim == 2 else [permuted(m, (None, 0, 1)) for m in matrices])


def _expert_boxes(tensor: Tensor, experts: int) -> list[Box]:
    rows, whole = tensor.shape[0] // experts, Box.whole(tensor.shape)
    return [whole.with_rows(expert * rows, (expert + 1) * rows) for expert in range(experts)]


def _checked(groups: int, parameter: Parameter, model: Model) -> int:
    lengths = [shape[0] for shape in segments_of(parameter, model).values()]
    if not groups or any(length % groups for length in lengths):
        raise StratckptError(f"{parameter.name}: rows {lengths} do not divide into {groups} groups")
    return groups
