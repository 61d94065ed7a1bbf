"""Writing a strategy or group file in either encoding, and warning of what is lost."""

from collections import Counter
from typing import Literal

from stratckpt.errors import StratckptError, warn
from stratckpt.storage.location import STANDARD_STREAM, Location
from stratckpt.strategy import json, protobuf
from stratckpt.strategy.files import GroupFile, StrategyFile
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


def encode(file: StrategyFile | GroupFile, encoding: Encoding, *, pretty: bool = False) -> bytes:
    if isinstance(file, GroupFile):
        if encoding == "protobuf":
            return protobuf.encode_groups(file)
        _require_distinct([group.name for group in file.groups], file.path)
        return json.encode_groups(file, pretty=pretty)
    if encoding == "protobuf":
        _note_protobuf_losses(file)
        return protobuf.encode_strategy(file)
    _note_json_losses(file)
    return json.encode_strategy(file, pretty=pretty)


def _note_protobuf_losses(file: StrategyFile) -> None:
    if file.json_only:
        warn(f"protobuf has no place for {some(list(file.json_only), 5)}; left out")
    if shaped := [spec for _, spec in file.parameters if spec.tensor_shape is not None]:
        warn(f"protobuf has no place for {counted(len(shaped), 'tensor shape')}; left out")
        by_layout = {operator.parameter for operator in file.operators if not operator.cuts}
        if flat := [
            n for _, (n, s) in file.staged_parameters() if n in by_layout and not s.is_nested
        ]:
            warn(
                f"JSON may have flattened nested maps, as of {some(flat, 1)}, which stay flat; "
                "`convert --shapes-from RUN` nests them again"
            )


def _note_json_losses(file: StrategyFile) -> None:
    _require_distinct([parameter.name for parameter in file.parameters], file.path)
    repeats = Counter(operator.name for operator in file.operators)
    if repeated := [name for name, count in repeats.items() if count > 1]:
        warn(f"JSON holds one operator of each name; keeping the last of {some(repeated)}")
    if shapeless := [spec for _, spec in file.parameters if spec.tensor_shape is None]:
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
