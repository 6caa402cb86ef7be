"""A progress bar on standard error, where that is a terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from pcietopo.output.escape import printable
from pcietopo.output.terminal import make_console


@contextmanager
def progress_bar() -> Iterator[Callable[[float, str], None]]:
    """Yields a function that takes the share done, and words for what comes next."""
    console = make_console(stderr=True)
    if not console.is_terminal:
        yield lambda done, text: None
        return
    columns = BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    words = TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, words, console=console, transient=True)
    task = bar.add_task("", total=1)
    bar.start()
    try:
        yield lambda done, text: bar.update(task, completed=done, description=printable(text))
    finally:
        # A terminal that has gone must not cost the results.
        with suppress(OSError):
            bar.stop()
