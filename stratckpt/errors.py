"""What stratckpt raises, and warns with."""

import warnings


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
