"""A bar that counts bytes, on a terminal."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as bars

from stratckpt.progress import Progress
from stratckpt.report.console import console


class _Bar(Progress):
    def __init__(self, display: bars.Progress) -> None:
        self._display = display
        self._task = display.add_task("", visible=False)

    def start(self, activity: str, total_bytes: int) -> None:
        self._display.reset(self._task, description=activity, total=total_bytes, visible=True)

    def advance(self, nbytes: int) -> None:
        self._display.advance(self._task, nbytes)


@contextmanager
def progress_bar() -> Iterator[Progress]:
    stream = console(stderr=True)
    if not stream.file.isatty():
        yield Progress()
        return
    columns = (
        bars.TextColumn("{task.description}"),
        bars.BarColumn(bar_width=None),
        bars.DownloadColumn(binary_units=True),
        bars.TransferSpeedColumn(),
        bars.TimeRemainingColumn(),
    )
    with bars.Progress(
        *columns, console=stream, transient=True, refresh_per_second=4, redirect_stdout=False
    ) as display:
        yield _Bar(display)
