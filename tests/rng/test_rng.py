import itertools

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from megatron.core import tensor_parallel

from pgkit import ConfigError, Layout, ProcessGroupCollection
from pgkit.rng.seeds import STREAMS, stream_seeds
from pgkit.testing import layouts, run_ranks
from pgkit.upstream.megatron import rng_tracker
from tests.models import DROPOUT, MOE, build, full_weights, provider, tiny_config, train

pytestmark = pytest.mark.newest
create = ProcessGroupCollection.create
NAMED = ("data-parallel", "tensor-parallel", "expert")


def must_agree(layout, stream, rank, vary_across_replicas=False):
    """The ranks that hold copies of what `rank` draws from `stream`."""
    role = {"tensor-parallel": ("dp_cp", None), "expert": ("expt_dp", None)}
    role = role.get(stream, ("tp_dp_cp", "tp"))[vary_across_replicas]
    return set(layout.group_of(role, rank)) if role else {rank}


@given(layouts(64), st.integers(), st.integers(0, 10**6), st.booleans())
def test_streams_share_a_seed_exactly_when_they_must_agree(layout, seed, iteration, vary):
    holders = {}
    for rank in layout.ranks:
        for stream, value in stream_seeds(layout, rank, seed, iteration, vary).items():
            holders.setdefault(value % 2**32, set()).add((stream, rank))  # as the CPU reads it
    assert {frozenset(held) for held in holders.values()} == {
        frozenset((stream, peer) for peer in must_agree(layout, stream, rank, vary))
        for stream, rank in itertools.product(STREAMS, layout.ranks)
    }


def test_neighbouring_seeds_and_iterations_share_no_stream():
    layout = Layout(tp=8, pp=8)
    seeds = [
        stream_seeds(layout, rank, seed, iteration)["tensor-parallel"]
        for rank, seed, iteration in itertools.product(layout.ranks, (0, 1, 100), (0, 1))
    ]
    assert len(set(seeds)) == len(seeds)


def draws(groups):
    drawn = {"default": torch.rand(4, device=groups.device).tolist()}
    for name in NAMED:
        with groups.rng.fork(name):
            drawn[name] = torch.rand(4, device=groups.device).tolist()
    return drawn


def first_draws(layout):
    with create(layout) as groups, groups.activate():
        groups.rng.seed(3)
        return draws(groups)


@settings(max_examples=5)
@given(layouts(world_size=4))
def test_real_draws_agree_exactly_on_replicas(layout):
    drawn = run_ranks(first_draws, 4, layout)
    for stream, rank in itertools.product(drawn[0], layout.ranks):
        same = {peer for peer in layout.ranks if drawn[peer][stream] == drawn[rank][stream]}
        assert same == must_agree(layout, stream, rank)


def check_isolation_and_state():
    first, second, unseeded = create(Layout()), create(Layout()), create(Layout())
    first.rng.seed(1)
    second.rng.seed(2)
    start = first.rng.state_dict()
    with first.activate():
        alone = [draws(first) for _ in range(3)]
    first.rng.load_state_dict(start)

    torch.manual_seed(5)
    outside = torch.rand(2, 4, device=first.device)[0]
    torch.manual_seed(5)
    with first.activate():
        mixed = [draws(first)]
        with second.activate():
            assert draws(second) != mixed[0]
            with first.activate():
                mixed.append(draws(first))
        with unseeded.activate():
            assert torch.rand(2, 4, device=first.device)[0].equal(outside)
        mixed.append(draws(first))
        assert mixed == alone
        first.rng.load_state_dict(start)
        with tensor_parallel.get_cuda_rng_tracker().fork():
            assert torch.rand(4, device=first.device).tolist() == alone[0]["tensor-parallel"]
    assert rng_tracker.live_tracker() is None
    with first.rng.fork("expert-parallel-rng"):  # Megatron's name, and outside activate()
        assert torch.rand(4, device=first.device).tolist() == alone[0]["expert"]


def test_collections_keep_their_streams_apart_and_restore_them():
    run_ranks(check_isolation_and_state, 1)


@pytest.mark.cuda
def test_streams_on_a_gpu():
    run_ranks(check_isolation_and_state, 1, backend="nccl")


@pytest.mark.ranks(2)
def test_an_unseeded_collection_stands_for_megatrons_own_tracker():
    with create(Layout(tp=2)) as groups, groups.activate():
        tensor_parallel.model_parallel_cuda_manual_seed(11)
        state, expected = groups.rng.state_dict(), draws(groups)
        generator = torch.Generator().manual_seed(11 + 2718 + dist.get_rank())
        assert expected["tensor-parallel"] == torch.rand(4, generator=generator).tolist()
        groups.rng.load_state_dict(state)
        assert (draws(groups), groups.rng.seeded, groups.rng.initial_seed) == (expected, False, 11)


@pytest.mark.ranks(1)
def test_a_layer_that_keeps_the_tracker_still_sees_later_seeds_and_loads():
    with create(Layout()) as groups, groups.activate():
        groups.rng.seed(1)
        kept = tensor_parallel.get_cuda_rng_tracker()  # as Transformer Engine's attention does
        groups.rng.seed(2)
        groups.rng.load_state_dict(groups.rng.state_dict())
        assert tensor_parallel.get_cuda_rng_tracker() is kept


@pytest.mark.ranks(1)
def test_bad_input():
    rng = create(Layout()).rng
    with pytest.raises(ConfigError, match="not seeded"):
        rng.fork().__enter__()
    with pytest.raises(ConfigError, match=r"seed=1\.5"):
        rng.seed(1.5)
    rng.seed(1)
    with pytest.raises(ConfigError, match="Did you mean 'tensor-parallel'"):
        rng.fork("tensor_parallel").__enter__()
    with pytest.raises(ConfigError, match="format version None"):
        rng.load_state_dict({})
    with pytest.raises(ConfigError, match="is from cuda"):
        rng.load_state_dict(rng.state_dict() | {"device": "cuda"})


@pytest.mark.ranks(4)
def test_stock_layers_draw_equal_replicas_and_different_experts():
    with create(Layout(4, tp=2, ep=2, expt_tp=1)) as groups, groups.activate():
        groups.rng.seed(1)
        config = tiny_config(groups.layout, **MOE, moe_shared_expert_intermediate_size=16)
        model = provider(config)(True, True, pg_collection=groups)  # no get_model, no broadcast
        experts = model.decoder.layers[0].mlp.experts
        assert (experts.ep_group, experts.tp_group) == (groups.ep, groups.expt_tp)
        weights = full_weights(model, groups)  # compares replicas: routers and shared experts too
    by_expert = weights["decoder.layers.mlp.experts.experts.linear_fc2.weight"].flatten(0, 1)
    assert len(by_expert.unique(dim=0)) == len(by_expert)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_recompute_replays_the_same_dropout(sequence_parallel):
    full = {"recompute_granularity": "full", "recompute_method": "uniform"}
    runs = []
    for options in (
        DROPOUT,
        DROPOUT | full | {"recompute_num_layers": 1},
        DROPOUT | {"recompute_granularity": "selective"},
        {},
    ):
        with create(Layout(tp=2)) as groups:
            model, optimizer = build(groups, sequence_parallel=sequence_parallel, **options)
            runs.append(train(model, optimizer, groups, [0]))
            full_weights(model, groups)
    assert runs[0] == runs[1] == runs[2] != runs[3]
