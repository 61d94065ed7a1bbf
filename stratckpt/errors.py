"""What stratckpt raises, and warns with."""

import errno
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


class StratckptError(Exception):
    """A job that cannot be done: where the fault is, what it is, and what to try next."""

    def __init__(self, message: str, *, where: object = "", hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.where = str(where)
        self.hint = hint

    def __str__(self) -> str:
        text = f"{self.where}: {self.message}" if self.where else self.message
        return f"{text}\n  hint: {self.hint}" if self.hint else text


class StratckptWarning(UserWarning):
    """Something that the user should know about a job that went on."""


def warn(message: str) -> None:
    warnings.warn(message, StratckptWarning, stacklevel=2)


@contextmanager
def concerning(path: object) -> Iterator[None]:
    """Name `path` in a system error, which otherwise has a descriptor or a temporary name."""
    try:
        yield
    except OSError as error:
        error.filename = path
        raise


@contextmanager
def as_stratckpt_error() -> Iterator[None]:
    """So that callers have one type to catch. A closed pipe is no failure, and passes."""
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
