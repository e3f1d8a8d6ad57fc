"""Every field of Megatron's optimizer and DDP configs is honoured, refused, or changes nothing."""

import dataclasses
import math

import pytest
import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig
from megatron.core.timers import Timers

from pgkit import ConfigError, Layout, ProcessGroupCollection
from pgkit.models.record import sync_params
from pgkit.training import get_optimizer, train_step, wrap_model
from pgkit.upstream.megatron.wrappers import flat_buffers
from tests.models import BF16, MOE, OVERLAP, full_weights, train
from tests.training.test_optimizer import FP16, REPLICATED, alone, batches, model_on

pytestmark = pytest.mark.newest
create = ProcessGroupCollection.create
OPTIMIZER = {field.name for field in dataclasses.fields(OptimizerConfig)}
DDP = {field.name for field in dataclasses.fields(DistributedDataParallelConfig)}

BASE = {"lr": 1e-2, "adam_eps": 1e-4, "weight_decay": 0.1, "clip_grad": 1.0}
MODEL = MOE | {"qk_layernorm": True, "normalization": "RMSNorm", "tied": True}
# (optimizer settings, DDP settings): each gives what torch's optimizer gives on one rank.
CHANGE_THE_RESULT = [
    ({"lr": 2e-2, "decoupled_lr": 1e-3}, {}),
    ({"weight_decay": 0.5, "apply_wd_to_qk_layernorm": True}, {}),
    ({"adam_beta1": 0.5, "adam_beta2": 0.6, "adam_eps": 1e-3, "clip_grad": 0.2}, {}),
    ({"clip_grad": 0.0}, {}),
    ({"decoupled_weight_decay": False, "use_distributed_optimizer": False}, REPLICATED),
    ({"optimizer": "sgd", "sgd_momentum": 0.5, "lr": 0.5}, REPLICATED),
    ({"rmsnorm_weight_decay_mult": 3.0}, {}),
    ({"embedding_min_norm": 0.5}, {}),
]
KEEP_THE_RESULT = [
    ({"loss_scale": 128, "log_num_zeros_in_grad": True}, {"average_in_collective": True}),
    ({"dsa_indexer_clip_grad": 0.01}, REPLICATED | {"average_in_collective": True}),
    ({}, OVERLAP | {"align_param_gather": True, "pad_buckets_for_high_nccl_busbw": True}),
    ({}, OVERLAP | {"reduce_scatter_with_fp32_accumulation": True}),
    ({}, {"overlap_param_gather": True, "reduce_scatter_with_fp32_accumulation": True}),
    ({}, {"check_for_nan_in_grad": True, "check_for_large_grads": True}),
    ({}, {"overlap_grad_reduce": True, "num_buckets": 3}),
    ({}, {"grad_buffer_offload": True}),
    ({"muon_momentum": 0.5}, {"delay_wgrad_compute": True, "fsdp_double_buffer": True}),
]
OFFLOAD = {"optimizer_cpu_offload": True, "optimizer_offload_fraction": 0.5}
PRECISION_AWARE = {"use_precision_aware_optimizer": True}
ON_GPUS = [
    (PRECISION_AWARE, {}),
    (PRECISION_AWARE | {"store_param_remainders": False}, {}),
    (PRECISION_AWARE | {"exp_avg_dtype": "bf16", "exp_avg_sq_dtype": "bf16"}, {}),
    (PRECISION_AWARE | {"main_params_dtype": "fp16", "store_param_remainders": False}, {}),
    (PRECISION_AWARE | {"main_grads_dtype": "bf16"}, {"grad_reduce_in_fp32": False}),
    (PRECISION_AWARE | OFFLOAD | {"pin_cpu_grads": False, "pin_cpu_params": False}, {}),
    (PRECISION_AWARE | OFFLOAD | {"use_torch_optimizer_for_cpu_offload": True}, {}),
    (PRECISION_AWARE | OFFLOAD | {"overlap_cpu_optimizer_d2h_h2d": True}, {}),
    (OFFLOAD, {}),
]
NCCLS_ALLOCATOR = ({}, {"nccl_ub": True, "disable_symmetric_registration": True})
# The first setting of each must be named in the error.
REFUSED = [
    *(({"optimizer": name}, {}) for name in ("adaptive_muon", "lion", "soap", "adma")),
    ({"optimizer_cuda_graph": True}, {}),
    ({"use_layer_wise_distributed_optimizer": True}, {}),
    ({"layer_wise_param_layout": "compact"}, {}),
    ({"reuse_grad_buf_for_mxfp8_param_ag": True}, {}),
    ({"overlap_param_gather_with_optimizer_step": True}, OVERLAP),
    ({"use_distributed_optimizer": False}, {}),
    ({"embedding_min_norm": 0.5}, REPLICATED),
    ({"embedding_min_norm": -1.0}, {}),
    ({"decoupled_min_lr": 1e-5}, {}),
    ({"decoupled_lr": -1.0}, {}),
    ({"lr": math.inf}, {}),
    ({"weight_decay": math.nan}, {}),
    ({"adam_beta2": 1.0}, {}),
    ({"loss_scale": -1.0}, {}),
    ({"initial_loss_scale": 0.5}, {}),
    ({"min_loss_scale": 0.0}, {}),
    ({"loss_scale_window": 2.5}, {}),
    ({"hysteresis": 0}, {}),
    ({"grad_norm_skip_threshold": 0.0}, {}),
    ({"exp_avg_dtype": torch.bfloat16}, {}),
    ({"main_grads_dtype": torch.bfloat16}, {}),
    ({"exp_avg_sq_dtype": torch.uint8} | PRECISION_AWARE, {}),
    ({"main_params_dtype": "bf16"} | PRECISION_AWARE, {}),
    (PRECISION_AWARE, {"grad_reduce_in_fp32": False}),  # the model is in fp16
    ({"decoupled_weight_decay": False, "optimizer_cpu_offload": True}, {}),
    ({"optimizer_offload_fraction": 1.5, "optimizer_cpu_offload": True}, {}),
    ({"embedding_min_norm": 0.5} | OFFLOAD, {}),
    ({"timers": "on"}, {}),
    ({"barrier_with_L1_time": True, "timers": Timers(1, "max")}, {}),
    ({}, {"use_megatron_fsdp": True}),
    ({}, {"use_custom_fsdp": True}),
    ({}, {"fp8_param_gather": True}),
    ({}, {"fp4_param_gather": True}),
    ({}, {"reuse_grad_buf_for_mxfp8_param_ag": True}),
    ({}, {"num_distributed_optimizer_instances": 2}),
    ({}, {"num_distributed_optimizer_instances": 0}),
    ({}, {"expert_num_distributed_optimizer_instances": 2}),
    ({}, {"overlap_outer_communication": True}),
    ({}, {"overlap_param_gather": True} | REPLICATED),
    ({}, {"reduce_scatter_with_fp32_accumulation": True} | REPLICATED),
    ({}, {"reduce_scatter_with_fp32_accumulation": True, "average_in_collective": True}),
    ({}, {"average_in_collective": True}),  # the model's loss is per token
    ({}, {"num_buckets": 2, "bucket_size": 100}),
    ({}, {"param_name_patterns_for_fp32_local_accumulation": ("all",)}),
]
REFUSED_ON_CPUS = [({}, {"nccl_ub": True})]

FOLLOW_THE_MODEL = {"fp16", "bf16", "params_dtype", "overlap_param_gather"}
HAVE_TESTS_OF_THEIR_OWN = {
    *("min_lr", "config_logger_dir"),
    *("grad_reduce_in_fp32", "param_name_patterns_for_fp32_local_accumulation"),
}
# Read only by Muon, which test_muon.py covers, or by what is refused: the other optimizers, fp8
# weights, FSDP and GTP.
UNREAD_BY_OPTIMIZER = """
    fp8_recipe lion_beta1 lion_beta2 soap_shampoo_beta soap_precondition_frequency
    soap_use_kl_shampoo adaptive_muon_moment2_method adaptive_muon_beta2 adaptive_muon_eps
    muon_momentum muon_split_qkv muon_use_nesterov muon_nesterov muon_scale_mode muon_tp_mode
    muon_fp32_matmul_prec muon_num_ns_steps muon_extra_scale_factor muon_coefficient_type
    muon_scalar_optimizer muon_use_syrk muon_ns_batch_size muon_concurrent_groups
    muon_split_qkv_per_head muon_split_mla_qkv
"""
UNREAD_BY_DDP = """
    data_parallel_sharding_strategy expert_data_parallel_sharding_strategy
    outer_dp_sharding_strategy expert_outer_dp_sharding_strategy gradient_reduce_div_fusion
    suggested_communication_unit_size preserve_fp32_weights keep_fp8_transpose_cache
    fsdp_double_buffer fsdp_manual_registration fsdp_db_use_persist_buf_on_alloc_fail
    fsdp_all_gather_in_start_param_sync megatron_fsdp_main_params_dtype
    megatron_fsdp_main_grads_dtype megatron_fsdp_grad_comm_dtype megatron_fsdp_use_decoupled_grad
    megatron_fsdp_cuda_graph_mode megatron_fsdp_enable_fine_grained_param_gather
    megatron_fsdp_max_pool_double_buffer megatron_fsdp_version megatron_fsdp_padded_shards
    hfsdp_param_gather_overlap gtp_remat_reduce_scatter_with_fp32_accumulation _bucket_size_resolved
"""


def known(cases):
    return [case for case in cases if case[0].keys() <= OPTIMIZER and case[1].keys() <= DDP]


@pytest.mark.patches
def test_every_field_is_classified():
    cases = [*CHANGE_THE_RESULT, *KEEP_THE_RESULT, *ON_GPUS, NCCLS_ALLOCATOR, *REFUSED]
    others = FOLLOW_THE_MODEL | HAVE_TESTS_OF_THEIR_OWN
    assert not OPTIMIZER.difference(others, UNREAD_BY_OPTIMIZER.split(), *(o for o, _ in cases))
    assert not DDP.difference(others, UNREAD_BY_DDP.split(), *(ddp for _, ddp in cases))


def by_torch(groups, settings, **overrides):
    """Three steps of torch's own optimizer and clipping, on one rank's gradients."""
    model = model_on(groups, REPLICATED, **overrides)
    idle = get_optimizer(model, {"optimizer": "sgd", "lr": 0.0, "clip_grad": 0.0})
    given, parameters, own = (BASE | settings).get, dict(model[0].named_parameters()), []
    for name, parameter in parameters.items():
        share = parameter.dim() > 1
        if given("apply_wd_to_qk_layernorm"):
            share |= "q_layernorm" in name or "k_layernorm" in name
        if "norm" in name:
            share = given("rmsnorm_weight_decay_mult", share)
        lr = given("decoupled_lr", given("lr")) if "embedding" in name else given("lr")
        own.append({"params": [parameter], "lr": lr, "weight_decay": given("weight_decay") * share})
    if given("optimizer") == "sgd":
        optimizer = torch.optim.SGD(own, momentum=given("sgd_momentum"))
    else:
        kind = torch.optim.AdamW if given("decoupled_weight_decay", True) else torch.optim.Adam
        betas = given("adam_beta1", 0.9), given("adam_beta2", 0.999)
        optimizer = kind(own, betas=betas, eps=given("adam_eps"))
    steps = []
    for step in range(3):
        loss = train_step(model, idle, batches(step)).loss
        for parameter in parameters.values():
            parameter.grad = parameter.main_grad.clone()
        norm = torch.nn.utils.clip_grad_norm_(parameters.values(), given("clip_grad") or math.inf)
        optimizer.step()
        if least := given("embedding_min_norm"):
            rows = parameters["module.embedding.word_embeddings.weight"].data
            norms = rows.norm(dim=1, keepdim=True)
            rows *= torch.where(norms < least, 2 * least / norms, 1)
        steps.append((loss, norm.item()))
    return steps, full_weights(model, groups)


def by_pgkit(groups, settings, ddp, **overrides):
    model = model_on(groups, ddp, **overrides)
    steps = train(model, get_optimizer(model, BASE | settings), groups, range(3), batches)
    sync_params(model)
    return steps, full_weights(model, groups)


def assert_same(found, expected, case):
    def explain(message):
        return f"{case}: {message}"

    torch.testing.assert_close(found[0], expected[0], rtol=1e-5, atol=0, msg=explain)
    torch.testing.assert_close(found[1], expected[1], rtol=0, atol=1e-5, msg=explain)


@pytest.mark.ranks(4)
@pytest.mark.slow
def test_each_setting_gives_what_torch_gives_on_one_rank():
    with create(Layout(4, pp=2, ep=2)) as groups, alone() as single:
        plain, cases = by_torch(single, {}, **MODEL), known(CHANGE_THE_RESULT)
        found = [by_pgkit(groups, *case, **MODEL) for case in cases]
        for case, result in list(zip(cases, found, strict=True))[dist.get_rank() :: 4]:
            expected = by_torch(single, case[0], **MODEL)
            assert_same(result, expected, case)
            assert max((expected[1][key] - plain[1][key]).abs().max() for key in plain[1]) > 1e-3


@pytest.mark.slow
@pytest.mark.ranks(4)
def test_settings_of_communication_and_logging_leave_the_result(tmp_path):
    logged = {"config_logger_dir": str(tmp_path), "barrier_with_L1_time": True}
    cases = [*KEEP_THE_RESULT, (logged | {"timers": Timers(1, "max")}, {})]
    with create(Layout(4, ep=2)) as groups, alone() as single:
        expected = by_torch(single, {}, **MODEL)
        for case in known(cases):
            assert_same(by_pgkit(groups, *case, **MODEL), expected, case)
        assert any(tmp_path.iterdir())

    case = {"overlap_param_gather_with_optimizer_step": True}, OVERLAP
    with create(Layout(4, pp=2, vpp=2, ep=2)) as groups, alone() as single:
        expected = by_torch(single, {}, num_layers=4, tied=True)
        assert_same(by_pgkit(groups, *case, num_layers=4, tied=True), expected, case)
        with pytest.raises(ConfigError, match=r"with_optimizer_step.*experts"):
            by_pgkit(groups, *case, num_layers=4, **MOE)


@pytest.mark.ranks(2)
def test_gradients_are_kept_in_the_precision_and_buckets_that_were_asked_for():
    def run(groups, ddp):
        model = model_on(groups, ddp, **BF16)
        in_fp32 = [n for n, p in model[0].named_parameters() if p.main_grad.dtype == torch.float32]
        buckets = sum(len(buffer.buckets) for buffer in flat_buffers(model[0]))
        steps = train(model, get_optimizer(model, {"lr": 1e-3}), groups, range(2), batches)
        return steps, len(in_fp32), buckets

    halved = {"grad_reduce_in_fp32": False}
    patterns = "param_name_patterns_for_fp32_local_accumulation"
    with create(Layout(2)) as groups, alone() as single:
        expected, everything, _ = run(single, None)
        for ddp, *counts in (
            (halved, 0, 1),
            (halved | {"reduce_scatter_with_fp32_accumulation": True}, 0, 1),
            (halved | {patterns: "all"}, everything, 1),
            (halved | {patterns: ["*linear_fc1.weight"]}, 2, 1),
            ({"overlap_grad_reduce": True, "num_buckets": 2}, everything, 2),
        ):
            if ddp.keys() <= DDP:
                steps, *found = run(groups, ddp)
                assert found == counts, ddp
                torch.testing.assert_close(steps, expected, rtol=2**-7, atol=0)  # bf16's last bit


def as_object(kind, settings):
    """Changed after it was made, which no check of Megatron's sees."""
    config = kind()
    vars(config).update(settings)
    return config


@pytest.mark.patches
@pytest.mark.ranks(2)
def test_what_cannot_be_honoured_is_refused_by_name():
    with alone() as groups:
        on_cpus = REFUSED_ON_CPUS if groups.device.type == "cpu" else []
        for settings, ddp in known(REFUSED + on_cpus):
            name = next(iter(settings or ddp))
            ddp = {"use_distributed_optimizer": True, "grad_reduce_in_fp32": True} | ddp
            settings = {"use_distributed_optimizer": ddp["use_distributed_optimizer"]} | settings
            settings = {"lr": 1e-3} | settings
            for given, given_ddp in (
                (settings, ddp),
                (
                    as_object(OptimizerConfig, settings),
                    as_object(DistributedDataParallelConfig, ddp),
                ),
            ):
                model = model_on(groups, wrap=False, calculate_per_token_loss=True, **FP16)
                with pytest.raises(ConfigError, match=name):
                    get_optimizer(wrap_model(model, ddp_config=given_ddp), given)


@pytest.mark.patches
@pytest.mark.ranks(1)
def test_coupled_decay_in_the_distributed_optimizer_is_right_or_refused():
    """Older Megatron takes torch's AdamW there, but not its Adam."""
    settings = {"decoupled_weight_decay": False}
    with alone() as groups:
        try:
            found = by_pgkit(groups, settings, None)
        except ConfigError as error:
            found = str(error)
        if isinstance(found, str):
            assert "Only Adam" in found
            assert "decoupled_weight_decay=False" in found
        else:
            assert_same(found, by_torch(groups, settings), settings)


@pytest.mark.ranks(1)
def test_a_config_object_is_read_like_a_dict_and_left_as_it_was():
    @dataclasses.dataclass
    class Later(OptimizerConfig):
        field_of_a_later_release: bool = True

    written = {"lr": "1e-2", "optimizer": "AdamW", "use_distributed_optimizer": "true"}
    config = Later(**BASE | written, fp16=True)
    with alone() as groups:
        model = model_on(groups)
        steps = train(model, get_optimizer(model, config), groups, range(3), batches)
        assert steps == by_pgkit(groups, {}, None)[0]
        assert (config.lr, config.fp16) == ("1e-2", True)
        with pytest.raises(ConfigError, match="clip_grad=None"):
            get_optimizer(model, dataclasses.replace(config, clip_grad=None))


@pytest.mark.cuda
@pytest.mark.parametrize(
    "case",
    [*ON_GPUS, pytest.param(NCCLS_ALLOCATOR, marks=pytest.mark.real_gpu)],
    ids=lambda case: "-".join(case[0] | case[1]),
)
@pytest.mark.ranks(2, backend="nccl")
def test_gpu_settings_give_the_single_rank_answer(case):
    with create(Layout(2)) as groups, alone() as single:
        expected, _ = by_pgkit(single, {"lr": 1e-3}, REPLICATED, **BF16)
        steps, _ = by_pgkit(groups, case[0] | {"lr": 1e-3}, case[1], **BF16)
        torch.testing.assert_close(steps, expected, rtol=2**-7, atol=0)  # bf16's last bit
