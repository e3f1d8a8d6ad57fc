"""A program that saves and loads Megatron's distributed optimizer goes on as if it had not."""

import contextlib
import copy

import pytest
import torch
from megatron.core import optimizer
from megatron.core import parallel_state as mpu
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedBase
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, distrib_optimizer, get_megatron_optimizer
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

from pgkit import replace_mpu
from pgkit.upstream.bindings import Bindings
from pgkit.upstream.megatron.versions import MEGATRON
from pgkit.upstream.patches import turned_off
from tests.models import VOCAB, global_batch

pytestmark = [pytest.mark.newest, pytest.mark.patches]
BF16 = {"bf16": True, "params_dtype": torch.bfloat16}
PLAIN_OFFLOAD = {"optimizer_cpu_offload": True, "optimizer_offload_fraction": 0.5}
OFFLOAD = PLAIN_OFFLOAD | {"use_precision_aware_optimizer": True}  # 0.21 has no other
OFFLOADS = ({}, OFFLOAD, PLAIN_OFFLOAD) if MEGATRON < (0, 21) else ({}, OFFLOAD)


class Program:
    def __init__(self, seed, precision, offload):
        torch.manual_seed(seed)
        model_parallel_cuda_manual_seed(seed)
        sizes = {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 2}
        config = TransformerConfig(**sizes, hidden_dropout=0, attention_dropout=0, **precision)
        gpt = GPTModel(config, get_gpt_layer_local_spec(), VOCAB, 8)
        ddp = DistributedDataParallelConfig(use_distributed_optimizer=True)
        self.model = DistributedDataParallel(
            config, ddp, Float16Module(config, gpt) if precision else gpt
        )
        settings = OptimizerConfig(lr=0.01, use_distributed_optimizer=True, **precision | offload)
        self.optimizer = get_megatron_optimizer(settings, [self.model])

    def train(self, steps):
        for step in steps:
            batch = global_batch(step, [(2, 8)] * 2)[mpu.get_data_parallel_rank()]
            self.model.zero_grad_buffer()
            self.optimizer.zero_grad()
            positions = torch.arange(8).expand(2, 8)
            self.model(**batch, position_ids=positions, attention_mask=None).mean().backward()
            finalize_model_grads([self.model])
            self.optimizer.step()
        return [parameter.detach().clone() for parameter in self.model.parameters()]

    def sharded(self, form, **how):
        group = mpu.get_data_parallel_group(with_context_parallel=True)
        metadata = {"distrib_optim_sharding_type": form, "dp_cp_group": group}
        weights = self.model.sharded_state_dict(metadata=metadata)
        return self.optimizer.sharded_state_dict(weights, metadata=metadata, **how)

    def resume(self, saved, form, folder):
        self.model.load_state_dict(copy.deepcopy(saved.model.state_dict()))
        if form == "torch":  # --ckpt-format torch
            saved.optimizer.save_parameter_state(folder / "moments.pt")
            self.optimizer.load_state_dict(copy.deepcopy(saved.optimizer.state_dict()))
            self.optimizer.load_parameter_state(folder / "moments.pt")
        else:
            self.optimizer.load_state_dict(
                loaded(self.sharded(form, is_loading=True), saved.sharded(form))
            )


def loaded(wanted, saved):
    """What `dist_checkpointing` gives on the same layout. On torch 2.16 it cannot save."""
    if isinstance(wanted, LocalNonpersistentObject):
        return wanted.unwrap()
    if isinstance(wanted, ShardedBase):
        return dict_list_map_outplace(detached, saved.data)
    if isinstance(wanted, dict):
        return {key: loaded(wanted.get(key), value) for key, value in saved.items()}
    if isinstance(wanted, list):
        return [loaded(*pair) for pair in zip(wanted, saved, strict=True)]
    return saved


def detached(value):
    return value.detach().clone() if torch.is_tensor(value) else value


def taking(adam):
    """Megatron takes torch's Adam on a GPU without Transformer Engine, and on a CPU collection."""
    if adam == "fused":
        return contextlib.nullcontext()
    flags = dict.fromkeys(("HAVE_APEX_OR_TE", "USING_TE_OPTIMIZER", "USING_APEX_OPTIMIZER"), False)
    return Bindings(
        (optimizer, {"Adam": torch.optim.AdamW, "USING_PYTORCH_OPTIMIZER": True}),
        (distrib_optimizer, {"Adam": torch.optim.Adam} | flags),
    )


def resumes(adam, form, folder, precision, offload):
    with replace_mpu(), taking(adam):
        mpu.initialize_model_parallel()
        unbroken, resumed = Program(1, precision, offload), Program(2, precision, offload)
        unbroken.train(range(3))
        resumed.resume(unbroken, form, folder)
        return all(map(torch.equal, resumed.train([3, 4]), unbroken.train([3, 4])))


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_a_resumed_run_equals_the_unbroken_one(tmp_path):
    found = {
        (adam, form, bool(bf16), len(offload)): resumes(adam, form, tmp_path, bf16, offload)
        for adam in ("fused", "torch")
        for form in ("dp_reshardable", "fully_reshardable", "torch")
        for bf16 in ({}, BF16)
        for offload in OFFLOADS
        if adam == "torch" or bf16 or form == "dp_reshardable"
    }
    assert all(found.values()), [case for case, equal in found.items() if not equal]


@pytest.mark.ranks(1)
@pytest.mark.warm("engine")
def test_megatron_needs_each_patch(tmp_path):
    for patch, adam, offload, fixed_in in (
        ("state_before_the_first_step", "torch", {}, 99),
        ("a_step_count_for_each_parameter", "torch", {}, 99),
        ("moments_without_the_step_count", "torch", {}, 21),
        ("offloading_fp32_shards", "torch", OFFLOAD, 20),
        ("fp32_shards_that_stay_on_the_gpu", "torch", OFFLOAD, 21),
        ("a_loaded_step_count_goes_on", "fused", OFFLOAD, 21),
    ):
        equal = False
        with (
            turned_off(patch),
            contextlib.suppress(AssertionError, KeyError, RuntimeError, ValueError),
        ):
            equal = resumes(adam, "dp_reshardable", tmp_path, {}, offload)
        assert equal == ((0, fixed_in) <= MEGATRON), patch
