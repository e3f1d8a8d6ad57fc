"""What a picture of a layout holds, in a terminal or as SVG: a panel of ranks for each role."""

import colorsys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import attrs

from pgkit.layout.drawing.nodes import counted, node_count
from pgkit.layout.ranks import abbreviate

if TYPE_CHECKING:
    from pgkit.layout import Layout

MAX_DRAWN_RANKS = 2**18
_MOST_ROWS = 16


@attrs.frozen
class Colour:
    fill: str
    ink: str


def _colour(hue: int, lightness: float, saturation: float) -> Colour:
    channels = colorsys.hls_to_rgb(hue / 360, lightness, saturation)
    fill = "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)
    return Colour(fill, "#ffffff" if lightness < 0.4 else "#000000")


# No two groups in a panel share a colour. Those past the palette's end get none.
PALETTE = tuple(
    _colour(hue, lightness, saturation)
    for lightness, saturation in ((0.64, 0.75), (0.29, 0.7), (0.84, 0.9), (0.52, 0.35))
    for hue in (212, 26, 125, 325, 55, 265, 178, 0)
)


@attrs.frozen
class Cell:
    """A rank. `group` is an index into `layout.groups(role)`, or `None` if the rank is in none."""

    rank: int
    group: int | None
    colour: Colour | None


@attrs.frozen
class Row:
    """Neighbouring GPUs of one node. A GPU that the layout does not use is `None`."""

    node: int
    cells: tuple[Cell | None, ...]


@attrs.frozen
class Gap:
    """Ranks that are left out."""

    ranks: int


@attrs.frozen
class Panel:
    role: str
    caption: str
    rows: tuple[Row | Gap, ...]
    out_of_colours: bool


def headline(layout: "Layout", gpus_per_node: int) -> str:
    nodes = counted(node_count(layout, gpus_per_node), "node")
    return f"{counted(layout.world_size, 'rank')} on {nodes} of {counted(gpus_per_node, 'GPU')}"


def module_heading(name: str, layout: "Layout") -> str:
    return f"{name}: rank{'s' * (layout.world_size > 1)} {abbreviate(layout.ranks)}"


def own_view(
    layout: "Layout", roles: Sequence[str], rank: int | None
) -> tuple[list[str], int | None]:
    """Of the roles and the rank that were chosen for all modules, those that this one has."""
    is_member = rank is not None and rank in layout.ranks
    return [role for role in roles if layout.groups(role)], rank if is_member else None


def legend(panels: Sequence[Panel], rank: int | None) -> str:
    if rank is not None:
        return f"The groups of rank {rank} are coloured."
    if any(panel.out_of_colours for panel in panels):
        return f"Ranks of one colour form a group. A panel colours its first {len(PALETTE)}."
    return "Ranks of one colour form a group."


def panel_of(
    layout: "Layout", role: str, gpus_per_node: int, *, columns: int = 8, rank: int | None = None
) -> Panel:
    """The ranks by node, in rows of at most `columns`. With `rank`, only its group is coloured."""

    def row_start(member: int) -> int:
        return member - member % gpus_per_node % columns

    groups = layout.groups(role)
    group_of = {member: index for index, group in enumerate(groups) for member in group}
    by_row: dict[int, list[int]] = {}
    for member in sorted(layout.ranks):
        by_row.setdefault(row_start(member), []).append(member)
    starts = list(by_row)

    shown = set(starts)
    if len(starts) > _MOST_ROWS:
        focus = groups[0][0] if rank is None else rank
        peers = sorted({row_start(peer) for peer in layout.group_of(role, focus) or ()})
        shown = _telling_rows(starts, [row_start(focus), *peers[:3], *peers[-1:]])

    members = (member for start in sorted(shown) for member in by_row[start])
    coloured = dict.fromkeys(map(group_of.get, members if rank is None else [rank]))
    coloured.pop(None, None)
    colours = dict(zip(coloured, PALETTE, strict=False))

    def cell(member: int) -> Cell:
        return Cell(member, group_of.get(member), colours.get(group_of.get(member)))

    rows: list[Row | Gap] = []
    for start, present in by_row.items():
        if start in shown:
            slots = range(start, present[-1] + 1)
            cells = tuple(cell(slot) if slot in present else None for slot in slots)
            rows.append(Row(start // gpus_per_node, cells))
        elif isinstance(gap := rows[-1], Gap):
            rows[-1] = Gap(gap.ranks + len(present))
        else:
            rows.append(Gap(len(present)))
    caption = f"{counted(len(groups), 'group')} of {len(groups[0]):,}"
    return Panel(role, caption, tuple(rows), out_of_colours=len(coloured) > len(PALETTE))


def _telling_rows(starts: Sequence[int], wanted: Sequence[int]) -> set[int]:
    """The ends and the `wanted` rows, each with the next, which shows how the pattern goes on."""
    places = {0, len(starts) - 2, *map(starts.index, wanted)}
    places |= {place + 1 for place in places}
    places |= {place + 1 for place in places if place + 2 in places}  # a gap of one saves nothing
    return {starts[place] for place in places if place < len(starts)}
