import gc
import weakref
from types import SimpleNamespace

import pytest
import torch

from pgkit import ConfigError, Layout, ProcessGroupCollection
from pgkit.models.record import sync_params
from pgkit.testing import run_ranks
from pgkit.training import (
    compute_log_probs,
    get_model,
    get_optimizer,
    load_megatron_optimizer,
    load_megatron_param_and_grad,
    offload_megatron_optimizer,
    offload_megatron_param_and_grad,
    wrap_model,
)
from pgkit.upstream.megatron.wrappers import flat_buffers, inner_optimizers, restore_grad_hooks
from tests.models import BF16, DROPOUT, MOE, OVERLAP, global_batch, provider, tiny_config, train

create = ProcessGroupCollection.create


def address(tensor):
    return tensor.untyped_storage().data_ptr()


def partly_frozen(groups, ddp, precision):
    groups.rng.seed(1)
    config = tiny_config(groups.layout, **MOE, **DROPOUT, **precision)
    model = get_model(provider(config), wrap_with_ddp=False, groups=groups)
    for name, parameter in model[0].named_parameters():
        parameter.requires_grad = "layers.1." not in name
    model = wrap_model(model, ddp_config=ddp)
    return model, get_optimizer(model, {"lr": 1e-3})


def small(step):
    return global_batch(step, ((1, 8),) * 4)


def round_trip(layout, ddp, precision):
    with create(layout) as groups:
        model, optimizer = partly_frozen(groups, ddp, precision)
        expected = train(model, optimizer, groups, [0], small)
        sync_params(model)
        weights = [p.detach().cpu().clone() for p in model[0].parameters()]
        expected += train(model, optimizer, groups, [1, 2], small)

        model, optimizer = partly_frozen(groups, ddp, precision)
        steps = train(model, optimizer, groups, [0], small)
        parameters, flats = list(model[0].parameters()), flat_buffers(model[0])
        trained = [p for p in parameters if p.requires_grad]
        gradients = [p.main_grad.clone() for p in trained]
        buffers = [t for flat in flats for t in (flat.param_data, flat.grad_data) if t is not None]
        state = [s["exp_avg"] for o in inner_optimizers(optimizer) for s in o.state.values()]
        masters = [p.main_param for p in trained if getattr(p, "main_param", None) is not None]
        assert bool(masters) == bool(precision)
        moved = [*parameters, *state, *masters, *(p.main_grad for p in trained)]
        storages = [weakref.ref(t.untyped_storage()) for t in moved + buffers]
        for _ in range(2):
            offload_megatron_optimizer(optimizer)
            offload_megatron_param_and_grad(model, offload_grad=True)
        assert [t.untyped_storage().nbytes() for t in buffers] == [0] * len(buffers)
        assert len(trained) < len(parameters)
        assert all(storage() is None for storage in storages)
        away = [t.data for t in moved]
        torch.testing.assert_close([p.detach() for p in parameters], weights, rtol=0, atol=0)

        with pytest.raises(ConfigError, match="model is offloaded"):
            compute_log_probs(model, small(0))
        load_megatron_param_and_grad(model, groups.device)
        compute_log_probs(model, small(0))
        with pytest.raises(ConfigError, match="load_grad=True"):
            train(model, optimizer, groups, [1])
        for _ in range(2):
            load_megatron_param_and_grad(model, 0, load_grad=True)
        with pytest.raises(ConfigError, match="optimizer is offloaded"):
            train(model, optimizer, groups, [1])
        for _ in range(2):
            load_megatron_optimizer(optimizer)

        assert not {address(t) for t in away} & {address(t) for t in moved}
        views = [p.main_grad for p in trained] + trained * (flats[0].param_data is not None)
        assert {address(view) for view in views} == {address(buffer) for buffer in buffers}
        torch.testing.assert_close([p.main_grad for p in trained], gradients, rtol=0, atol=0)
        assert steps + train(model, optimizer, groups, [1, 2], small) == expected


@pytest.mark.parametrize(
    ("layout", "ddp", "precision"),
    [
        pytest.param(Layout(ep=2), OVERLAP, BF16, marks=pytest.mark.newest),
        (Layout(2), None, {}),
        (Layout(ep=2), {"use_distributed_optimizer": False}, BF16),
    ],
)
def test_everything_moves_and_training_goes_on_bit_for_bit(layout, ddp, precision):
    run_ranks(round_trip, 2, layout, ddp, precision)


def views_follow(groups, ddp, precision):
    model, optimizer = partly_frozen(groups, ddp, precision)
    train(model, optimizer, groups, [0], small)
    (chunk,), inners = model, inner_optimizers(optimizer)
    trained = [p for p in chunk.parameters() if p.requires_grad]

    def views():
        found = [t for t in chunk.state_dict().values() if isinstance(t, torch.Tensor)]
        found += [p.data.flatten()[1:] for p in trained] + [p.main_grad.detach() for p in trained]
        found += [s["exp_avg"].detach() for inner in inners for s in inner.state.values()]
        return found + [p.detach() for inner in inners for p in inner.get_parameters()]

    held = views()
    expected = [view.cpu().clone() for view in held]
    storages = [weakref.ref(view.untyped_storage()) for view in held]
    offload_megatron_param_and_grad(model, offload_grad=True)
    offload_megatron_optimizer(optimizer)
    assert all(storage() is None for storage in storages)
    torch.testing.assert_close(held, expected, rtol=0, atol=0)

    for view in held:
        view.fill_(0.5)
    chunk.zero_grad_buffer()
    frozen = next(p for p in chunk.parameters() if not p.requires_grad)
    for parameter in (trained[0], frozen):
        parameter.data = torch.full_like(parameter, 0.25)
    load_megatron_param_and_grad(model, groups.device, load_grad=True)
    load_megatron_optimizer(optimizer)
    assert not any(p.main_grad.any() for p in trained)
    for parameter in chunk.parameters():
        assert (parameter == (0.25 if parameter in {trained[0], frozen} else 0.5)).all()

    offload_megatron_param_and_grad(model)
    held = views()
    load_megatron_param_and_grad(model, groups.device)
    assert all(view.isfinite().all() for view in held)
    held = views()
    offload_megatron_param_and_grad(model, offload_grad=True)
    load_megatron_param_and_grad(model, groups.device, load_grad=True)
    train(model, optimizer, groups, [1], small)
    torch.testing.assert_close(held, views(), rtol=0, atol=0)


@pytest.mark.newest
@pytest.mark.ranks(1)
def test_views_that_were_taken_before_an_offload_move_with_the_model():
    with create(Layout()) as groups:
        views_follow(groups, None, {})
        views_follow(groups, None, BF16)
        views_follow(groups, {"use_distributed_optimizer": False}, BF16)


@pytest.mark.newest
@pytest.mark.ranks(1)
def test_memory_that_autograd_holds_is_kept_and_a_frozen_heap_hides_no_view():
    with create(Layout()) as groups:
        model, _ = partly_frozen(groups, None, {})
        weight = next(p for p in model[0].parameters() if p.dim() == 2)
        expected = weight.detach().clone()
        factor = torch.ones_like(weight, requires_grad=True)
        product = (factor * weight.data).sum()
        offload_megatron_param_and_grad(model)
        product.backward()
        assert factor.grad.equal(expected)
        load_megatron_param_and_grad(model, groups.device)

        view, storage = weight.detach(), weakref.ref(weight.untyped_storage())
        gc.freeze()
        offload_megatron_param_and_grad(model)
        assert storage() is None
        assert view.equal(expected.cpu())
        assert gc.get_freeze_count() > 1000


def device_memory_is_freed():
    round_trip(Layout(), None, BF16)
    with create(Layout()) as groups:
        model, optimizer = partly_frozen(groups, None, BF16)
        train(model, optimizer, groups, [0], small)
        elements = sum(p.numel() for p in model[0].parameters() if p.requires_grad)
        before = torch.cuda.memory_allocated()
        offload_megatron_optimizer(optimizer)
        offload_megatron_param_and_grad(model, offload_grad=True)
        assert {p.device.type for p in model[0].parameters()} == {"cpu"}
        assert before - torch.cuda.memory_allocated() >= elements * (2 + 4 + 12)


@pytest.mark.cuda
def test_on_a_gpu():
    run_ranks(device_memory_is_freed, 1, backend="nccl")


@pytest.mark.newest
@pytest.mark.ranks(1)
def test_ddp_gets_gradients_after_torch_replaces_the_accumulators():
    """A change of dtype replaces them just as a change of device does."""
    norms = []
    with create(Layout()) as groups:
        for replaced, restored in ((False, True), (True, True), (True, False)):
            model, optimizer = partly_frozen(groups, None, {})
            for parameter in model[0].parameters() if replaced else []:
                view, parameter.data = parameter.data, parameter.data.double()
                parameter.data = view
            if restored:
                restore_grad_hooks(model[0])
            norms.append(train(model, optimizer, groups, [0], small)[0][1])
    assert norms[0] == norms[1] > 2 * norms[2]  # experts' gradients arrive without the hooks


@pytest.mark.ranks(2)
def test_a_hybrid_engines_buffers_move_and_parameters_follow():
    with create(Layout(pp=2)) as groups:
        groups.rng.seed(1)
        model = get_model(provider(tiny_config(groups.layout)), wrap_with_ddp=False, groups=groups)
        parameters = list(model[0].parameters())
        flat = torch.nn.utils.parameters_to_vector(parameters).detach()
        torch.nn.utils.vector_to_parameters(flat, parameters)
        own, other = SimpleNamespace(data=flat), SimpleNamespace(data=None)
        stage = groups.pp.rank()
        engine = SimpleNamespace(memory_buffers={stage: {flat.dtype: own}, 1 - stage: {0: other}})
        expected = compute_log_probs(model, small(0))

        offload_megatron_param_and_grad(model, hybrid_engine=engine)
        assert {address(p) for p in parameters} == {address(own.data)} != {address(flat)}
        flat.zero_()
        load_megatron_param_and_grad(model, groups.device, hybrid_engine=engine)
        assert {address(p) for p in parameters} == {address(own.data)}
        torch.testing.assert_close(compute_log_probs(model, small(0)), expected, rtol=0, atol=0)
