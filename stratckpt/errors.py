"""What stratckpt raises, and warns with.

Messages are written for the command line. On the way out to a Python caller, each flag that they
name becomes the keyword that does the same.
"""

import copyreg
import errno
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_ON_COMMAND_LINE = ContextVar("on_command_line", default=False)
_SAME_NAME = [
    "config",
    "devices",
    "dp",
    "cp",
    "ep",
    "mp",
    "pp",
    "dtype",
    "exclude",
    "fused",
    "fused-fixed",
    "include",
    "interleave",
    "jobs",
    "like",
    "memory",
    "model",
    "names",
    "offset",
    "opt-exclude",
    "opt-shard",
    "param",
    "part-size",
    "rank",
    "ranks",
    "rename",
    "replicas",
    "scheduler",
    "shapes-from",
    "stage-layers",
    "step",
    "strategy",
    "to",
    "vocab",
    "atol",
    "rtol",
]
_SWITCHES = [
    "allow-missing",
    "deep",
    "dry-run",
    "force",
    "keep-unlisted",
    "link",
    "pretty",
    "remove-redundancy",
    "strict",
    "whole",
]
_KEYWORDS = {
    **{flag: f"{flag.replace('-', '_')}=" for flag in _SAME_NAME},
    **{flag: f"{flag.replace('-', '_')}=True" for flag in _SWITCHES},
    "as": "form=",
    "counter": "counters=",
    "global-batch-size": "counters=global_batch_size:",
    "model-option": "model_options=",
    "no-optimizer": "optimizer=False",
    "no-verify": "verify=False",
    "opt-threshold": "opt_threshold_kib=",
    "values": "diff_values()",
    "weights": "merge_weights()",
}
# A command in backticks stays as it is. The second group is a value, as in `--replicas first`.
_FLAG = re.compile(
    r"`[^`]*`|(?<![\w/.-])--([a-z]+(?:-[a-z]+)*)(?![\w/-])"
    r"( (?:[0-9][0-9_]*|[A-Z]+|first|full|json|protobuf|ckpt|safetensors|checkpoint2|unified"
    r"|huggingface|mindformers)\b(?!=))?"
)


class StratckptError(Exception):
    """A command that cannot be done: where the fault is, what it is, and what to try next."""

    def __init__(self, message: str, *, where: object = "", hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.where = str(where)
        self.hint = hint

    def __str__(self) -> str:
        text = f"{self.where}: {self.message}" if self.where else self.message
        return f"{text}\n  hint: {self.hint}" if self.hint else text

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickle without `__init__`, whose arguments differ between subclasses."""
        return copyreg.__newobj__, (type(self), *self.args), vars(self)  # type: ignore[attr-defined]


class StratckptWarning(UserWarning):
    """Something that the user should know about a command that went on."""


def warn(message: str) -> None:
    warnings.warn(_for_caller(message), StratckptWarning, stacklevel=2)


def require_file_name(output: object) -> None:
    """Refuse `dir/` where one file is written. Call it first: a parsed path has lost its slash."""
    if isinstance(output, str) and output.rpartition("/")[2] in ("", ".", ".."):
        raise StratckptError(
            "the output is one file, but this names a folder",
            where=output,
            hint="add a file name",
        )


@contextmanager
def concerning(path: object) -> Iterator[None]:
    """Name `path` in a system error, which otherwise has a descriptor or a temporary name."""
    try:
        yield
    except OSError as error:
        error.filename = str(path)
        raise


@contextmanager
def on_command_line() -> Iterator[None]:
    """Within this, messages keep their flags."""
    token = _ON_COMMAND_LINE.set(True)
    try:
        yield
    finally:
        _ON_COMMAND_LINE.reset(token)


@contextmanager
def as_stratckpt_error() -> Iterator[None]:
    """The way out for every failure, so that callers have one type to catch.

    A closed pipe is not a failure, and passes through.
    """
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        raise StratckptError(
            error.strerror or str(error),
            where=error.filename or "",
            hint="make room, and run the same command again" if is_full else "",
        ) from error
    except StratckptError as error:
        error.message, error.hint = _for_caller(error.message), _for_caller(error.hint)
        error.args = (error.message,)
        raise


def _for_caller(text: str) -> str:
    """
    >>> _for_caller("--force replaces it; or pick a --step, or give --replicas first")
    "force=True replaces it; or pick a step=, or give replicas='first'"
    """
    return text if _ON_COMMAND_LINE.get() else _FLAG.sub(_keyword, text)


def _keyword(found: re.Match[str]) -> str:
    keyword, value = _KEYWORDS.get(found[1]), found[2] or ""
    if keyword is None:
        return found[0]
    if not keyword.endswith(("=", ":")):
        return keyword + value
    value = repr(value.strip()) if value.islower() or "_" in value else value.strip()
    if keyword.endswith(":"):
        name, _, key = keyword[:-1].partition("=")
        return f"{name}={{{key!r}: {value or '…'}}}"
    return keyword + value
