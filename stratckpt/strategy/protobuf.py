"""Strategy and group files in protobuf."""

from typing import Any

from google.protobuf.message import DecodeError

from stratckpt.errors import warn
from stratckpt.findings import FormatError, SchemaError
from stratckpt.storage.location import Location
from stratckpt.strategy.descriptors import message_class
from stratckpt.strategy.files import (
    UNKNOWN_FIELDS,
    Group,
    GroupFile,
    LayoutItem,
    Operator,
    StrategyFile,
)
from stratckpt.strategy.spec import LayoutSpec

_STRATEGY = "mindspore.straspb.ParallelStrategyMap"
_GROUPS = "mindspore.straspb.ParallelGroupMap"
_ABSENT_FROM_OLD_FILES = (
    "opt_weight_shard_step",
    "opt_weight_shard_size",
    "ckpt_restore_rank_list",
)
_SAVE_AGAIN = "copy or save the file again"


def decode_strategy(data: bytes, path: Location) -> StrategyFile:
    message = _parse(_STRATEGY, data, path)
    has_unknown = _drop_unknown_fields(message, path)
    operators = tuple(
        Operator(
            _name(item.node_name, path),
            item.parallel_strategys.stage,
            tuple(tuple(cuts.dim) for cuts in item.parallel_strategys.parallel_strategy),
        )
        for item in message.parallel_strategy_item
    )
    specs: dict[bytes, LayoutSpec] = {}
    parameters = []
    for item in message.parallel_layout_item:
        name = _name(item.param_name, path)
        key = item.parallel_layouts.SerializePartialToString()
        if key not in specs:
            specs[key] = _decode_layout(item.parallel_layouts, name, path)
        parameters.append(LayoutItem(name, specs[key]))
    return StrategyFile(
        path, message.current_stage, operators, tuple(parameters), has_unknown_fields=has_unknown
    )


def encode_strategy(file: StrategyFile) -> bytes:
    message = message_class(_STRATEGY)(current_stage=file.current_stage)
    for name, stage, cuts in file.operators:
        message.parallel_strategy_item.add(
            node_name=name,
            parallel_strategys={"stage": stage, "parallel_strategy": [{"dim": c} for c in cuts]},
        )
    for name, spec in file.parameters:
        message.parallel_layout_item.add(param_name=name, parallel_layouts=_encode_layout(spec))
    return bytes(message.SerializeToString())


def decode_groups(data: bytes, path: Location) -> GroupFile:
    message = _parse(_GROUPS, data, path)
    groups = tuple(
        Group(_name(item.group_name, path), tuple(item.parallel_group_ranks.dim))
        for item in message.parallel_group_item
    )
    has_list = message.HasField("ckpt_restore_rank_list")
    ranks = tuple(message.ckpt_restore_rank_list.dim) if has_list else None
    return GroupFile(path, groups, ranks, _drop_unknown_fields(message, path))


def encode_groups(file: GroupFile) -> bytes:
    message = message_class(_GROUPS)(
        parallel_group_item=[
            {"group_name": name, "parallel_group_ranks": {"dim": ranks}}
            for name, ranks in file.groups
        ],
        ckpt_restore_rank_list=None if file.restore_ranks is None else {"dim": file.restore_ranks},
    )
    return bytes(message.SerializePartialToString())


def _parse(type_name: str, data: bytes, path: Location) -> Any:
    message = message_class(type_name)()
    try:
        message.MergeFromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise FormatError(
            "the file is cut short or corrupt", where=path, hint=_SAVE_AGAIN
        ) from None
    missing = [
        (place, "this required field is missing")
        for place in message.FindInitializationErrors()
        if not place.endswith(_ABSENT_FROM_OLD_FILES)
    ]
    if missing:
        raise SchemaError(missing, where=path, hint=_SAVE_AGAIN)
    return message


def _drop_unknown_fields(message: Any, path: Location) -> bool:
    """Drop unknown fields with a warning, and return whether there were any.

    Such a file may be looked at, but nothing is made from it.
    """
    size = len(message.SerializePartialToString())
    message.DiscardUnknownFields()
    if has_unknown := len(message.SerializePartialToString()) < size:
        warn(f"{path}: {UNKNOWN_FIELDS}")
    return has_unknown


def _name(value: str | bytes, path: Location) -> str:
    """A name as text. Raises if it is not UTF-8, in which case the proto2 parser gives bytes."""
    if isinstance(value, bytes):
        raise FormatError(f"the name {value[:60]!r} is not UTF-8", where=path, hint=_SAVE_AGAIN)
    return value


def _decode_layout(layouts: Any, name: str, path: Location) -> LayoutSpec:
    def only(field: str) -> tuple[int, ...]:
        lists = getattr(layouts, field)
        if len(lists) > 1:
            raise SchemaError([(name, f"has {len(lists)} of {field}; expected one")], where=path)
        return tuple(lists[0].dim) if lists else ()

    maps = [tuple(tensor_map.dim) for tensor_map in layouts.tensor_map]
    return LayoutSpec(
        dev_matrix=only("dev_matrix"),
        tensor_map=tuple((axis,) for axis in maps[0])
        if len(maps) == 1
        else tuple(filter(None, maps)),
        shard_step=layouts.opt_weight_shard_step,
        shard_size=layouts.opt_weight_shard_size,
        split_shape=only("param_split_shape"),
        indices_offset=only("indices_offset"),
        field=layouts.field,
    )


def _encode_layout(spec: LayoutSpec) -> dict[str, object]:
    maps = [*spec.tensor_map] if spec.is_nested else [spec.flat_map]
    if spec.is_nested and spec.ndim == 1:
        maps.append(())  # A single list would read as a flat map.
    return {
        "dev_matrix": [{"dim": spec.dev_matrix}],
        "tensor_map": [{"dim": axes} for axes in maps],
        # MindSpore's Python reader indexes these two, so they are there even when empty.
        "param_split_shape": [{"dim": spec.split_shape}],
        "indices_offset": [{"dim": spec.indices_offset}],
        "field": spec.field,
        "opt_weight_shard_step": spec.shard_step,
        "opt_weight_shard_size": spec.shard_size,
    }
