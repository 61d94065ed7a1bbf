"""Options that were given, but would have no effect on this call. Each is a usage error.

Each command has a function here that yields (flags, reason) for each case that holds. A test of the
input comes last in its condition, so that a call without those flags pays nothing for it.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from stratckpt.errors import StratckptError
from stratckpt.options import YAML_SUFFIXES

Given = Mapping[str, Any]
"""The value of each argument and each option that the user typed, by its name or long flag."""
Unused = Iterator[tuple[list[str], str]]

_FOR_RUNS = ("--strategy", "--step", "--whole")
_FOR_COPYING = ("--jobs", "--memory")
_FOR_DERIVING = (
    *("--output", "--force", "--format", "--config", "--devices", "--to", "--like", "--offset"),
    *("--dp", "--mp", "--pp", "--ep", "--cp", "--interleave", "--stage-layers"),
    *("--opt-shard", "--opt-exclude", "--opt-threshold", "--accept"),
)
_FOR_REWRITING = (*_FOR_DERIVING, "--trainer", "--new-batch")
_REFUSED_IN_DERIVING = ("--as", "--ranks", "--dry-run")


def refuse_unused_options(ctx: Any) -> None:
    given = {
        max(parameter.opts, key=len): ctx.params[parameter.name]
        for parameter in ctx.command.params
        if parameter.expose_value and ctx.get_parameter_source(parameter.name).name != "DEFAULT"
    }
    for flags, reason in _CASES.get(ctx.command.name, lambda _: ())(given):
        if flags:
            raise StratckptError(
                f"{', '.join(flags)} {'have' if flags[1:] else 'has'} no effect: {reason}",
                hint=f"leave out {' and '.join(flags)}",
            )


def _reshard(given: Given) -> Unused:
    used = _FOR_REWRITING if given["source"].lower().endswith(YAML_SUFFIXES) else _FOR_DERIVING
    others = set(given).difference(used, _REFUSED_IN_DERIVING, ["source"])
    yield from _without_weights(given, "source", *sorted(others))


def _show(given: Given) -> Unused:
    if "--steps" in given:
        others = "--step", "--rank", "--svg", *(() if "--stats" in given else ["--param"])
        yield _among(given, *others), "--steps lists every save"
    if "--stats" in given:
        yield _among(given, "--rank", "--svg"), "--stats reports on whole tensors"
    yield from _without_weights(given, "source", *_FOR_RUNS)
    yield from _verbose_json(given)
    yield from _without_yaml(given, "source")
    if "--svg" not in given:
        yield _among(given, "--force"), "only --svg writes a file"


def _degrees(given: Given) -> Unused:
    yield from _without_weights(given, "source", *_FOR_RUNS)
    yield from _verbose_json(given)


def _validate(given: Given) -> Unused:
    if "--resumes" in given:
        return
    flags = _among(given, *_FOR_RUNS, "--allow-missing", "--deep", *_FOR_COPYING)
    if flags and "--pre-commit" not in given and all(map(_lacks_weights, given.get("paths", ()))):
        yield flags, "there are no weights to check"


def _diff(given: Given) -> Unused:
    yield from _without_yaml(given, "a", "b")
    if "--values" in given:
        yield _among(given, "--verbose"), "--values always lists every tensor that differs"
        return
    yield (
        _among(given, "--names", "--model-option", *_FOR_COPYING),
        "only --values reads the tensors",
    )
    yield from _verbose_json(given)
    for side in "ab":
        yield from _without_weights(given, side, *(f"{flag}-{side}" for flag in _FOR_RUNS))
    if "--no-optimizer" in given and all(_lacks_weights(given[side]) for side in "ab"):
        yield ["--no-optimizer"], "neither side holds weights"


def _convert(given: Given) -> Unused:
    yield from _without_weights(given, "source", "--no-verify", *_FOR_COPYING)
    yield from _without_json(given, "--pretty")
    if "--shapes-from" in given and _encoding(given) == "safetensors":
        yield ["--shapes-from"], "the output is not a strategy"


def _merge(given: Given) -> Unused:
    if "--weights" in given:
        yield _among(given, "--pretty"), "the output is not JSON"
    else:
        yield _among(given, *_FOR_COPYING), "only --weights reads tensors"
        yield from _without_json(given, "--pretty")


_CASES: dict[str, Callable[[Given], Unused]] = {
    "reshard": _reshard,
    "show": _show,
    "degrees": _degrees,
    "validate": _validate,
    "diff": _diff,
    "convert": _convert,
    "merge": _merge,
}


def _among(given: Given, *flags: str) -> list[str]:
    return [flag for flag in flags if flag in given]


def _without_weights(given: Given, argument: str, *flags: str) -> Unused:
    if (typed := _among(given, *flags)) and _lacks_weights(given[argument]):
        yield typed, f"{given[argument]} holds no weights"


def _without_yaml(given: Given, *arguments: str) -> Unused:
    if not any(given[name].lower().endswith(YAML_SUFFIXES) for name in arguments):
        yield _among(given, "--devices"), "only a job's YAML needs it"


def _without_json(given: Given, *flags: str) -> Unused:
    if _encoding(given) in ("protobuf", "pb", "ckpt", "safetensors"):
        yield _among(given, *flags), "the output is not JSON"


def _encoding(given: Given) -> str:
    return str(given["--as"].value if "--as" in given else given["--output"].rpartition(".")[2])


def _verbose_json(given: Given) -> Unused:
    if given.get("--format") == "json":
        yield _among(given, "--verbose"), "JSON always lists everything"


def _lacks_weights(name: str) -> bool:
    """Whether this is surely a file without weights, or a folder of only such files."""
    from stratckpt.storage.listing import files_in
    from stratckpt.storage.location import locate
    from stratckpt.weights.files import SUFFIXES
    from stratckpt.weights.kinds import kind_of_file

    try:
        path = locate(name)
        if not path.is_dir():  # A pipe is not looked at, since it can be read only once.
            suspects = [path] if path.suffix not in YAML_SUFFIXES else []
            return path.is_file() and not any(kind_of_file(p).holds_weights for p in suspects)
        suspects = files_in(path, (*SUFFIXES, ".json"))
        has_only_files = bool(suspects) and not path.folders()
        return has_only_files and not any(kind_of_file(p).holds_weights for p in suspects)
    except (StratckptError, OSError):
        return False  # The command itself reports it.
