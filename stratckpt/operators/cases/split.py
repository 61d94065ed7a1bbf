"""Reading the JSON case of `infer split`: a convolution, a chain of them, or one dim."""

from collections.abc import Mapping
from typing import Any

from stratckpt.operators.cases.shapes import read_shape
from stratckpt.operators.errors import CaseError
from stratckpt.operators.lite.chain import ChainSplit, Link, split_chain
from stratckpt.operators.lite.convolution import (
    MODE_DIMS,
    Convolution,
    ConvolutionSplit,
    split_convolution,
)
from stratckpt.operators.lite.pieces import Overlap
from stratckpt.storage.documents import check_schema

Split = ConvolutionSplit | ChainSplit | Overlap


def read_split_case(document: Any, where: object) -> Split:
    check_schema(document, "infer-split", where)
    if "convs" in document:
        height = document["height"]
        shape = read_shape((1, height, document.get("width", height), document.get("channels", 1)))
        links = [Link(**conv) for conv in document["convs"]]
        return split_chain(shape, links, document["ratio"], document.get("name", "conv"))
    if "size" in document:
        nothing = [0] * len(document["ratio"])
        top, bottom = (document.get(key, nothing) for key in ("extend_top", "extend_bottom"))
        return Overlap(document["size"], document["ratio"], top, bottom)
    conv = Convolution(
        read_shape(document["input_shape"]),
        read_shape(document["weight_shape"]),
        **{
            k: document[k] for k in ("stride", "pad_list", "group", "bias", "name") if k in document
        },
    )
    if "strategy" in document and document.keys() & {"mode", "ratio"}:
        raise CaseError("the case has a strategy, and also the mode or ratio that stand for one")
    strategy = document.get("strategy") or _strategy(document)
    return split_convolution(conv, strategy, document.get("dev_types", ["cpu", "gpu"]))


def _strategy(document: Mapping[str, Any]) -> list[list[list[int]]]:
    """Lite's table of ratios, from the short form: a mode and one ratio."""
    ratio, split = document["ratio"], MODE_DIMS[document["mode"]]
    return [
        [ratio if (tensor, dim) in split else [0] * len(ratio) for dim in range(4)]
        for tensor in range(2)
    ]
