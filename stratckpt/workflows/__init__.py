"""One module for each command, which calls the layers below in order."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from stratckpt.arguments import checking_arguments
from stratckpt.errors import as_stratckpt_error
from stratckpt.storage.location import noting_inputs

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def command(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make a public function: it checks its arguments, notes its inputs and raises one error."""
    return as_stratckpt_error()(noting_inputs()(checking_arguments(function)))
