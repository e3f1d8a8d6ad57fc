"""What two ranks do in a process that may have Transformer Engine or Apex, or stand-ins."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

from pgkit import ConfigError, Layout, ProcessGroupCollection
from pgkit.checkpoint import load_checkpoint, save_checkpoint
from pgkit.emulation import cpu, cpu_kernels
from pgkit.models.layers.attention import TorchAttention
from pgkit.reshard import Resharder
from pgkit.tensors.box import Box
from pgkit.tensors.model import model_shards
from pgkit.training import get_model, get_optimizer, gpt_layer_spec, layer_spec, unwrap_model
from pgkit.upstream.bindings import Bindings
from pgkit.upstream.megatron.wrappers import inner_optimizers
from tests.engine.stand_ins import CUDA_ONLY
from tests.models import BF16, MOE, VOCAB, global_batch, tiny_config, train

create = ProcessGroupCollection.create
RMS = {"normalization": "RMSNorm"}
EXPERTS_SPLIT, TENSORS_SPLIT = Layout(2, ep=2), Layout(2, tp=2)


def model_of(groups, spec=None, *, layers=None, seed=7, ddp=None, **settings):
    groups.rng.seed(seed)
    config = tiny_config(groups.layout, num_layers=2, **settings)

    def provide(pre_process, post_process, pg_collection):
        return GPTModel(
            *(config, spec or gpt_layer_spec(config, layers=layers), VOCAB, 64),
            pre_process=pre_process,
            post_process=post_process,
            pg_collection=pg_collection,
        )

    return get_model(provide, ddp_config=ddp, groups=groups)


def trainable(groups, *args, optimizer="adam", **settings):
    model = model_of(groups, *args, **settings)
    return model, get_optimizer(model, {"lr": 1e-2, "clip_grad": 0.1, "optimizer": optimizer})


def steps(job, groups, numbers):
    return train(*job, groups, numbers, lambda step: global_batch(step, ((2, 8),) * 2))


def training(folder):
    """Losses, gradient norms and optimizer state, which no installed library may change."""
    found = {}
    with create(EXPERTS_SPLIT) as groups:
        job = trainable(groups, **MOE, **RMS, **BF16)
        found["MoE"] = steps(job, groups, [0, 1])
        save_checkpoint(folder / "resumed", 2, *job)
        job = trainable(groups, seed=8, **MOE, **RMS, **BF16)
        load_checkpoint(folder / "resumed", *job)
        found["resumed"] = steps(job, groups, [2, 3])
        with groups.activate():
            states = [inner.state_dict()["optimizer"] for inner in inner_optimizers(job[1])]
        found["steps"] = [group["step"] for state in states for group in state["param_groups"]]
    with create(TENSORS_SPLIT) as groups:
        whole = {"use_distributed_optimizer": False}
        job = trainable(groups, optimizer="sgd", ddp=whole, **BF16)
        found["SGD"] = steps(job, groups, [0, 1])
        found["norms"] = sorted({type(m).__name__ for m in job[0][0].modules() if is_norm(m)})
        for name in ("LayerNorm", "RMSNorm"):
            spec = get_gpt_layer_local_spec(normalization=name)  # outside activate()
            job = trainable(groups, spec, normalization=name)
            found[f"Megatron's spec with {name}"] = steps(job, groups, [0, 1])
    return found


def is_norm(module):
    return "Norm" in type(module).__name__


def rebindings_needed(folder):
    """The groups of rebindings without which a step fails."""
    groups_of_changes = (
        cpu_kernels.torch_optimizers,
        cpu_kernels.torch_multi_tensor_calls,
        cpu_kernels.torch_norms,
        cpu_kernels.torch_matmuls,
        cpu_kernels.no_engine_helpers,
    )
    needed = []
    with create(EXPERTS_SPLIT) as groups:
        for changes in groups_of_changes:
            stock = [(owner, {n: getattr(owner, n) for n in new}) for owner, new in changes.build()]
            with groups.activate(), Bindings(*stock):
                try:
                    steps(trainable(groups, get_gpt_layer_local_spec(4), **MOE), groups, [0])
                except RuntimeError as error:
                    needed += [changes.name] if CUDA_ONLY in str(error) else [str(error)]
    return needed


def final_norm_on_a_gpu(folder):
    """A CUDA collection has none of a CPU collection's rebindings."""
    with create(Layout(2)) as groups, mock.patch.object(cpu, "_PATCHES", Bindings()):
        config = tiny_config(groups.layout, **RMS)
        norm = gpt_layer_spec(config, groups=groups, layers="torch").layer_norm
        return type(norm(config=config, hidden_size=8)).__name__


def as_on_a_gpu():
    return mock.patch.object(layer_spec, "_why_no_engine", return_value=None)


def part_of(whole, shard):
    return whole[shard.box.slices_in(Box.whole(shard.global_shape))]


def scramble(model, groups):
    """Give each element a value of its own, the same on its replicas. Norms start as all ones."""
    for shard in model_shards(model, groups):
        generator = torch.Generator().manual_seed(sum(shard.key.encode()))
        whole = torch.randn(shard.global_shape, generator=generator)
        shard.tensor.copy_(part_of(whole, shard))


def whole_weights(model, groups):
    """Without pipeline stages every rank has a part of each key. Replicas must agree."""
    shards = model_shards(model, groups)
    whole = {shard.key: torch.full(shard.global_shape, -torch.inf) for shard in shards}
    for shard in shards:
        part_of(whole[shard.key], shard).copy_(shard.tensor)
    flat = torch.cat([whole[key].flatten() for key in sorted(whole)])
    dist.all_reduce(flat, dist.ReduceOp.MAX)
    torch.nn.utils.vector_to_parameters(flat, [whole[key] for key in sorted(whole)])
    for shard in shards:
        assert part_of(whole[shard.key], shard).equal(shard.tensor), shard.key
    return whole


def assert_same_weights(one, other):
    torch.testing.assert_close(whole_weights(*one), whole_weights(*other), rtol=0, atol=0)


MODELS = {
    "dense": {"add_bias_linear": True, "qk_layernorm": True},
    "grouped experts": MOE | RMS | {"moe_grouped_gemm": True},
    "mixed layers": {
        **MOE,
        "moe_grouped_gemm": False,
        "moe_layer_freq": [0, 1],
        "moe_shared_expert_intermediate_size": 16,
    },
}


def crossing(folder):
    """torch's layers to the engine's and back, on another layout, by both ways of moving."""
    with create(EXPERTS_SPLIT) as here, create(TENSORS_SPLIT) as there, as_on_a_gpu():
        for name, settings in MODELS.items():
            ours = model_of(here, layers="torch", **settings)
            theirs = model_of(there, layers="transformer_engine", **settings)
            names = {name for name, _ in theirs[0].named_parameters()}
            assert any(name.endswith("linear_qkv.layer_norm_weight") for name in names)
            assert any(n.endswith("weight3") for n in names) == (name == "grouped experts")
            assert_same_weights((ours, here), (theirs, there))  # one seed, one model

            scramble(ours, here)
            back = model_of(here, layers="torch", seed=8, **settings)
            for source, target in itertools.pairwise((ours, theirs, back)):
                with Resharder(source, target) as resharder:
                    resharder.run()
            assert_same_weights((ours, here), (theirs, there))
            assert_same_weights((ours, here), (back, here))
            layer, other = (unwrap_model(model[0]).decoder.layers[1] for model in (ours, theirs))
            if "num_moe_experts" in settings:  # by the modules' own names, not by pgkit's keys
                assert layer.pre_mlp_layernorm.weight.equal(other.pre_mlp_layernorm.weight)

            first = trainable(here, layers="torch", **settings)
            steps(first, here, [0])
            between = trainable(there, layers="transformer_engine", seed=8, **settings)
            last = trainable(here, layers="torch", seed=9, **settings)
            for number, (saved, loaded) in enumerate(itertools.pairwise((first, between, last))):
                save_checkpoint(folder / name, number, *saved)
                load_checkpoint(folder / name, *loaded)
            assert_same_weights((first[0], here), (between[0], there))
            assert steps(last, here, [1, 2]) == steps(first, here, [1, 2])  # so Adam's state too
    return list(MODELS)


def choice_of_layers(folder):
    def linear(groups, layers=None, **settings):
        spec = gpt_layer_spec(tiny_config(Layout(), **settings), groups=groups, layers=layers)
        return spec.layer_specs[0].submodules.self_attention.submodules.linear_proj.__name__

    with create(Layout(2)) as groups:
        with pytest.raises(ConfigError, match="needs a GPU, and the collection is on cpu"):
            linear(groups, "transformer_engine")
        found = {"CPU": linear(groups)}
        with as_on_a_gpu():
            found |= {"GPU": linear(groups), "torch": linear(groups, "torch")}
            found["local"] = linear(groups, transformer_impl="local")
    return found


def attention_under_cp(folder):
    """For each setting, what the two layers' attention is, or why it is refused."""
    half = BF16 | {"kv_channels": 8}
    window = half | {"window_size": (3, 0), "window_attn_skip_freq": [0, 1]}
    cases = {
        "bf16": half,
        "fp32": {"kv_channels": 8},
        "fp32, asked for": {"kv_channels": 8, "layers": "transformer_engine"},
        "window": window,
        "window, one head": window | {"num_query_groups": 1},
        "window, all_gather": window | {"cp_comm_type": "all_gather"},
        "window, p2p": window | {"cp_comm_type": "p2p"},
    }
    found = {}
    with create(Layout(2, cp=2)) as groups, as_on_a_gpu():
        for name, settings in cases.items():
            try:
                decoder = unwrap_model(model_of(groups, **settings)[0]).decoder
            except ConfigError as error:
                found[name] = str(error)
                continue
            cores = [layer.self_attention.core_attention for layer in decoder.layers]
            found[name] = [
                "torch" if isinstance(core, TorchAttention) else core.cp_comm_type for core in cores
            ]
    return found
