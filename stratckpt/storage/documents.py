"""Reading small files whole, and JSON checked against the schemas in `schemas/`."""

import json
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stratckpt.core.limits import MAX_DOCUMENT_BYTES
from stratckpt.findings import FormatError, SchemaError
from stratckpt.storage.location import STANDARD_STREAM, Location
from stratckpt.text import byte_size

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

_MAX_MESSAGE = 200
_MAX_FAULTS = 1000
_LONG_SECTION = 100


def read_document(path: Location, limit: int = MAX_DOCUMENT_BYTES) -> bytes:
    """The bytes of a file, or of standard input for `-`."""
    data = sys.stdin.buffer.read(limit + 1) if path == STANDARD_STREAM else path.read(limit)
    if data is None or len(data) > limit:
        raise FormatError(
            f"larger than the limit of {byte_size(limit)} for this kind of file",
            where=path,
            hint="check that it is not a weight file",
        )
    if not data:
        raise empty_file(path)
    return data


def empty_file(path: Location) -> FormatError:
    return FormatError("the file is empty", where=path, hint="copy or save it again")


def file_within(folder: Location, name: str, index: Location) -> Location:
    """A file that `index` names. Links are followed: model caches are made of them."""
    require_within([name], index)
    return folder / name


def require_within(names: Iterable[str], index: Location) -> None:
    """Raise if a file name in `index` leads out of the folder that it is relative to."""
    for name in names:
        parts = set(name.split("/"))
        if name.startswith("/") or ".." in parts or parts <= {"", "."} or "\0" in name:
            raise FormatError(
                f"the file name {name!r} points outside the folder",
                where=index,
                hint="names in an index are relative to its folder, and stay within it",
            )


def parse_json(data: bytes, where: object) -> Any:
    """Parse JSON with the standard library, which can see duplicate keys and takes a BOM."""
    try:
        document = json.loads(data, object_pairs_hook=_unique_keys)
        # An escaped half of a surrogate pair parses, but is not text.
        json.dumps(document, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise not_json(error, where) from None
    return document


def not_json(error: Exception, where: object) -> FormatError:
    hint = "mend the file, or save it again"
    return FormatError(f"not valid JSON: {error}", where=where, hint=hint)


def as_utf8(data: bytes, where: object) -> bytes:
    """JSON that an editor may have saved with a BOM or as UTF-16, for a stricter parser."""
    encoding = json.detect_encoding(data)
    try:
        return data if encoding == "utf-8" else data.decode(encoding).encode()
    except UnicodeError as error:
        raise not_json(error, where) from None


def read_json(path: Location, schema: str) -> Any:
    document = parse_json(read_document(path), path)
    check_schema(document, schema, path)
    return document


def check_schema(document: object, schema: str, where: object) -> None:
    """Raise unless `document` conforms to `schemas/<schema>.schema.json`."""
    if isinstance(document, dict):
        document = {key: _without_repeats(section) for key, section in document.items()}
    if faults := sorted(islice(schema_faults(document, schema), _MAX_FAULTS)):
        raise SchemaError(faults, where=where, hint=f"see schemas/{schema}.schema.json")


def schema_faults(document: object, schema: str) -> Iterator[tuple[str, str]]:
    for error in _validator(schema).iter_errors(document):  # type: ignore[arg-type]
        message = error.message
        if len(message) > _MAX_MESSAGE:  # It quotes the value, which may be the whole file.
            message = f"{message[: _MAX_MESSAGE // 2]} … {message[-_MAX_MESSAGE // 2 :]}"
        yield error.json_path, message


def schema_path(schema: str) -> Path:
    """Where a schema is: inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    root = package if (package / "schemas").is_dir() else package.parent
    return root / "schemas" / f"{schema}.schema.json"


def _without_repeats(section: object) -> object:
    """The first of each distinct item of a long section. Layers repeat, and the check is slow."""
    if not isinstance(section, dict) or len(section) < _LONG_SECTION:
        return section
    first_names = {repr(item): name for name, item in reversed(section.items())}
    return {name: section[name] for name in first_names.values()}


@cache
def _validator(schema: str) -> "Validator":
    from jsonschema import Draft202012Validator, validators

    # JSON Schema counts 2.0 as an integer, but the readers go on to index and multiply with it.
    types = Draft202012Validator.TYPE_CHECKER.redefine("integer", lambda _, x: type(x) is int)
    strict = validators.extend(Draft202012Validator, type_checker=types)  # type: ignore[no-untyped-call]
    validator: Validator = strict(json.loads(schema_path(schema).read_bytes()))
    return validator


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"duplicate key {key!r}")
    return members
