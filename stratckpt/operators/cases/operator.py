"""Reading the JSON case of `infer op`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stratckpt.errors import warn
from stratckpt.operators.call import Call, as_strategy
from stratckpt.operators.cases.shapes import read_shape
from stratckpt.operators.cluster import Cluster
from stratckpt.operators.conv.search import Search
from stratckpt.operators.errors import CaseError
from stratckpt.operators.family import REPEATS_LAST, OperatorFamily
from stratckpt.operators.infer import family_of, suggestion
from stratckpt.operators.names import Naming
from stratckpt.storage.documents import check_schema
from stratckpt.text import counted, some

_SCHEMA = "infer-op"
_MODELLED_CONTEXT = {"pipeline_stages", "enable_alltoall", "search_mode"}
_IDLE_CONTEXT = """gradients_mean gradient_fp32_sync loss_repeated_mean parameter_broadcast
    all_reduce_fusion_config comm_fusion force_fp32_communication pipeline_result_broadcast
    strategy_ckpt_save_file group_ckpt_save_file dump_local_norm dump_local_norm_path
    dump_device_local_norm""".split()
"""Settings that concern gradients, fusion of collectives or files, and so change no layout."""
_IDLE_PRIM_ATTRS = (
    "recompute",
    "recompute_comm_op",
    "slice_activation",
    "fusion",
    "side_effect_mem",
)


@dataclass(frozen=True)
class OperatorCase:
    call: Call
    search: Search | None
    """Set if the case has no strategy, and so asks for the list of valid ones."""
    naming: Naming


def read_operator_case(document: Any, where: object, *, hashed: bool = True) -> OperatorCase:
    check_schema(document, _SCHEMA, where)
    op, context = document["op"], document.get("context", {})
    attrs = _attributes(document, family_of(op))
    # Check again: the constants in "extra" now have names, by which the schema knows their types.
    check_schema({**document, "attrs": attrs}, _SCHEMA, where)
    out_strategy = document.get("out_strategy")
    call = Call(
        op,
        tuple(map(read_shape, document["shapes"])),
        as_strategy(document.get("strategy") or ()),
        Cluster(document["devices"], document.get("rank", 0), context.get("pipeline_stages", 1)),
        attrs,
        None if out_strategy is None else as_strategy(out_strategy),
        alltoall=context.get("enable_alltoall", False),
        legacy=document.get("mindspore") == "1.5",
    )
    for key in ("weights", "int_inputs"):
        if max(document.get(key, ()), default=-1) >= len(call.shapes):
            raise CaseError(f"{key} is {document[key]}, for {counted(len(call.shapes), 'shape')}")
    _refuse_others("context", context, {*_MODELLED_CONTEXT, *_IDLE_CONTEXT})
    if "save" in document:
        warn(f'no strategy file is written to {document["save"]}; "saved" shows what it would hold')
    search = Search(
        document.get("search_mode", context.get("search_mode", Search.mode)),
        document.get("fully_use_devices", False),
        document.get("weights", Search.weights),
        document.get("element_size", Search.element_size),
    )
    naming = Naming(
        document.get("name", "op"), document.get("full_name", f"Default/{op}-op0"), hashed
    )
    return OperatorCase(call, search if document.get("strategy") is None else None, naming)


def _attributes(document: Mapping[str, Any], family: type[OperatorFamily]) -> dict[str, Any]:
    op, attrs, extra = document["op"], document.get("attrs", {}), document.get("extra", [])
    known = {*family.constants, *(family.attributes or ()), REPEATS_LAST}
    if len(extra) > len(family.constants):
        raise CaseError(
            f"{op} takes {counted(len(family.constants), 'constant argument')}; "
            f"extra has {len(extra)}"
        )
    # In MindSpore an unknown constructor argument fails, but add_prim_attr takes any name.
    if family.attributes is not None and (unknown := sorted(attrs.keys() - known)):
        raise CaseError(f"{op} has no attribute {unknown[0]!r}", hint=suggestion(unknown[0], known))
    added = document.get("prim_attrs", {})
    _refuse_others("prim_attrs", added, {*known, *_IDLE_PRIM_ATTRS})
    # A named attribute wins, so that a flag can override a case file's constant.
    constants = dict(zip(family.constants, extra, strict=False))
    return {**constants, **attrs, **{key: value for key, value in added.items() if key in known}}


def _refuse_others(section: str, given: Mapping[str, Any], allowed: set[str]) -> None:
    if others := sorted(given.keys() - allowed):
        raise CaseError(
            f"{section} has {some(others)}, which may change the result and is not modelled",
            hint=suggestion(others[0], allowed) or "remove it, if it makes no difference here",
        )
