"""What two ranks do in a process that may have Transformer Engine or Apex, or stand-ins."""

from unittest import mock

from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

from pgkit import Layout, ProcessGroupCollection
from pgkit.checkpoint import load_checkpoint, save_checkpoint
from pgkit.emulation import cpu, cpu_kernels
from pgkit.training import get_model, get_optimizer, gpt_layer_spec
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
