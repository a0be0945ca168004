"""Progress bars with the time left, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

_SECONDS_BETWEEN_LINES = 30


@contextmanager
def progress_bar(title: str, total: int, *, show: bool) -> Iterator[Callable[[int], None]]:
    """Yield a function that adds finished work. A log file gets a line now and then instead."""
    console = Console(stderr=True)
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TextColumn("spent,"),
        TimeRemainingColumn(),
        TextColumn("left"),
        console=console,
        refresh_per_second=2,
        disable=not (show and console.is_terminal),
    )
    task = bar.add_task(title, total=total)
    last_line = time.monotonic()

    def advance(amount: int) -> None:
        nonlocal last_line
        bar.advance(task, amount)
        if show and bar.disable and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line, state = time.monotonic(), bar.tasks[0]
            seconds = state.time_remaining
            left = "" if seconds is None else f", {timedelta(seconds=seconds)} left"
            console.out(f"{title}: {state.percentage:.0f}%{left}", highlight=False)

    with bar:
        yield advance
