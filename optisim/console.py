"""Progress and messages, which go to standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from optisim.devices import leads


def say(message: str) -> None:
    """Print a message to standard error, from the first process only."""
    if leads():
        print(message, file=sys.stderr, flush=True)


@contextmanager
def progress_bar(label: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Show a bar on a terminal, and yield the function that advances it."""
    console = Console(stderr=True)
    columns = TextColumn(label, markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, disable=not (console.is_terminal and leads())) as progress:
        task = progress.add_task(label, total=total, completed=done)
        yield lambda steps: progress.advance(task, steps)
