"""A progress bar on standard error."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn
from rich.table import Column


@contextlib.contextmanager
def progress_bar(label: str, total_bytes: int, *, show: bool) -> Iterator[Callable[[int], None]]:
    """Yields a function that counts bytes as done."""
    if not show:
        yield lambda _: None
        return
    text = TextColumn("{task.description}", markup=False)
    columns = (text, BarColumn(), DownloadColumn(table_column=Column(no_wrap=True)))
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total_bytes)
        yield lambda count: bar.advance(task, count)
