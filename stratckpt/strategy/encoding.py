"""Writing a strategy or group file in either encoding, unless that would change a layout."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Literal

from stratckpt.errors import StratckptError, warn
from stratckpt.findings import Problem
from stratckpt.risks import Risk
from stratckpt.storage.location import STANDARD_STREAM, Location
from stratckpt.strategy import json, protobuf
from stratckpt.strategy.files import UNKNOWN_FIELDS, GroupFile, StrategyFile
from stratckpt.text import counted, some

Encoding = Literal["json", "protobuf"]


def encoding_for(output: Location, asked: str | None, for_a_pipe: Encoding) -> Encoding:
    """MindSpore reads a name that ends in .json as JSON, and any other as protobuf."""
    suffix = output.suffix
    if asked not in (None, "json", "protobuf") or suffix == ".safetensors":
        raise StratckptError(
            f"a strategy or group file cannot become {asked or 'safetensors'} weights",
            where=output,
            hint="write a .json or .ckpt file, or give --as json or --as protobuf",
        )
    if asked is None:
        return (
            for_a_pipe if output == STANDARD_STREAM else "json" if suffix == ".json" else "protobuf"
        )
    if suffix in (".json", ".ckpt") and (suffix == ".json") != (asked == "json"):
        raise StratckptError(f"MindSpore would not read this name as {asked}", where=output)
    return "json" if asked == "json" else "protobuf"


def encode(
    file: StrategyFile | GroupFile,
    encoding: Encoding,
    accepted: Collection[Risk] = (),
    *,
    pretty: bool = False,
    are_maps_fitted: bool = False,
) -> bytes:
    """A file's bytes in `encoding`. Raises if a layout would be lost, unless that is accepted.

    `are_maps_fitted` says that real shapes have shown which tensor maps are nested.
    """
    for problem in _losses(file, encoding, are_maps_fitted):
        Risk.LOST_LAYOUTS.refuse(problem, accepted)
    if isinstance(file, GroupFile):
        if encoding == "protobuf":
            return protobuf.encode_groups(file)
        _require_distinct([group.name for group in file.groups], file.path)
        return json.encode_groups(file, pretty=pretty)
    _note_shapes(file, encoding)
    if encoding == "protobuf":
        return protobuf.encode_strategy(file)
    _require_distinct([parameter.name for parameter in file.parameters], file.path)
    return json.encode_strategy(file, pretty=pretty)


def _losses(
    file: StrategyFile | GroupFile, encoding: Encoding, are_maps_fitted: bool
) -> Iterator[Problem]:
    """What a loader would miss, or read otherwise, in the other encoding."""
    if file.has_unknown_fields:
        yield Problem(f"{UNKNOWN_FIELDS}, and the output would lack them", file.path)
    if isinstance(file, GroupFile):
        return
    if encoding == "json":
        repeats = Counter(operator.name for operator in set(file.operators))
        if rivals := sorted(name for name, count in repeats.items() if count > 1):
            message = f"JSON holds one operator of each name, and those named {some(rivals)} differ"
            yield Problem(message, file.path)
        return
    if sections := [name for name, section in file.json_only.items() if section]:
        yield Problem(f"protobuf has no place for {some(sections, 5)}", file.path)
    by_layout = {operator.parameter for operator in file.operators if not operator.cuts}
    doubtful = (item for _, item in file.staged_parameters() if item.name in by_layout)
    if flat := [name for name, spec in doubtful if spec.may_be_flattened and not are_maps_fitted]:
        message = (
            f"JSON may have flattened the nested map of {some(flat, 1)}, which would stay flat"
        )
        yield Problem(message, file.path, hint="`convert --shapes-from RUN` nests it again")


def _note_shapes(file: StrategyFile, encoding: Encoding) -> None:
    """Warn of tensor shapes that are dropped or missing.

    Only JSON has them; no layout needs them.
    """
    shapeless = [spec for _, spec in file.parameters if spec.tensor_shape is None]
    if encoding == "protobuf" and (shaped := len(file.parameters) - len(shapeless)):
        warn(f"protobuf has no place for {counted(shaped, 'tensor shape')}; left out")
    elif encoding == "json" and shapeless:
        nested = any(spec.is_nested for spec in shapeless)
        warn(
            f"no tensor_shape for {counted(len(shapeless), 'layout')}, which MindSpore's compiler "
            f"needs to load JSON{', and without which nested maps stay flattened' * nested}; "
            "`convert --shapes-from` supplies them"
        )


def _require_distinct(names: list[str], path: Location) -> None:
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise StratckptError(f"{name} is in it {count} times; JSON can hold one", where=path)
