"""Moving the rows of fused weights into the order that a target expects.

With q and k as segments, two ranks that group their own rows hold `qq k | qq k`. One such rank
holds `qqqq kk`, so between the two the rows move. See `origin.rows` for how an order is known.
"""

from collections.abc import Iterator
from dataclasses import replace

from stratckpt.checkpoint.model import Tensor
from stratckpt.errors import StratckptError
from stratckpt.models import Model
from stratckpt.origin.rows import Cuts, Ratio, RowOrder, RowOrders
from stratckpt.views.building import joined, split
from stratckpt.views.viewed import Viewed


def regrouped(viewed: Viewed, wanted: RowOrders, model: Model | None = None) -> Viewed:
    """Move fused rows into the `wanted` order. A ratio that it leaves unknown stays the source's.

    `model` gives the number of groups in the fixed order, if the origin has no model.
    """
    run, rows = viewed.checkpoint, viewed.origin.rows
    changes = {name: (rows.orders[name], new) for name, new in _settled(rows, wanted)}
    unknown = [
        name for name, (old, new) in changes.items() if old.ratio is None and _may_move(old, new)
    ]
    if unknown:
        raise rows.doubt(unknown, _need(*changes[unknown[0]])).error()
    model = model or viewed.origin.model
    tensors = dict(run.tensors)
    for name, tensor in run.tensors.items():
        parameter = run.parameter_of(name)
        if parameter in changes and tensor.shape:
            tensors[name] = _moved(tensor, parameter, *changes[parameter], model)
    orders = {**rows.orders, **{name: new for name, (_, new) in changes.items()}}
    origin = replace(viewed.origin, rows=replace(rows, orders=orders))
    return replace(viewed, checkpoint=replace(run, tensors=tensors), origin=origin)


def _settled(rows: RowOrders, wanted: RowOrders) -> Iterator[tuple[str, RowOrder]]:
    for name, old in rows.orders.items():
        if new := wanted.orders.get(name):
            settled = old if new.ratio is None else replace(new, is_claimed=old.is_claimed)
            yield name, replace(settled, cuts=new.cuts)


def _may_move(old: RowOrder, new: RowOrder) -> bool:
    return new.ratio is not None or old.cuts != new.cuts


def _need(old: RowOrder, new: RowOrder) -> str:
    """Why the old order matters, in words."""
    if old.cuts == new.cuts:
        return f"{new.evidence} expects fused rows {new}"
    before, after = (max(order.cuts, default=1) for order in (old, new))
    return f"the model-parallel degree changes from {before} to {after}"


def _moved(
    tensor: Tensor, parameter: str, old: RowOrder, new: RowOrder, model: Model | None
) -> Tensor:
    if not (ratio := old.ratio or new.ratio):
        return tensor
    old_cuts, new_cuts = (order.cuts or (1,) * len(tensor.shape) for order in (old, new))
    dim = _fused_dim(tensor, old_cuts, new_cuts)
    before = old_cuts[dim] if old.ratio else _fixed_groups(parameter, model)
    after = new_cuts[dim] if new.ratio else _fixed_groups(parameter, model)
    _require_whole_heads(tensor, ratio, old_cuts[dim], new_cuts[dim])
    return tensor if before == after else _dealt_again(tensor, ratio, dim, before, after)


def _fixed_groups(parameter: str, model: Model | None) -> int:
    weight = model.weight(parameter) if model else None
    if not (model and weight and weight.groups):
        raise StratckptError(
            f"{parameter}: its default row order depends on the model's sizes",
            hint="give --config, the YAML that saved it",
        )
    return model.sizes[weight.groups]


def _fused_dim(tensor: Tensor, old: Cuts, new: Cuts) -> int:
    """The dim that the model-parallel ranks cut, along which their groups lie."""
    cut = [dim for dim, counts in enumerate(zip(old, new, strict=True)) if max(counts) > 1]
    if len(cut) > 1 and old != new:
        raise StratckptError(
            f"{tensor.name}: it is cut on dims {cut}, and nothing says which of them is fused",
            hint="keep its cuts, or give --fused-fixed if its rows stay in order",
        )
    return cut[0] if cut else 0


def _require_whole_heads(tensor: Tensor, ratio: Ratio, before: int, after: int) -> None:
    """Refuse a cut through a KV head.

    A ratio that the source's degree does not divide is in lowest terms, and shows no heads.
    """
    if len(ratio) == 3 and ratio[1] % after and not ratio[1] % before and ratio[1] > 1:
        raise StratckptError(
            f"{tensor.name}: {after} model-parallel ranks cut through its {ratio[1]} KV heads",
            hint=f"the ratio counts heads; give an --mp that divides {ratio[1]}",
        )


def _dealt_again(tensor: Tensor, ratio: Ratio, dim: int, before: int, after: int) -> Tensor:
    rows, total = tensor.shape[dim], sum(ratio)
    if any(rows * part % (total * groups) for part in ratio for groups in (before, after)):
        raise StratckptError(
            f"{tensor.name}: its {rows} rows do not divide as {':'.join(map(str, ratio))} over "
            f"both {before} and {after} model-parallel ranks",
            hint="the ratio is heads:kv_heads:kv_heads, or 1:1 for gate and up",
        )
    lengths = {f"{tensor.name}[{n}]": rows * part // total for n, part in enumerate(ratio)}
    segments = split(tensor, lengths, dim=dim, groups=before)
    return joined(tensor.name, segments, dim=dim, groups=after)
