import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pgkit.checkpoint.plan import Candidate, plan_writes
from pgkit.tensors.box import Box
from pgkit.tensors.coverage import tiling_fault
from pgkit.tensors.flat import split_box


@settings(max_examples=50)
@given(st.integers(1, 4), st.integers(1, 4), st.lists(st.integers(1, 9), min_size=1, max_size=9))
def test_each_element_gets_one_writer_and_replicas_share_the_work(tp, dp, widths):
    candidates = [
        [
            Candidate(
                f"w{i}", (tp, width), "f", Box((part, 0), (1, width)), width, not replica, True
            )
            for i, width in enumerate(widths)
        ]
        for replica in range(dp)
        for part in range(tp)
    ]
    plan = plan_writes(candidates)
    chosen = [
        [own[index] for index in indexes] for own, indexes in zip(candidates, plan, strict=True)
    ]
    writers = {f"w{i}": torch.zeros(tp, width) for i, width in enumerate(widths)}
    for candidate in (candidate for own in chosen for candidate in own):
        writers[candidate.key][candidate.box.slices_in(Box.whole(candidate.shape))] += 1
    assert all((counts == 1).all() for counts in writers.values())
    loads = [sum(candidate.nbytes for candidate in own) for own in chosen]
    assert max(loads) - min(loads) <= max(widths)


@settings(max_examples=50)
@given(st.lists(st.integers(1, 9), max_size=3).map(tuple), st.integers(1, 30))
def test_chunks_tile_their_box_and_are_small(shape, limit):
    chunks = split_box(Box.whole(shape), limit)
    assert tiling_fault(shape, chunks) is None
    assert all(chunk.numel <= limit for chunk in chunks)
