"""A bar that counts bytes, on a terminal."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from stratckpt.progress import Progress
from stratckpt.report.console import console

if TYPE_CHECKING:
    from rich import progress as bars


class _Bar(Progress):
    """A progress bar. It appears with the first activity: a command with none loads no bars."""

    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup

    def start(self, activity: str, total_bytes: int) -> None:
        display, task = self._shown
        display.reset(task, description=activity, total=total_bytes, visible=True)

    def advance(self, nbytes: int) -> None:
        display, task = self._shown
        display.advance(task, nbytes)

    @cached_property
    def _shown(self) -> tuple["bars.Progress", "bars.TaskID"]:
        from rich import progress as bars

        display = bars.Progress(
            bars.TextColumn("{task.description}"),
            bars.BarColumn(bar_width=None),
            bars.DownloadColumn(binary_units=True),
            bars.TransferSpeedColumn(),
            bars.TimeRemainingColumn(),
            console=console(stderr=True).rich,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
        )
        return self._cleanup.enter_context(display), display.add_task("", visible=False)


@contextmanager
def progress_bar() -> Iterator[Progress]:
    with ExitStack() as cleanup:
        yield _Bar(cleanup) if sys.stderr.isatty() else Progress()
