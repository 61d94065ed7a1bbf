"""What stratckpt raises, and warns with.

Messages are written for the command line. On the way out to a Python caller, each flag that they
name becomes the keyword that does the same.
"""

import copyreg
import errno
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from stratckpt.keywords import as_keywords

_is_on_command_line = False  # Not a ContextVar, which worker threads would not inherit.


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
    """A context in which messages name flags, and not Python keywords."""
    global _is_on_command_line
    before, _is_on_command_line = _is_on_command_line, True
    try:
        yield
    finally:
        _is_on_command_line = before


@contextmanager
def as_stratckpt_error() -> Iterator[None]:
    """Turn a system error into a `StratckptError`, and word either for the caller.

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
    return text if _is_on_command_line else as_keywords(text)
