"""The ledger and the probe, without processes."""

from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pgkit.witness.ledger import Ledger, max_stages
from pgkit.witness.probe import Probe

CAPACITY = 5
ID_SETS = st.sets(st.integers(0, CAPACITY - 1))


@settings(max_examples=40)
@given(st.lists(st.integers(0, CAPACITY) | ID_SETS, max_size=12))
def test_the_ring_forgets_just_the_ids_that_it_hands_out(actions):
    ledger, steps, position = Ledger(CAPACITY, 1, 8, (0, 0, 0)), Counter(), 0
    for action in actions:
        if isinstance(action, set):
            ledger.record(torch.tensor(sorted(action), dtype=torch.long), None)
            steps.update(action)
            continue
        for handed_out in ledger.allocate(action).tolist():
            assert handed_out == position % CAPACITY
            position += 1
            steps[handed_out] = 0
    assert ledger.steps.tolist() == [steps[i] for i in range(CAPACITY)]
    assert ledger.at(0)[0].tolist() == [steps[i] > 0 for i in range(CAPACITY)]


@settings(max_examples=60)
@given(st.integers(1, 40), st.data())
def test_a_miss_is_exact_on_its_own_layout_and_never_lost_on_another(layers, data):
    before, after = (data.draw(st.integers(1, layers + 3)) for _ in range(2))
    places = data.draw(st.sets(st.integers(0, 2 * before - 1)))
    saved, loaded = (Ledger(1, n, max_stages(layers), (0, 0, 0)) for n in (before, after))
    saved.record(torch.tensor([0]), torch.tensor([[p in places] for p in range(2 * before)]))
    loaded.load_state_dict(saved.state_dict())
    assert {p for p in range(2 * before) if not saved.at(p)[0]} == places
    assert {p % 2 for p in range(2 * after) if not loaded.at(p)[0]} == {p % 2 for p in places}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_probe_changes_no_bit_and_its_gradient_neither_cancels_nor_overflows(dtype):
    info = torch.finfo(dtype)
    probe = Probe(0, torch.zeros(6, dtype=dtype), (0, 0), sequence_parallel=False)
    hidden = torch.full((2, 5, 2), -0.0, dtype=dtype, requires_grad=True)
    joined = probe(hidden, torch.tensor([0, 1, 2, 3, -1]).expand(2, 5))
    assert joined.signbit().all()
    by_id = [[[1, -1], [-1, 1]], [[0, 0], [0, -info.tiny]], [[info.max] * 2] * 2, [[0, 0]] * 2]
    grad = torch.tensor([*by_id, [[1, 1]] * 2], dtype=dtype).transpose(0, 1)
    joined.backward(grad)
    assert probe.rows.grad.tolist() == [1, 1, 1, 0, 0, 0]
    assert hidden.grad.equal(grad)


def test_a_long_sequence_needs_no_square_tensor():
    probe = Probe(0, torch.zeros(1), (0, 0), sequence_parallel=False)
    hidden = torch.ones(2**20, 1, 2)  # [s, s, h] would be 8 TiB
    probe(hidden, torch.zeros(2**20, 1, dtype=torch.long)).sum().backward()
    assert probe.rows.grad.tolist() == [1]
