"""Muon, plain and layer-wise, equals one rank and resumes on any layout."""

import math
import sys

import pytest
import torch
import torch.distributed as dist
from megatron.core import optimizer as megatron_optimizer
from megatron.core.models.gpt import GPTModel

from pgkit import ConfigError, Layout, ProcessGroupCollection, hf, replace_mpu, training
from pgkit.checkpoint import CheckpointError, load_checkpoint, save_checkpoint
from pgkit.recovery.replica import Replica
from pgkit.reshard import Resharder
from pgkit.tensors.view import ModelView
from pgkit.testing import run_ranks
from pgkit.training import get_optimizer, get_scheduler, train_step
from pgkit.upstream.megatron.versions import MEGATRON
from pgkit.upstream.megatron.wrappers import inner_optimizers
from tests.checkpoint.stock_runs import save_as_the_script, stock_load
from tests.hf import tiny
from tests.models import BF16, MOE, OVERLAP, full_weights, own_share, train
from tests.training.test_optimizer import FP16, REPLICATED, alone, batches, model_on

pytestmark = pytest.mark.newest
create = ProcessGroupCollection.create
with_muon = pytest.mark.skipif(MEGATRON < (0, 18), reason="this Megatron's Muon is refused")

# By default Muon orthogonalizes in bf16, whose rounding would hide a small fault.
MUON = {"optimizer": "muon", "lr": 1e-2, "adam_eps": 1e-4, "muon_fp32_matmul_prec": "highest"}
MUON |= {"weight_decay": 0.1, "clip_grad": 1.0, "min_lr": 1e-3}
MODEL = MOE | {"moe_shared_expert_intermediate_size": 16, "add_qkv_bias": True, "tied": True}
# (optimizer settings, DDP settings)
PLAIN = {}, REPLICATED
LAYER_WISE = {}, {"overlap_grad_reduce": True, "bucket_size": 4000}
BY_ITS_FLAG = {"use_layer_wise_distributed_optimizer": True}, REPLICATED
BY_ITS_NAME = {"optimizer": "dist_muon", "muon_tp_mode": "distributed"}, REPLICATED


def built(groups, form, **overrides):
    model = model_on(groups, form[1], **overrides)
    optimizer = get_optimizer(model, MUON | form[0])
    return model, optimizer, get_scheduler(optimizer, {"lr_decay_steps": 6})


def run(trained, groups, steps):
    model, optimizer, scheduler = trained
    results = []
    for step in steps:
        results += train(model, optimizer, groups, [step], batches)
        scheduler.step(1)
    return results, full_weights(model, groups)


def assert_same(found, expected):
    torch.testing.assert_close(found[0], expected[0], rtol=2e-5, atol=0)
    torch.testing.assert_close(found[1], expected[1], rtol=0, atol=2e-5)


def elements_of_state(optimizer):
    return sum(parameter.numel() for parameter in optimizer.get_parameters())


@with_muon
@pytest.mark.ranks(1)
def test_one_rank_equals_the_packages_own_muon_beside_adam():
    from emerging_optimizers.orthogonalized_optimizers import Muon

    with alone() as groups:
        model = model_on(groups, REPLICATED, **MODEL)
        idle = get_optimizer(model, {"optimizer": "sgd", "lr": 0.0, "clip_grad": 0.0})
        parameters = dict(model[0].named_parameters())
        embedding = parameters["module.embedding.word_embeddings.weight"]
        matrices = [p for p in parameters.values() if p.dim() == 2 and p is not embedding]
        vectors = {"params": [p for p in parameters.values() if p.dim() == 1], "weight_decay": 0}
        common = {"lr": 1e-2, "weight_decay": 0.1}
        muon = Muon(matrices, momentum=0.8, nesterov=True, fp32_matmul_prec="highest", **common)
        adam = torch.optim.AdamW([{"params": [embedding]}, vectors], eps=1e-4, **common)
        steps = []
        for step in range(2):
            loss = train_step(model, idle, batches(step)).loss
            for parameter in parameters.values():
                parameter.grad = parameter.main_grad.clone()
            steps.append((loss, torch.nn.utils.clip_grad_norm_(parameters.values(), 1.0).item()))
            muon.step()
            adam.step()
        expected = steps, full_weights(model, groups)

        model = model_on(groups, **MODEL)
        settings = {"muon_momentum": 0.8, "muon_nesterov": True, "muon_split_qkv": False}
        steps = train(model, get_optimizer(model, MUON | settings), groups, range(2), batches)
        assert_same((steps, full_weights(model, groups)), expected)


def resume_on(legs, folder):
    """Take one step on each layout, from the checkpoint of the one before."""
    with alone() as single:
        unbroken = built(single, PLAIN, **MODEL)
        for step, (layout, form) in enumerate(legs):
            expected = run(unbroken, single, [step]) if dist.get_rank() in (0, 1) else None
            if dist.get_rank() in layout.ranks:
                with create(layout) as groups:
                    trained = built(groups, form, **MODEL)
                    if step:
                        load_checkpoint(folder, *trained)
                    found = run(trained, groups, [step])
                    save_checkpoint(folder, step, *trained)
                if expected:
                    assert_same(found, expected)
            dist.barrier()


@with_muon
@pytest.mark.patches
@pytest.mark.ranks(3)
def test_it_equals_one_rank_on_part_of_the_world(tmp_path):
    resume_on(
        [
            (Layout(ranks=[1, 2], tp=2, expt_tp=1), LAYER_WISE),
            (Layout(ranks=[0, 2], tp=2), PLAIN),
            (Layout(ranks=[0, 1]), BY_ITS_FLAG),
        ],
        tmp_path,
    )


@with_muon
@pytest.mark.slow
@pytest.mark.ranks(4)
def test_it_equals_one_rank_under_each_kind_of_parallelism(tmp_path):
    resume_on(
        [
            (Layout(4, pp=2, ep=2), LAYER_WISE),
            (Layout(4, tp=2, cp=2), BY_ITS_NAME),
            (Layout(4, tp=2, ep=2), PLAIN),
            (Layout(4, cp=2, ep=2), LAYER_WISE),
        ],
        tmp_path,
    )


def family_on(groups, family, layers="torch", **settings):
    written = tiny.config_of(family, attention_dropout=0.0, num_hidden_layers=2)
    config = training.convert_config(written, {"param_dtype": "fp32"} | settings, groups=groups)

    def provide(**chunk):
        spec = training.gpt_layer_spec(config, layers=layers)
        return GPTModel(config, spec, **training.gpt_model_kwargs(written), **chunk)

    groups.rng.seed(1)
    return training.get_model(provide, groups=groups)


def assert_split_alike(model_of, groups, single):
    results = []
    for each in (groups, single):
        model = model_of(each)
        settings = {"muon_split_qkv": MEGATRON >= (0, 19)}
        steps = train(model, get_optimizer(model, MUON | settings), each, range(2), batches)
        weights = full_weights(model, each)
        results.append((steps, {key: w for key, w in weights.items() if "decoder" in key}))
    assert_same(*results)


@with_muon
@pytest.mark.slow
@pytest.mark.ranks(2)
def test_each_kind_of_matrix_is_gathered_as_it_is_split(tmp_path):
    if dist.get_rank() == 0:
        tiny.reference("qwen2", attention_dropout=0.0).save_pretrained(tmp_path)
    dist.barrier()

    def with_lora(groups):
        groups.rng.seed(1)
        lora = {"r": 3, "target_modules": "all-linear"}
        return hf.from_pretrained(tmp_path, groups=groups, lora=lora, progress=False)

    with replace_mpu(), create(Layout(2, tp=2)) as groups, alone() as single:
        for model_of in (
            lambda on: family_on(on, "deepseek_v3", "transformer_engine", moe_grouped_gemm=True),
            lambda on: family_on(on, "qwen3_next"),
            with_lora,
        ):
            assert_split_alike(model_of, groups, single)


def masters_and_offload(folder):
    """In bf16. The norm's last bit depends on who sums what, so clipping would change roundings."""
    settings = {"muon_fp32_matmul_prec": "medium", "clip_grad": 0.0}

    def start(form):
        return built(groups, (form[0] | settings, form[1]), **BF16)

    def set_weights(model):
        first, *others = model[0].parameters()
        with ModelView.of(model, groups).write():  # as a load of weights does, with no optimizer
            for parameter in others[::2]:
                parameter.data.mul_(0.5)
        for parameter in (first, *others[1::2]):
            parameter.data.mul_(0.75)

    with create(Layout(2)) as groups:
        plain, dealt = start(PLAIN), start(({}, None))
        held = torch.tensor(elements_of_state(dealt[1]), device=groups.device)
        assert 0 < held < elements_of_state(plain[1])
        dist.all_reduce(held)
        assert held == elements_of_state(plain[1])

        for trained in (plain, dealt):
            run(trained, groups, [0])
            set_weights(trained[0])
        training.offload_megatron_optimizer(dealt[1])
        training.offload_megatron_param_and_grad(dealt[0], offload_grad=True)
        for inner in inner_optimizers(dealt[1]):
            for master, state in inner.state.items():
                assert all(tensor.is_cpu for tensor in (master, *state.values()))
        save_checkpoint(folder, 1, *dealt)
        training.load_megatron_param_and_grad(dealt[0], groups.device, load_grad=True)
        training.load_megatron_optimizer(dealt[1])
        resumed = start(BY_ITS_FLAG)
        load_checkpoint(folder, *resumed)
        resumed[1].load_state_dict(resumed[1].state_dict())
        moved = start(PLAIN)
        with Resharder(dealt[0], moved[0], optimizers=(dealt[1], moved[1])) as resharder:
            resharder.run()
        moved[2].load_state_dict(dealt[2].state_dict())
        expected = run(plain, groups, [1, 2])
        for trained in (dealt, resumed, moved):
            assert_same(run(trained, groups, [1, 2]), expected)


@with_muon
@pytest.mark.ranks(2)
def test_each_master_weight_has_one_owner_and_follows_weights_that_are_set(tmp_path):
    masters_and_offload(tmp_path)


@with_muon
@pytest.mark.cuda
def test_the_same_on_a_gpu(tmp_path):
    run_ranks(masters_and_offload, 2, tmp_path, backend="nccl")


@with_muon
@pytest.mark.slow
@pytest.mark.ranks(2)
def test_its_state_crosses_to_stock_megatrons_plain_muon_and_back(tmp_path):
    with create(Layout(2)) as groups:
        unbroken, stock, back = (built(groups, form) for form in (LAYER_WISE, PLAIN, LAYER_WISE))
        run(unbroken, groups, [0])
        saved = save_checkpoint(tmp_path / "own", 1, *unbroken, global_batch_size=1)
        stock_load(saved.path, *stock, groups)
        assert_same(run(stock, groups, [1]), run(unbroken, groups, [1]))
        save_as_the_script(tmp_path / "stock", *stock, groups, None)
        load_checkpoint(tmp_path / "stock", *back)
        assert_same(run(back, groups, [2]), run(unbroken, groups, [2]))


@with_muon
@pytest.mark.ranks(2)
def test_another_optimizers_state_and_bad_settings_are_refused(tmp_path):
    with create(Layout(2)) as groups:
        model = model_on(groups)
        with pytest.raises(ConfigError, match="for layer-wise Muon and others for Adam"):
            get_optimizer(model, [MUON, {"lr": 1e-2}][dist.get_rank()])
        adam, muon = get_optimizer(model, {"lr": 1e-2}), get_optimizer(model, MUON)
        for number, (saved, other, message) in enumerate(
            [(adam, muon, "of Adam or SGD, and the optimizer is Muon"), (muon, adam, "of Muon")]
        ):
            assert not train_step(model, saved, own_share(batches(0), groups)).skipped
            save_checkpoint(tmp_path, number, model, saved)
            with pytest.raises(CheckpointError, match=f"{message}.*weights_only=True"):
                load_checkpoint(tmp_path, model, other)
            load_checkpoint(tmp_path, model, other, weights_only=True)
        with pytest.raises(ConfigError, match="made before the model was last wrapped"):
            train_step(training.wrap_model(training.unwrap_model(model)), muon, batches(0))

        for form, is_copied in ((PLAIN, True), (BY_ITS_FLAG, False)):
            replica = Replica(groups, lambda groups, form=form: built(groups, form), 0)
            replica.intact = True
            assert replica.holding().replicated == is_copied

        for overrides, ddp, name in ((FP16, None, "fp16"), ({}, OVERLAP, "overlap_param_gather")):
            with pytest.raises(ConfigError, match=f"^{name}=True"):
                get_optimizer(model_on(groups, ddp, **overrides), MUON)
    with create(Layout(2, tp=2)) as groups:
        model = model_on(groups)
        for name, value in {
            "muon_tp_mode": "blockwise",
            "muon_scalar_optimizer": "lion",
            "muon_scale_mode": "spectra",
            "muon_coefficient_type": "custom",
            "muon_fp32_matmul_prec": "low",
            "muon_momentum": 1.0,
            "muon_extra_scale_factor": math.inf,
            "muon_num_ns_steps": 0,
            "decoupled_weight_decay": False,
            "loss_scale": 8.0,
            "optimizer_cpu_offload": True,
        }.items():
            with pytest.raises(ConfigError, match=f"{name}={value!r}"):
                get_optimizer(model, MUON | {name: value})
        with pytest.raises(ConfigError, match=r"muon_split_qkv=True.*num_query_groups"):
            get_optimizer(model_on(groups, num_query_groups=1), MUON)


@pytest.mark.patches
@pytest.mark.ranks(1)
def test_an_installation_without_muon_is_told_what_it_needs():
    message = r"megatron-core 0\.18 or later" if MEGATRON < (0, 18) else r"megatron-pgkit\[muon\]"
    with alone() as groups, pytest.MonkeyPatch.context() as changed:
        changed.setattr(megatron_optimizer, "HAVE_EMERGING_OPTIMIZERS", False, raising=False)
        changed.setitem(sys.modules, "emerging_optimizers", None)
        with pytest.raises(ConfigError, match=f"optimizer='muon'.*{message}"):
            get_optimizer(model_on(groups), MUON)
