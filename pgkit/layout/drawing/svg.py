"""A layout's picture as SVG."""

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING

import attrs

from pgkit.layout.drawing.nodes import (
    USUAL_GPUS_PER_NODE,
    crossing_warnings,
    drawn_roles,
    main_roles,
)
from pgkit.layout.drawing.picture import (
    MAX_DRAWN_RANKS,
    Cell,
    Gap,
    Panel,
    Row,
    headline,
    legend,
    module_heading,
    own_view,
    panel_of,
)

if TYPE_CHECKING:
    from pgkit.layout import Layout

# There is no background, so these must read on a white page and on a black one.
_GREY, _AMBER = "#737b85", "#b36b00"
_PAGE, _MARGIN, _LINE, _GUTTER = 1000, 8, 20, 20
_CHARACTER = 7  # an upper bound on the mean width at this font size, in any common font


def for_notebook(layout: "Layout") -> str | None:
    return draw(layout) if layout.world_size <= MAX_DRAWN_RANKS else None


def draw(
    layout: "Layout",
    gpus_per_node: int = USUAL_GPUS_PER_NODE,
    roles: Sequence[str] = (),
    rank: int | None = None,
) -> str:
    """One panel for each of `roles`, by default the layout's axes. `rank` picks out its groups."""
    return _document(_section(layout, gpus_per_node, roles, rank))


def draw_modules(
    layouts: Mapping[str, "Layout"], gpus_per_node: int, roles: Sequence[str], rank: int | None
) -> str:
    """The picture of each module's layout, one below the other."""
    parts, width, height = [], 0, 0
    for name, layout in layouts.items():
        own_roles, own_rank = own_view(layout, roles, rank)
        heading = f"{module_heading(name, layout)}. "
        section = _section(layout, gpus_per_node, own_roles, own_rank, heading)
        place = f'<g data-module="{escape(name)}" transform="translate(0 {height})">'
        parts += [place, *section.parts, "</g>"]
        width, height = max(width, section.width), height + section.height + _LINE
    return _document(_Section(f"Modules: {', '.join(layouts)}", parts, width, height - _LINE))


@attrs.frozen
class _Section:
    title: str
    parts: list[str]
    width: int
    height: int


def _section(
    layout: "Layout", gpus_per_node: int, roles: Sequence[str], rank: int | None, heading: str = ""
) -> _Section:
    panels = [panel_of(layout, r, gpus_per_node, rank=rank) for r in roles or drawn_roles(layout)]
    last = max(layout.ranks)
    cell = max(len(str(last)), 2) * _CHARACTER + 9
    label = len(f"node {last // gpus_per_node}") * _CHARACTER + 2
    columns = max(len(row.cells) for p in panels for row in p.rows if isinstance(row, Row))
    captions = (len(panel.role + panel.caption) + 3 for panel in panels)
    pitch = label + max(columns * cell, max(captions) * _CHARACTER) + _GUTTER
    bands = math.ceil(len(panels) / max(_PAGE // pitch, 1))
    across = math.ceil(len(panels) / bands)

    axes = (f"{axis} {getattr(layout, axis)}" for axis in main_roles(layout))
    title = f"{heading}{headline(layout, gpus_per_node)}: {', '.join(axes)}"
    subject = legend(panels, rank)
    width = max(across * pitch - _GUTTER, len(title) * (_CHARACTER + 2), len(subject) * _CHARACTER)

    parts = [_text(0, 14, title, 'font-size="14" font-weight="bold"'), _text(0, 32, subject)]
    y = 2 * _LINE
    for first in range(0, len(panels), across):
        band = panels[first : first + across]
        for place, panel in enumerate(band):
            parts += _panel(panel, place * pitch + label, y + _LINE, cell, rank)
        y += (max(len(panel.rows) for panel in band) + 2) * _LINE - _MARGIN
    for warning in crossing_warnings(layout, gpus_per_node):
        for line in textwrap.wrap(f"Warning: {warning}", width // _CHARACTER):
            y += _LINE
            parts.append(_text(0, y - 4, line, f'fill="{_AMBER}"'))
    return _Section(title, parts, width, y)


def _document(section: _Section) -> str:
    width, height = section.width + 2 * _MARGIN, section.height + 2 * _MARGIN
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{width}" height="{height}" '
        f'viewBox="-{_MARGIN} -{_MARGIN} {width} {height}" fill="{_GREY}" font-size="11" '
        'font-family="system-ui, Helvetica, Arial, sans-serif">'
    )
    return "\n".join(
        [opening, f"<title>{escape(section.title)}</title>", *section.parts, "</svg>\n"]
    )


def _panel(panel: Panel, x: int, y: int, width: int, rank: int | None) -> Iterator[str]:
    yield f'<g data-role="{escape(panel.role)}" text-anchor="middle">'
    yield (
        f'<text x="{x}" y="{y}" font-size="12" text-anchor="start">'
        f'<tspan font-weight="bold">{escape(panel.role)}:</tspan> {escape(panel.caption)}</text>'
    )
    node = None
    for line, row in enumerate(panel.rows):
        top = y + _MARGIN + line * _LINE
        if isinstance(row, Gap):
            yield _text(x, top + 13, f"... {row.ranks:,} ranks", 'text-anchor="start"')
            continue
        if row.node != node:
            node = row.node
            yield _text(x - 6, top + 13, f"node {node}", 'text-anchor="end"')
        for column, cell in enumerate(row.cells):
            if cell:
                yield _cell(cell, x + column * width, top, width - 2, cell.rank == rank)
    yield "</g>"


def _cell(cell: Cell, x: int, y: int, width: int, chosen: bool) -> str:
    paint = f'fill="{cell.colour.fill}"' if cell.colour else 'fill-opacity="0.12"'
    ink = f'fill="{cell.colour.ink if cell.colour else _GREY}"'
    if chosen:
        paint += f' stroke="{_AMBER}" stroke-width="3"'
    box = f'<rect x="{x}" y="{y}" width="{width}" height="{_LINE - 2}" rx="3" {paint}/>'
    return box + _text(x + width / 2, y + 13, str(cell.rank), ink)


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}"{style and " "}{style}>{escape(words)}</text>'
