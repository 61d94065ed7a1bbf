"""A Hugging Face model folder: whole tensors in numbered parts, config.json and a tokenizer."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.core.names import matches, natural_order
from stratckpt.errors import warn
from stratckpt.findings import FormatError
from stratckpt.forms import parts
from stratckpt.forms.form import Form, Request
from stratckpt.models.huggingface import CONFIG
from stratckpt.options import Reading
from stratckpt.planning.plan import Contents, Entry, OutputFile, Plan, Task, file_order
from stratckpt.record.occupants import Occupants
from stratckpt.storage.documents import parse_json, read_document
from stratckpt.storage.listing import files_in
from stratckpt.storage.location import Location
from stratckpt.weights.safetensors import INDEX_SUFFIX

PART_BYTES = 5_000_000_000
_ONLY_PART = "model.safetensors"
_INDEX = _ONLY_PART + INDEX_SUFFIX
_OWN_FILE = re.compile(rf"model(-[0-9]+-of-[0-9]+)?\.safetensors|{_INDEX}")
_COMPANIONS = """generation_config.json tokenizer* special_tokens_map.json added_tokens.json
    vocab.json vocab.txt merges.txt chat_template.* *.model *.tiktoken""".split()
_TEMPLATES = "additional_chat_templates"


class HuggingFace(Form):
    names = ("huggingface",)

    def recognises(self, path: Location) -> bool:
        return parts.part_index(path) is not None or _is_one_part(path)

    def open(self, path: Location, reading: Reading) -> Checkpoint:
        if parts.part_index(path):
            return parts.as_unsharded(parts.open_parts(path), reading)
        return parts.as_unsharded(parts.open_unindexed(path, [path / _ONLY_PART]), reading)

    def plan(self, request: Request) -> Plan:
        groups = list(_in_parts(request.assignment.entries[0], request.part_bytes or PART_BYTES))
        tasks: list[Task] = []
        weight_map: dict[str, str] = {}
        for number, entries in enumerate(groups):
            name = f"model-{number + 1:05d}-of-{len(groups):05d}.safetensors"
            held = Contents(
                "safetensors", sorted(entries, key=file_order), metadata={"format": "pt"}
            )
            file = OutputFile(name if len(groups) > 1 else _ONLY_PART, held)
            tasks.append(Task(number, (file,), stage=number))
            weight_map |= {entry.tensor.name: name for entry in entries}
        index = {"metadata": {"total_size": request.source.nbytes}, "weight_map": weight_map}
        return Plan(tasks, {_INDEX: encoded(index)} if len(groups) > 1 else {})

    def occupants(self, root: Location, request: Request, plan: Plan) -> Occupants:
        """The weights in `root`. transformers prefers a stale model.safetensors to an index."""
        if request.form not in self.names:
            return Occupants(others=[index.name] if (index := parts.part_index(root)) else [])
        found = [path.name for path in files_in(root, (".safetensors", ".json"))]
        own = list(filter(_OWN_FILE.fullmatch, found))
        return Occupants(own, [n for n in found if n.endswith(".safetensors") and n not in own])


def config_path(model: Location) -> Location:
    """The config.json of a model folder, or of a file in one. A .json file is itself the one."""
    if model.is_dir():
        return model / CONFIG
    return model if model.suffix == ".json" or not model.exists() else model.parent / CONFIG


def read_config(path: Location) -> dict[str, Any]:
    config = parse_json(read_document(path), path)
    if not isinstance(config, dict):
        raise FormatError("this is JSON, but not a model's config", where=path)
    return config


def companions(folder: Location, config: dict[str, Any]) -> dict[str, bytes]:
    """The tokenizer's files, and a model's own code where it has some."""
    files = files_in(folder)
    found = {path.name: _read(path) for path in files if matches(path.name, _COMPANIONS)}
    if (folder / _TEMPLATES).is_dir():
        found |= {f"{_TEMPLATES}/{p.name}": _read(p) for p in files_in(folder / _TEMPLATES)}
    if "auto_map" in config or b'"auto_map"' in found.get("tokenizer_config.json", b""):
        found |= {path.name: _read(path) for path in files if path.suffix == ".py"}
    if not any(name.startswith(("tokenizer", "vocab")) for name in found):
        warn(f"{folder} has no tokenizer files to copy")
    return found


def encoded(document: object) -> bytes:
    """JSON as transformers writes it, which may have `Infinity` and integers of any size."""
    return (json.dumps(document, ensure_ascii=False, indent=2, sort_keys=True) + "\n").encode()


def _is_one_part(folder: Location) -> bool:
    """Whether a folder has model.safetensors beside other weights, which transformers skips."""
    is_model = (folder / _ONLY_PART).is_file() and (folder / CONFIG).is_file()
    return is_model and len(files_in(folder, (".safetensors",))) > 1


def _read(path: Location) -> bytes:
    return read_document(path) if path.status().size else b""


def _in_parts(entries: Sequence[Entry], limit: int) -> Iterator[list[Entry]]:
    """Group tensors by name into parts. A part passes `limit` only if its one tensor does."""
    part: list[Entry] = []
    size = 0
    for entry in sorted(entries, key=lambda entry: natural_order(entry.tensor.name)):
        if part and size + entry.tensor.nbytes > limit:
            yield part
            part, size = [], 0
        part.append(entry)
        size += entry.tensor.nbytes
    yield part
