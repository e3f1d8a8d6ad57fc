import itertools
import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pgkit.tensors.box import Box
from pgkit.tensors.coverage import tiling_fault
from pgkit.tensors.flat import boxes_of_range

shapes = st.lists(st.integers(1, 4), max_size=4).map(tuple)


@settings(max_examples=200)
@given(shapes, st.data())
def test_a_flat_range_becomes_boxes_in_order(shape, data):
    numel = math.prod(shape)
    start, stop = sorted(data.draw(st.tuples(st.integers(0, numel), st.integers(0, numel))))
    numbered = torch.arange(numel).view(shape)
    boxes = boxes_of_range(shape, start, stop)
    runs = [numbered[box.slices_in(Box.whole(shape))].flatten().tolist() for box in boxes]
    assert list(itertools.chain(*runs)) == list(range(start, stop))
    assert all(runs)
    assert len(boxes) <= max(1, 2 * len(shape) - 1)


@settings(max_examples=300)
@given(shapes, st.data())
def test_the_verdict_is_that_of_counting(shape, data):
    numel = math.prod(shape)
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, numel), max_size=4))), numel]
    tiles = [box for a, b in itertools.pairwise(cuts) for box in boxes_of_range(shape, a, b)]
    dropped = data.draw(st.lists(st.sampled_from(tiles), max_size=1))
    doubled = data.draw(st.lists(st.sampled_from(tiles), max_size=1))
    boxes = [box for box in tiles if box not in dropped] + doubled
    counts = torch.zeros(shape, dtype=torch.int)
    for box in boxes:
        counts[box.slices_in(Box.whole(shape))] += 1
    wrong = (counts != 1).nonzero().tolist()
    fault = tiling_fault(shape, boxes)
    if wrong:
        count = int(counts[tuple(wrong[0])])
        assert fault.startswith(f"element {tuple(wrong[0])} is in {count or 'no'} part")
    else:
        assert fault is None


def test_a_box_outside_is_named():
    assert "lies outside (4,)" in tiling_fault((4,), [Box((2,), (3,))])
    assert "lies outside" in tiling_fault((4,), [Box((0, 0), (4, 1))])


def test_an_empty_tensor_needs_no_box():
    assert tiling_fault((0, 3), []) is None
