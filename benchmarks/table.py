"""One measurement beside its peer's."""

from collections.abc import Mapping, Sequence
from importlib import import_module

import attrs
from rich import box
from rich.console import Console
from rich.table import Table


@attrs.frozen
class Row:
    """Less is better, so pgkit is ahead when `ratio` is above 1."""

    what: str
    unit: str
    pgkit: float
    peer_name: str
    peer: float

    @property
    def ratio(self) -> float:
        return self.peer / self.pgkit if self.pgkit else float("inf")


def rows_of(name: str) -> list[Row]:
    """Run the benchmark in module `name`."""
    return import_module(f"benchmarks.{name}").measure()


def print_table(sections: Mapping[str, Sequence[Row]]) -> None:
    """Print the rows of each benchmark, under its name, as one table."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, caption="ratio = peer / pgkit")
    for heading in ("benchmark", "what", "pgkit", "peer", "peer's", "ratio"):
        figure = heading in ("pgkit", "peer's", "ratio")
        table.add_column(heading, justify="right" if figure else "left", overflow="fold")
    for name, rows in sections.items():
        for number, row in enumerate(rows):
            table.add_row(
                "" if number else name,
                row.what,
                f"{_figure(row.pgkit)} {row.unit}",
                row.peer_name,
                f"{_figure(row.peer)} {row.unit}",
                f"{_figure(row.ratio)}x",
                end_section=number == len(rows) - 1,
            )
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 200  # a log keeps each row on one line
    console.print(table)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
