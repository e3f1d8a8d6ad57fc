import re
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.color import Color, ColorSystem

from pgkit import Layout
from pgkit.layout.drawing.nodes import crossing_warnings, distinct_roles
from pgkit.layout.drawing.picture import MAX_DRAWN_RANKS, PALETTE, Gap, panel_of
from pgkit.layout.drawing.svg import draw
from pgkit.layout.ranks import abbreviate
from pgkit.testing import layouts

SVG = "{http://www.w3.org/2000/svg}"
EVERYTHING = ("tp", "pp", "cp", "ep", "expt_tp", "order", "ranks")


def ranks_by_colour(picture, role):
    """Read back from the SVG: each rectangle is followed by its rank."""
    parts = list(ElementTree.fromstring(picture).find(f"{SVG}g[@data-role='{role}']"))
    found = defaultdict(set)
    for box, label in pairwise(parts):
        if box.tag == f"{SVG}rect" and box.get("fill"):
            found[box.get("fill")].add(int(label.text))
    return sorted(map(sorted, found.values()))


def test_the_readme_picture_is_current():
    stored = Path(__file__).parents[2] / "docs" / "layout.svg"
    assert stored.read_text() == draw(Layout(64, tp=8, pp=2, ep=4)), (
        "run: pgkit layout --world-size 64 --tp 8 --pp 2 --ep 4 --svg docs/layout.svg"
    )


@settings(max_examples=40)
@given(
    layouts(32, vary=EVERYTHING),
    st.sampled_from(distinct_roles(Layout())),
    st.sampled_from([3, 8, 72]),
)
def test_a_colour_is_exactly_one_group(layout, role, gpus_per_node):
    picture = draw(layout, gpus_per_node, [role])
    assert ranks_by_colour(picture, role) == sorted(map(sorted, layout.groups(role)))


def test_groups_past_the_palette_get_no_colour_and_the_picture_says_so():
    picture = draw(Layout(128, pp=2), roles=["pp"])
    assert ranks_by_colour(picture, "pp") == [[rank, rank + 64] for rank in range(32)]
    assert "colours its first 32" in picture


def test_a_chosen_rank_has_only_its_groups_coloured():
    picture = draw(Layout(16_384, tp=8, pp=4), rank=5000)
    assert ranks_by_colour(picture, "tp") == [list(range(5000, 5008))]
    assert ranks_by_colour(picture, "pp") == [[904, 5000, 9096, 13192]]


@settings(max_examples=40)
@given(layouts(2048), st.sampled_from(distinct_roles(Layout())), st.integers(1, 300), st.data())
def test_a_panel_stays_short_and_accounts_for_every_rank(layout, role, gpus_per_node, data):
    rank = data.draw(st.none() | st.sampled_from(layout.ranks))
    panel = panel_of(layout, role, gpus_per_node, rank=rank)
    assert len(panel.rows) <= 20
    following, drawn = 0, []
    for row in panel.rows:
        if isinstance(row, Gap):
            following += row.ranks
            continue
        for cell in row.cells:
            assert (cell.rank, row.node) == (following, following // gpus_per_node)
            drawn.append(following)
            following += 1
    assert following == layout.world_size
    assert (rank or 0) in drawn


def test_a_notebook_shows_the_same_picture():
    layout = Layout(tp=2, ranks=[9, 8, 20, 23])
    assert layout._repr_svg_() == draw(layout)
    assert ranks_by_colour(layout._repr_svg_(), "tp") == [[8, 9], [20, 23]]
    assert re.findall(r">node (\d+)<", draw(layout, roles=["tp"])) == ["1", "2"]


def test_a_notebook_gets_a_small_picture_or_none():
    assert len(Layout(16_384, tp=8, cp=2, pp=8, ep=8)._repr_svg_()) < 100_000
    assert Layout(MAX_DRAWN_RANKS + 1)._repr_svg_() is None


@pytest.mark.parametrize(
    ("layout", "gpus_per_node", "starts"),
    [
        (Layout(64, tp=8, pp=2, ep=4), 8, []),
        (Layout(6, tp=3), 8, []),
        (Layout(32, tp=16, expt_tp=1), 8, ["tp crosses nodes in 2 of 2"]),
        (Layout(32, tp=2, expt_tp=16), 8, ["expt_tp crosses nodes in 2 of 2"]),
        (Layout(12, tp=4, expt_tp=1), 6, ["tp crosses nodes in 1 of 3"]),
        (Layout(16, tp=2, expt_tp=1, order="dp-tp"), 8, ["tp crosses nodes in 8 of 8"]),
    ],
)
def test_tensor_groups_that_cross_nodes_are_warned_of(layout, gpus_per_node, starts):
    warnings = crossing_warnings(layout, gpus_per_node)
    assert [warning.partition(" groups")[0] for warning in warnings] == starts
    assert ("Warning" in draw(layout, gpus_per_node)) == bool(starts)


def test_colours_stay_distinct_in_a_terminal_with_256():
    numbers = {Color.parse(c.fill).downgrade(ColorSystem.EIGHT_BIT).number for c in PALETTE}
    assert len(numbers) == len(PALETTE)


def test_groups_are_abbreviated():
    assert abbreviate([5]) == "5"
    assert abbreviate([0, 1, 2, 8, 9]) == "0-2, 8-9"
    assert abbreviate(range(0, 64, 8)) == "0, 8, ..., 56"
    assert abbreviate([3, 2, 1]) == "3, 2, 1"
