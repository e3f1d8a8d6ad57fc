"""Each field of Megatron's model configs has an effect that no layout changes, or is refused."""

import contextlib
import dataclasses
import functools
import itertools
from types import SimpleNamespace

import pytest
import torch
from megatron.core.distributed import finalize_model_grads
from megatron.core.transformer import MLATransformerConfig, TransformerConfig

from pgkit import Layout, ProcessGroupCollection
from pgkit.testing import run_ranks
from pgkit.training import batch, register_pre_decoder_hook
from pgkit.upstream.bindings import Bindings
from pgkit.upstream.megatron.stepping import token_alignment
from tests.models import BF16, build, tiny_config, train
from tests.training import model_fields as table
from tests.training.model_fields import AUX, NEUTRAL, SERIES
from tests.training.test_model_refusals import REFUSED_FIELDS
from tests.training.test_parity import even, ragged

FIELDS = {field.name for field in dataclasses.fields(TransformerConfig)}
UNREAD = " ".join(table.UNREAD.values()).split()
SPLITS = [
    {"num_layers": 4, "num_layers_in_first_pipeline_stage": 1},
    {"num_layers": 4, "num_layers_in_last_pipeline_stage": 1},
    {"num_layers": 3, "account_for_embedding_in_pipeline_split": True},
    {"num_layers": 3, "account_for_loss_in_pipeline_split": True},
    {"num_layers": 4, "pipeline_model_parallel_layout": "Ettt|tL"},
]
CALLBACKS = ("finalize_model_grads_func", "grad_sync_func", "param_sync_func")
REPLACED = ("grad_scale_func", "moe_grad_scale_func", "no_sync_func")
PADDED = {"moe_expert_capacity_factor": 2.0, "moe_pad_expert_input_to_capacity": True}
ON_A_GPU = [
    {"enable_autocast": True, "autocast_dtype": torch.bfloat16},
    {"cross_entropy_loss_fusion": True},
]
WIDE = BF16 | {"hidden_size": 128, "ffn_hidden_size": 128}
WITH_THE_ENGINE = [
    {"layernorm_zero_centered_gamma": True},
    {"apply_rope_fusion": True},
    {"use_te_activation_func": True},
    AUX | {"moe_router_fusion": True, "moe_permute_fusion": True},
    AUX | {"moe_latent_size": 16},
    {"cpu_offloading": True, "cpu_offloading_num_layers": 1},
    WIDE | {"fp8": "hybrid", "fp8_recipe": "tensorwise"},
    WIDE | {"fp4": "e2m1"},
]


def four(step):
    """Plain, padded, packed and masked microbatches, two for each of two replicas."""
    return ragged(step)[:4]


def result(groups, settings, batches=four):
    known = {name: value for name, value in settings.items() if name in FIELDS}
    return train(*build(groups, **{"num_layers": 2} | known), groups, range(2), batches)


def models_of(name):
    changes = [change for change in SERIES[name] if change.keys() <= FIELDS]
    return list(itertools.accumulate(changes, dict.__or__))


def on_one_rank():
    with ProcessGroupCollection.create(Layout()) as groups:
        results = {name: [result(groups, model) for model in models_of(name)] for name in SERIES}
        plain = {name: result(groups, model) for name, (model, _) in NEUTRAL.items()}
        return result(groups, {}), results, plain


@functools.cache
def single_rank():
    return run_ranks(on_one_rank, 1, timeout=400)[0]


@pytest.mark.newest
@pytest.mark.patches
def test_every_field_is_classified():
    tried = [
        *itertools.chain(*SERIES.values()),
        *(neutral for _, neutral in NEUTRAL.values()),
        *SPLITS,
        *ON_A_GPU,
        *(PADDED, CALLBACKS, REPLACED, UNREAD, REFUSED_FIELDS),
        *(names.split() for names in table.ELSEWHERE.values()),
    ]
    fields = {field.name for field in dataclasses.fields(MLATransformerConfig)}
    assert fields > FIELDS
    assert sorted(fields.difference(*tried)) == [], "read where Megatron uses these, and add them"


@pytest.mark.slow
@pytest.mark.newest
@pytest.mark.parametrize("name", SERIES)
def test_no_setting_is_ignored(name):
    default, results, _ = single_rank()
    steps = torch.tensor([default, *results[name]], dtype=torch.float64)
    assert steps.isfinite().all()
    moved = (steps.diff(dim=0) / steps[1:]).abs().amax((1, 2))
    # fp32 rounds these by less than 1e-6.
    ignored = [m for m, by in zip(models_of(name), moved, strict=True) if by < 2e-6]
    assert ignored == []


def series_on(layout):
    left_out = set(table.ON_ONE_RANK_ONLY)
    left_out |= table.NEED_WHOLE_SEQUENCES if layout.tp * layout.cp > 1 else set()
    left_out |= table.NEED_ONE_REPLICA if layout.dp > 1 else set()
    return [name for name in SERIES if name not in left_out and models_of(name)]


def on_a_layout(layout):
    with ProcessGroupCollection.create(layout, timeout=120) as groups:
        results = {name: result(groups, models_of(name)[-1]) for name in series_on(layout)}
        return results, {name: result(groups, a | b) for name, (a, b) in NEUTRAL.items()}


@pytest.mark.slow
@pytest.mark.newest
@pytest.mark.parametrize("layout", [Layout(tp=2, cp=2, ep=2), Layout(4, pp=2, ep=2)], ids=str)
def test_every_layout_gives_one_ranks_result(layout):
    _, series, plain = single_rank()
    results, neutral = run_ranks(on_a_layout, layout.world_size, layout, timeout=400)[0]
    expected = {name: series[name][-1] for name in series_on(layout)}
    for found, wanted in ((results, expected), (neutral, plain)):
        off = {
            name: (found[name], wanted[name])
            for name in wanted
            if not torch.tensor(found[name]).allclose(torch.tensor(wanted[name]), 1e-5, 0)
        }
        assert off == {}


@pytest.mark.newest
@pytest.mark.ranks(1)
def test_the_fields_that_are_said_to_be_unread_change_nothing():
    with ProcessGroupCollection.create(Layout()) as groups:
        settings = AUX | {"num_layers": 2, "moe_layer_freq": [0, 1]}
        default, changes = tiny_config(groups.layout, **settings), {}
        for name in UNREAD:
            if isinstance(value := getattr(default, name, None), int | float):
                change = {name: not value if isinstance(value, bool) else 2 * value + 1}
                with contextlib.suppress(AssertionError, ValueError, ImportError, RuntimeError):
                    tiny_config(groups.layout, **settings | changes | change)  # it refuses some
                    changes |= change
        assert len(changes) > 40
        assert result(groups, settings | changes) == result(groups, settings)


def uneven_stages(layout):
    with ProcessGroupCollection.create(layout) as groups:
        found = []
        for split in SPLITS:
            settings = split if layout.pp > 1 else {"num_layers": split["num_layers"]}
            model, optimizer = build(groups, **settings)
            count = len(model[0].module.decoder.layers)
            found.append((count, train(model, optimizer, groups, [0], four)))
        return found


def test_stages_may_be_uneven():
    (single,) = run_ranks(uneven_stages, 1, Layout())
    counts, steps = zip(*run_ranks(uneven_stages, 2, Layout(pp=2))[0], strict=True)
    assert counts == (1, 3, 1, 2, 3)
    torch.testing.assert_close(steps, [steps for _, steps in single], rtol=1e-5, atol=0)


@pytest.mark.newest
@pytest.mark.ranks(2)
def test_a_users_callbacks_are_called_and_those_of_the_step_are_its_own():
    called = set()

    def finalize(*args, **kwargs):
        called.add("finalize")
        finalize_model_grads(*args, **kwargs)

    functions = (finalize, lambda _: called.add("grads"), lambda _: called.add("params"))
    settings = dict(zip(CALLBACKS, functions, strict=True))
    settings |= dict.fromkeys(REPLACED, lambda *loss: torch.full((1,), 3.0))
    with ProcessGroupCollection.create(Layout(pp=2, vpp=2)) as groups:
        model = AUX | {"num_layers": 4}
        assert result(groups, model | settings) == result(groups, model)
    assert called == {"finalize", "grads", "params"}


@pytest.mark.ranks(2)
def test_padding_experts_to_their_capacity_changes_nothing():
    with ProcessGroupCollection.create(Layout(ep=2)) as groups:
        padded, plain = (result(groups, settings, even) for settings in (AUX | PADDED, AUX))
        torch.testing.assert_close(padded, plain, rtol=1e-5, atol=0)


@pytest.mark.newest
@pytest.mark.ranks(2)
def test_rows_are_padded_for_fp8_without_changing_the_result():
    config = SimpleNamespace(fp8="hybrid", fp8_recipe="mxfp8")
    with ProcessGroupCollection.create(Layout(tp=2)) as groups:
        expected, lengths = result(groups, AUX), set()
        model, optimizer = build(groups, num_layers=2, **AUX)
        register_pre_decoder_hook(model, lambda _, hidden: lengths.add(len(hidden)))
        with Bindings((batch, {"token_alignment": lambda _: token_alignment(config)})):
            found = train(model, optimizer, groups, range(2), four)
        assert lengths == {32}
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)


def one_model(layout, settings):
    with ProcessGroupCollection.create(layout) as groups:
        return result(groups, settings)


@pytest.mark.slow
@pytest.mark.newest
def test_fused_cross_entropy_differs_by_rounding_only():
    """Before 0.20 it rounds the gradients of the logits to bf16, whatever the model's dtype."""
    fused = run_ranks(one_model, 2, Layout(tp=2), {"cross_entropy_loss_fusion": True})[0]
    torch.testing.assert_close(fused, single_rank()[0], rtol=2**-8, atol=0)


@pytest.mark.cuda
@pytest.mark.parametrize("settings", ON_A_GPU + WITH_THE_ENGINE, ids="-".join)
def test_settings_that_need_a_gpu_give_one_gpus_result(settings):
    if settings in WITH_THE_ENGINE:
        pytest.importorskip("transformer_engine.pytorch")
    if "fp4" in settings and torch.cuda.get_device_capability() < (10, 0):
        pytest.skip("FP4 needs a Blackwell GPU")
    single, spread = (
        run_ranks(one_model, layout.world_size, layout, settings, backend="nccl")[0]
        for layout in (Layout(), Layout(2))
    )
    torch.testing.assert_close(spread, single, rtol=2**-8, atol=0)  # some of them round to bf16
