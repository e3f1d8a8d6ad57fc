import itertools
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from pgkit.tensors.box import Box
from pgkit.tensors.index import BoxIndex


@given(st.integers(0, 3), st.data())
def test_it_finds_what_trying_every_box_finds(axes, data):
    numbers = st.tuples(*[st.integers(0, 5)] * axes)
    box, *boxes = data.draw(st.lists(st.builds(Box, numbers, numbers), min_size=1, max_size=20))
    expected = [(n, shared) for n, other in enumerate(boxes) if (shared := other.intersect(box))]
    assert sorted(BoxIndex(boxes).overlapping(box)) == expected


def test_it_tries_only_the_boxes_that_overlap():
    places = itertools.product(range(12), range(32), (0, 80))
    boxes = [Box((*place, 0), (1, 1, 80, 200)) for place in places]
    index = BoxIndex(boxes)
    with mock.patch.object(Box, "intersect", autospec=True, side_effect=Box.intersect) as tried:
        assert all(list(index.overlapping(box)) == [(n, box)] for n, box in enumerate(boxes))
    assert tried.call_count == len(boxes)
