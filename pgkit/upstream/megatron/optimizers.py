"""What Megatron's optimizers keep for each parameter, which is private to them.

None of the distributed optimizer's own checkpoint formats both reshards freely and stays small,
and its `state_dict` fails before the first step. tests/tensors/test_optimizer.py holds this module
to what the optimizers really update.
"""

from collections.abc import Callable, Iterator

import attrs
import torch
from megatron.core.optimizer import DistributedOptimizer, MegatronOptimizer
from megatron.core.optimizer.grad_scaler import MegatronGradScaler
from megatron.core.transformer.module import MegatronModule
from torch import Tensor

from pgkit.errors import ConfigError
from pgkit.protocols import Model
from pgkit.upstream.megatron.layer_wise import layer_wise_parts
from pgkit.upstream.megatron.wrappers import chunks_of, flat_buffers, inner_optimizers
from pgkit.upstream.patches import Scope, editing


@attrs.frozen(eq=False)
class Slot:
    """The elements of `parameter`, from flat index `start`, that this rank's optimizer updates.

    Attributes:
        stepped: What the torch optimizer knows them as, and the key of their state.
        is_master: Whether `stepped` is an fp32 copy, rather than the parameter's own memory.
        instance: Which of the distributed optimizer's instances this is; `None` if not distributed.
        is_only_replica: Whether the layer-wise optimizer gave the whole parameter to this rank.
    """

    parameter: torch.Tensor
    start: int
    stepped: torch.Tensor
    is_master: bool
    instance: int | None = None
    is_only_replica: bool = False


def slots_by_optimizer(
    optimizer: MegatronOptimizer,
) -> list[tuple[torch.optim.Optimizer, list[Slot]]]:
    """Each torch optimizer inside a Megatron or torch optimizer, with its slots."""
    if isinstance(optimizer, torch.optim.Optimizer):
        return [(optimizer, _whole_slots(optimizer, {}))]
    if not isinstance(optimizer, MegatronOptimizer):
        raise ConfigError(
            f"The optimizer is a {type(optimizer).__name__}. Pass a Megatron or torch optimizer."
        )
    dealt = layer_wise_parts(optimizer)
    return [
        (inner.optimizer, list(_slots(inner, is_dealt=inner in dealt)))
        for inner in inner_optimizers(optimizer)
    ]


def grad_scalers(optimizer: MegatronOptimizer) -> list[MegatronGradScaler]:
    """The loss scalers. A stage with nothing to train has one too."""
    if links := getattr(optimizer, "chained_optimizers", None):
        return [scaler for link in links for scaler in grad_scalers(link)]
    scaler = getattr(optimizer, "grad_scaler", None)
    return [] if scaler is None else [scaler]


def master_slots(model: Model) -> list[Slot]:
    """The fp32 copies that some optimizer keeps of `model`, found without that optimizer."""
    slots = []
    for chunk in chunks_of(model):
        held = {
            name: parameter
            for name, parameter in chunk.named_parameters()
            if getattr(parameter, "main_param", None) is not None
        }
        split = any(vars(p)["main_param"].numel() != p.numel() for p in held.values())
        starts = _flat_starts(chunk) if split else {}
        for name, parameter in held.items():
            master = vars(parameter)["main_param"]
            start = 0 if master.numel() == parameter.numel() else starts.get(parameter)
            if start is None:
                raise ConfigError(
                    f"An optimizer holds part of {name} in fp32, and its next step would undo the "
                    "change. Pass that optimizer too, or the model in its DDP wrapper."
                )
            slots.append(Slot(parameter, start, master, is_master=True))
    return slots


def _flat_starts(chunk: MegatronModule) -> dict[torch.Tensor, int]:
    return {
        parameter: ranges["param"].start
        for buffer in flat_buffers(chunk)
        for buckets in DistributedOptimizer._build_gbuf_range_map(buffer).values()
        for bucket in buckets
        for parameter, ranges in bucket["param_map"].items()
    }


def _slots(inner: MegatronOptimizer, *, is_dealt: bool) -> Iterator[Slot]:
    if not isinstance(inner, DistributedOptimizer):
        whole = _whole_slots(inner.optimizer, parameters_by_master(inner))
        yield from (
            (attrs.evolve(slot, is_only_replica=True) for slot in whole) if is_dealt else whole
        )
        return
    if inner.ddp_config.use_megatron_fsdp:
        raise ConfigError("pgkit cannot map an optimizer with use_megatron_fsdp=True. Turn it off.")
    # Under the precision-aware optimizer, the torch optimizer keeps the master weights itself.
    copies = not inner.config.use_precision_aware_optimizer_no_fp8_or_ds_fp8
    halves = inner.shard_fp32_from_float16_groups if copies else inner.shard_float16_groups
    for parameters, shards, is_master in (
        (inner.model_fp32_groups, inner.shard_fp32_groups, False),
        (inner.model_float16_groups, halves, copies),
    ):
        for parameter, shard in _pairs(parameters, shards):
            start = inner._get_model_param_range_map(parameter)["param"].start
            yield Slot(parameter, start, shard, is_master, inner.distributed_optimizer_instance_id)


def parameters_by_master(inner: MegatronOptimizer) -> dict[torch.Tensor, torch.Tensor]:
    """For an optimizer that is not distributed, the 16-bit parameter of each fp32 copy."""
    names = ("fp32_from_float16_groups", "float16_groups")
    return dict(_pairs(*(getattr(inner, name, []) for name in names)))


def _whole_slots(
    optimizer: MegatronOptimizer, parameter_of: dict[torch.Tensor, torch.Tensor]
) -> list[Slot]:
    return [
        Slot(parameter_of.get(stepped, stepped), 0, stepped, is_master=stepped in parameter_of)
        for group in optimizer.param_groups
        for stepped in group["params"]
        if stepped.requires_grad or stepped in parameter_of
    ]


def _pairs(left: list[list[Tensor]], right: list[list[Tensor]]) -> Iterator[tuple[Tensor, Tensor]]:
    for one, other in zip(left, right, strict=True):
        yield from zip(one, other, strict=True)


def lacks_own_masters(chunk: torch.nn.Module) -> bool:
    """`main_param` is also `None` on a parameter that only other replicas update."""
    without = {p for p in chunk.parameters() if getattr(p, "main_param", p) is None}
    return bool(without) and not without.isdisjoint(_flat_starts(chunk))


def state_scales(adam: torch.optim.Optimizer, stepped: Tensor) -> dict[str, Tensor]:
    """What Transformer Engine's `FusedAdam` multiplies each narrow state of `stepped` by."""
    scales: dict[str, Tensor] = getattr(adam, "_scales", {}).get(stepped, {})
    return scales


def keep_out_of_grad_norm(parameter: torch.nn.Parameter) -> None:
    """Megatron's norm and count of zeros skip a `shared` parameter, and its master copies too."""
    vars(parameter)["shared"] = True


def reduced_part(optimizer: MegatronOptimizer, parameter: torch.nn.Parameter) -> slice:
    """The part of a flat `main_grad` that this rank's optimizer applies.

    Under the distributed optimizer the rest was never summed over replicas. Megatron tells which
    part it is only through a private method.
    """
    for inner in inner_optimizers(optimizer):
        if not isinstance(inner, DistributedOptimizer):
            return slice(0, parameter.numel())
        if parameter in inner.model_param_gbuf_map:
            part = inner._get_model_param_range_map(parameter)["param"]
            return slice(part.start, part.end)
    return slice(0, 0)


@editing("glue", Scope.OBJECT, ".optimizer:MegatronOptimizer.prepare_grads")
def around_update(
    optimizer: MegatronOptimizer, before_grads: Callable[[], None], after_update: Callable[[], None]
) -> None:
    """Tells a witness when a step begins, and when it has changed this rank's weights, since
    Megatron's optimizers have no hooks. A loop may call `prepare_grads` twice for one step."""
    stock = optimizer.prepare_grads

    def prepare_grads() -> object:
        before_grads()
        return stock()

    optimizer.prepare_grads = prepare_grads
    inner_optimizers(optimizer)[-1].optimizer.register_step_post_hook(lambda *_: after_update())


@editing("speed", Scope.OBJECT)
def fuse_adam(optimizer: MegatronOptimizer) -> None:
    """Has torch's Adam update all parameters in one kernel, which Megatron never asks it to. The
    setting is on only during a step, since checkpoints hold a group's settings."""
    for inner in inner_optimizers(optimizer):
        if type(adam := inner.optimizer) in (torch.optim.Adam, torch.optim.AdamW):
            adam.register_step_pre_hook(_begin_fused_step)
            adam.register_step_post_hook(_end_fused_step)


def _begin_fused_step(adam: torch.optim.Optimizer, *unused: object) -> None:
    for group in adam.param_groups:
        group["fused"] = True
    for parameter, state in adam.state.items():
        count = state.get("step")  # a load leaves it on the host
        if count is not None and (count.device, count.dtype) != (parameter.device, torch.float32):
            state["step"] = count.to(parameter.device, torch.float32)


def _end_fused_step(adam: torch.optim.Optimizer, *unused: object) -> None:
    for group in adam.param_groups:
        group["fused"] = None
