"""A layout's picture in the terminal."""

from collections.abc import Mapping, Sequence

import attrs
from rich.columns import Columns
from rich.console import Console
from rich.padding import Padding
from rich.rule import Rule
from rich.text import Text

from pgkit.cli.terminal import print_notes, table_of
from pgkit.layout import Layout
from pgkit.layout.drawing.nodes import crossing_warnings, distinct_roles, drawn_roles, spread_of
from pgkit.layout.drawing.picture import (
    Cell,
    Gap,
    Panel,
    headline,
    legend,
    module_heading,
    own_view,
    panel_of,
)
from pgkit.layout.ranks import abbreviate
from pgkit.layout.roles import DENSE_AXES, EXPERT_AXES


def print_layout(
    console: Console, layout: Layout, gpus_per_node: int, roles: Sequence[str], rank: int | None
) -> None:
    """Print the sizes, a panel for each role, a table of groups, and the warnings."""
    console.print(headline(layout, gpus_per_node), style="bold")
    grids = (("dense  ", DENSE_AXES, "gtp_remat"), ("experts", EXPERT_AXES, "expt_gtp_remat"))
    for name, axes, remat in grids:
        sharded = [remat] if getattr(layout, remat) > 1 else []
        sizes = (f"{axis} {getattr(layout, axis)}" for axis in (*axes, *sharded))
        console.print(name, " x ".join(sizes))
    if layout.vpp:
        console.print(f"Each stage holds {layout.vpp} model chunks.")
    drawn = roles or drawn_roles(layout)
    _print_panels(console, layout, gpus_per_node, drawn, rank)
    if rank is None:
        _print_spreads(console, layout, gpus_per_node, drawn)
    else:
        _print_groups(console, layout, gpus_per_node, roles or distinct_roles(layout), rank)
    if warnings := crossing_warnings(layout, gpus_per_node):
        console.print()
        print_notes(console, "Warning", "yellow", warnings)


def print_modules(
    console: Console,
    layouts: Mapping[str, Layout],
    gpus_per_node: int,
    roles: Sequence[str],
    rank: int | None,
) -> None:
    """Print each module's layout under its name."""
    for place, (name, layout) in enumerate(layouts.items()):
        if place:
            console.print()
        console.print(Rule(Text(module_heading(name, layout), "bold"), align="left", style="dim"))
        own_roles, own_rank = own_view(layout, roles, rank)
        if own_rank != rank:
            console.print(f"Rank {rank} is not a member.")
        print_layout(console, layout, gpus_per_node, own_roles, own_rank)


@attrs.frozen
class _Style:
    """How cells are written. Without enough colours, a cell names its group."""

    coloured: bool
    chosen: int | None
    rank_digits: int
    group_digits: int

    def cell(self, cell: Cell | None) -> Text:
        if cell is None:
            return Text(" " * len(self.cell(Cell(0, None, None))))
        number = f"{cell.rank:>{self.rank_digits}}"
        if self.coloured:
            paint = f"{cell.colour.ink} on {cell.colour.fill}" if cell.colour else "dim"
            return Text(
                f" {number}", f"{paint} bold underline" if cell.rank == self.chosen else paint
            )
        if self.chosen is not None:
            return Text(f"[{number}]" if cell.colour else f" {number} ")
        return Text(f" {number}:{'-' if cell.group is None else cell.group:<{self.group_digits}}")

    def legend(self, panels: Sequence[Panel]) -> str:
        if self.coloured:
            return legend(panels, self.chosen)
        if self.chosen is not None:
            return f"The groups of rank {self.chosen} are in brackets."
        return "Each cell is rank:group."


def _print_panels(
    console: Console, layout: Layout, gpus_per_node: int, roles: Sequence[str], rank: int | None
) -> None:
    coloured = console.color_system in ("256", "truecolor") and not console.no_color
    last = max(layout.ranks)
    most_groups = max(len(layout.groups(role)) for role in roles)
    style = _Style(coloured, rank, len(str(last)), len(str(most_groups - 1)))
    node_digits = len(str(last // gpus_per_node))
    room = (console.width - len("node  ") - node_digits) // len(style.cell(None))
    columns = next((count for count in (8, 4, 2) if count <= room), 1)
    panels = [panel_of(layout, role, gpus_per_node, columns=columns, rank=rank) for role in roles]
    texts = [Padding(_text(panel, style, node_digits), (0, 0, 1, 0)) for panel in panels]
    console.print(f"\n{style.legend(panels)}\n")
    console.print(Columns(texts, padding=(0, 3), equal=True))


def _text(panel: Panel, style: _Style, node_digits: int) -> Text:
    lines = [Text.assemble((f"{panel.role}:", "bold"), f" {panel.caption}")]
    node = None
    for row in panel.rows:
        if isinstance(row, Gap):
            lines.append(Text(f"... {row.ranks:,} ranks", "dim"))
            continue
        label = f"node {row.node:>{node_digits}} "
        label, node = " " * len(label) if row.node == node else label, row.node
        lines.append(Text.assemble(label, *map(style.cell, row.cells)))
    return Text("\n").join(lines)


def _print_spreads(
    console: Console, layout: Layout, gpus_per_node: int, roles: Sequence[str]
) -> None:
    rows = []
    for role in roles:
        spread, first = spread_of(layout, role, gpus_per_node), layout.groups(role)[0]
        rows.append((role, spread.size, spread.groups, spread.nodes, abbreviate(first)))
    headings = ("role", "size", "groups", "nodes", "first group")
    console.print(table_of(headings, rows, words=("role", "first group")))


def _print_groups(
    console: Console, layout: Layout, gpus_per_node: int, roles: Sequence[str], rank: int
) -> None:
    rows: list[Sequence[object]] = []
    for role in roles:
        if group := layout.group_of(role, rank):
            nodes = len({member // gpus_per_node for member in group})
            rows.append((role, group.index(rank), len(group), nodes, abbreviate(group)))
        else:
            rows.append((role, "", "", "", "not a member"))
    node, gpu = divmod(rank, gpus_per_node)
    console.print(f"Rank {rank} is GPU {gpu} of node {node}.\n", style="bold")
    headings = ("role", "index", "size", "nodes", "ranks")
    console.print(table_of(headings, rows, words=("role", "ranks")))
