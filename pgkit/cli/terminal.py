"""The look that the commands share."""

from collections.abc import Collection, Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


def new_console(*, stderr: bool = False, width: int | None = None) -> Console:
    """A console that prints strings as they are: host names and paths are not markup."""
    return Console(markup=False, emoji=False, highlight=False, stderr=stderr, width=width)


def table_of(
    headings: Sequence[str], rows: Iterable[Sequence[object]], *, words: Collection[str]
) -> Table:
    """The columns named in `words` are set to the left. The others hold numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for heading in headings:
        table.add_column(heading, justify="left" if heading in words else "right", overflow="fold")
    for row in rows:
        table.add_row(*(f"{v:,}" if isinstance(v, int) else printable(str(v)) for v in row))
    return table


def print_notes(console: Console, label: str, style: str, notes: Iterable[str]) -> None:
    for note in notes:
        line = Text.assemble((f"{label}: ", f"bold {style}"), printable(note))
        console.print(line, soft_wrap=not console.is_terminal)  # one line each in a log


def printable(words: str) -> str:
    """`words` with the characters that would steer a terminal escaped."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in words)
