"""Strategy and group files in JSON."""

from typing import Any

import orjson

from stratckpt.findings import FormatError, WrongKindError
from stratckpt.storage.documents import check_schema, parse_json
from stratckpt.storage.location import Location
from stratckpt.strategy.files import Group, GroupFile, LayoutItem, Operator, StrategyFile
from stratckpt.strategy.spec import LayoutSpec
from stratckpt.text import some

_OPERATORS = "parallel_strategy_item"
_LAYOUTS = "parallel_layout_item"
_GROUPS = "parallel_group_item"
_RESTORE_RANKS = "ckpt_restore_rank_list"
_MODELLED = ("$schema", "current_stage", _OPERATORS, _LAYOUTS)


def decode(data: bytes, path: Location) -> StrategyFile | GroupFile:
    document = parse_json(data, path)
    keys = list(document) if isinstance(document, dict) else []
    if _GROUPS in keys:
        return _decode_groups(document, path)
    if any(key == "current_stage" or key.startswith("parallel_") for key in keys):
        return _decode_strategy(document, path)
    raise WrongKindError(
        "this is JSON, but not a strategy file" + (f": its keys are {some(keys)}" if keys else ""),
        where=path,
        hint="a strategy file has current_stage and parallel_layout_item",
    )


def encode_strategy(file: StrategyFile, *, pretty: bool = False) -> bytes:
    """Byte for byte what MindSpore's compiler writes, unless `pretty`."""
    sections = {
        _OPERATORS: {
            name: {"parallel_strategy": cuts, "stage": stage}
            for name, stage, cuts in file.operators
        },
        _LAYOUTS: {name: _encode_layout(spec.flattened()) for name, spec in file.parameters},
        **file.json_only,
    }
    filled = {key: section for key, section in sections.items() if section}
    return _dump({"current_stage": file.current_stage, **filled}, file.path, pretty)


def encode_groups(file: GroupFile, *, pretty: bool = False) -> bytes:
    restore = {} if file.restore_ranks is None else {_RESTORE_RANKS: file.restore_ranks}
    return _dump({_GROUPS: dict(file.groups), **restore}, file.path, pretty)


def _dump(document: object, path: Location, pretty: bool) -> bytes:
    style = orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE if pretty else 0
    try:
        return orjson.dumps(document, option=orjson.OPT_SORT_KEYS | style)
    except orjson.JSONEncodeError as error:
        raise FormatError(f"cannot be written as JSON: {error}", where=path) from None


def _decode_strategy(document: dict[str, Any], path: Location) -> StrategyFile:
    check_schema(document, "strategy", path)
    operators = tuple(
        Operator(name, item["stage"], tuple(map(tuple, item["parallel_strategy"])))
        for name, item in document.get(_OPERATORS, {}).items()
    )
    parameters = tuple(
        LayoutItem(name, _decode_layout(item)) for name, item in document.get(_LAYOUTS, {}).items()
    )
    json_only = {key: value for key, value in document.items() if key not in _MODELLED}
    return StrategyFile(path, document["current_stage"], operators, parameters, json_only)


def _decode_layout(item: dict[str, Any]) -> LayoutSpec:
    return LayoutSpec(
        dev_matrix=tuple(item["dev_matrix"]),
        tensor_map=tuple((axis,) for axis in item["tensor_map"]),
        shard_step=item.get("opt_weight_shard_step", 0),
        shard_size=item.get("opt_weight_shard_size", 0),
        tensor_shape=tuple(item["tensor_shape"]) if "tensor_shape" in item else None,
        split_shape=tuple(item.get("param_split_shape", ())),
        indices_offset=tuple(item.get("indices_offset", ())),
        field=item["field"],
    )


def _encode_layout(spec: LayoutSpec) -> dict[str, object]:
    item = {
        "dev_matrix": spec.dev_matrix,
        "tensor_map": spec.flat_map,
        "opt_weight_shard_step": spec.shard_step,
        "opt_weight_shard_size": spec.shard_size,
        "tensor_shape": spec.tensor_shape,
        "param_split_shape": spec.split_shape or None,
        "indices_offset": spec.indices_offset or None,
        "field": spec.field,
    }
    return {key: value for key, value in item.items() if value is not None}


def _decode_groups(document: dict[str, Any], path: Location) -> GroupFile:
    check_schema(document, "groups", path)
    groups = tuple(Group(name, tuple(ranks)) for name, ranks in document[_GROUPS].items())
    restore = document.get(_RESTORE_RANKS)
    return GroupFile(path, groups, None if restore is None else tuple(restore))
