"""Megatron's layer-wise optimizer, for a model that was wrapped before its optimizer was chosen.

Megatron's builder wants DDP's buffers laid out for this optimizer. Its class also takes ready
optimizers and whole gradients, which any DDP can give, and pgkit builds it in that way.
"""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import ChainedOptimizer, MegatronOptimizer, OptimizerConfig
from megatron.core.optimizer.layer_wise_optimizer import LayerWiseDistributedOptimizer

from pgkit.errors import ConfigError
from pgkit.upstream.megatron.parallel_state import NativeCollection
from pgkit.upstream.megatron.wrappers import bucket_groups, inner_optimizers
from pgkit.upstream.patches import Patch, Scope, editing, under

_OWNER = "member"
_STOCK = ".optimizer.layer_wise_optimizer:LayerWiseDistributedOptimizer."
_LAYER_WISE = Patch(
    "layer_wise_on_a_collection",
    "glue",
    Scope.OBJECT,
    "Gives `get_optimizer` a subclass of the layer-wise optimizer that sums norms over the "
    "collection, where Megatron before 0.20 waits for the whole world. It deals out experts even "
    "if the dense weights have one replica. Owners broadcast their weights, since gloo cannot "
    "gather parts of unequal sizes.",
    under(_STOCK, "shard_params", "allgather_params", "get_grad_norm", "count_zeros"),
    uses=under(_STOCK, "_shard_params_ping_pong", "broadcast_params"),
    where_present=under(_STOCK, "has_grad_norm_group", "_get_grad_norm_for_group"),
    since=(0, 18),
)


class LayerWiseOptimizer(LayerWiseDistributedOptimizer):  # type: ignore[misc]
    """Each parameter is updated whole, by one of its replicas.

    Args:
        parts: Megatron's fp32 optimizers, which have no master weights yet and have not stepped.
        members: All ranks that train the model.
    """

    dp_cp_params_list: list[object]
    expt_dp_params_list: list[object]

    def __init__(
        self,
        parts: list[MegatronOptimizer],
        config: OptimizerConfig,
        groups: NativeCollection,
        members: dist.ProcessGroup,
    ) -> None:
        _LAYER_WISE.require()
        # In bf16 Megatron wraps torch's optimizers itself, once it has dealt out the parameters.
        links = [part.optimizer if config.bf16 else part for part in parts]
        super().__init__(links, config, groups, [part.init_state_fn for part in parts])
        self._member = members.rank()
        for link in self.chained_optimizers:
            link.grad_stats_parallel_group, link.tp_group = members, groups.tp

    def shard_params(self, optimizers: list[object], *unused: object, **also: object) -> None:
        dense, experts = self.pg_collection.dp_cp.size(), self.pg_collection.expt_dp.size()
        self._shard_params_ping_pong(optimizers, dense, experts)
        if dense == 1:
            self.dp_cp_params_list = []
        if experts == 1:
            self.expt_dp_params_list = []

    def allgather_params(self) -> None:
        self.broadcast_params()

    def state_dict(self) -> object:
        """It says whose it is, since another replica's parameters may have the same shapes."""
        state_dict = super().state_dict()
        for entry in _entries(state_dict):
            entry[_OWNER] = self._member
        return state_dict

    def load_state_dict(self, state_dict: object) -> None:
        """Megatron's takes only a dict, though its `state_dict` gives a list."""
        for entry in _entries(state_dict):
            require_own_state(entry.get(_OWNER, self._member), self._member)
        if isinstance(state_dict, list):
            state_dict = dict(enumerate(state_dict))
        super().load_state_dict(state_dict)

    def get_grad_norm(self) -> object:
        return ChainedOptimizer.get_grad_norm(self)

    def has_grad_norm_group(self, grad_norm_group: str) -> object:
        return ChainedOptimizer.has_grad_norm_group(self, grad_norm_group)

    def _get_grad_norm_for_group(self, grad_norm_group: str) -> object:
        return ChainedOptimizer._get_grad_norm_for_group(self, grad_norm_group)

    def count_zeros(self) -> object:
        return sum(link.count_zeros() for link in self.chained_optimizers)


def _entries(state_dict: Any) -> list[dict[str, Any]]:
    return state_dict if isinstance(state_dict, list) else [state_dict]


def require_own_state(owner: int, member: int) -> None:
    if owner != member:
        raise ConfigError(
            f"Member {member} was given the optimizer's state_dict() of member {owner}. Each rank "
            "must load its own. pgkit.checkpoint loads on any layout."
        )


@editing(
    "glue",
    Scope.OBJECT,
    ".distributed.param_and_grad_buffer:_ParamAndGradBucketGroup.start_grad_sync",
    since=(0, 18),
)
def reduce_whole_gradients(chunk: DistributedDataParallel) -> None:
    """Has a DDP that was made for the distributed optimizer sum whole gradients on every replica,
    for the layer-wise optimizer. Other optimizers of the model still find their parts."""
    if not scatters_gradients(chunk):
        return
    for group in bucket_groups(chunk):

        def start_grad_sync(
            force_all_reduce: bool = True, stock: Callable[..., None] = group.start_grad_sync
        ) -> None:
            stock(force_all_reduce=True)

        group.start_grad_sync = start_grad_sync
    chunk.pgkit_reduces_whole_gradients = True


def scatters_gradients(chunk: DistributedDataParallel) -> bool:
    """Whether each replica gets only its part of the summed gradients."""
    whole = vars(chunk).get("pgkit_reduces_whole_gradients", False)
    return bool(chunk.ddp_config.use_distributed_optimizer) and not whole


def is_laid_out_by_layer(buffer: Any) -> bool:
    """Whether DDP's buffer was made for this optimizer, as Megatron's training script makes it."""
    return bool(getattr(buffer.params[0], "is_managed_by_layer_wise_optimizer", False))


def layer_wise_parts(optimizer: MegatronOptimizer) -> list[MegatronOptimizer]:
    """Those of `inner_optimizers` whose parameters no other replica updates."""
    if isinstance(optimizer, LayerWiseDistributedOptimizer):
        return inner_optimizers(optimizer)
    links = getattr(optimizer, "chained_optimizers", ())
    return [part for link in links for part in layer_wise_parts(link)]
