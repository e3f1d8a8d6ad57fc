"""One rank's model and optimizer on one collection, and a copy that outlives them."""

import contextlib
import copy
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import torch

from pgkit.collections import ProcessGroupCollection
from pgkit.collections.collective import Collective, gather
from pgkit.collections.communicators import Communicators
from pgkit.collections.members import Members
from pgkit.collections.resolve import resolve_collection
from pgkit.errors import ConfigError
from pgkit.models.record import require_trainable
from pgkit.recovery.plan import HeldState, StateVersion
from pgkit.reshard import ReshardError
from pgkit.tensors.optimizer_settings import merge_settings
from pgkit.tensors.shard import Shard
from pgkit.tensors.transfer.exchange import move_shards
from pgkit.tensors.view import ModelView
from pgkit.training import StepResult, forward_backward, optimizer_step, train_step
from pgkit.training.packing import lacks_samples
from pgkit.upstream.megatron.optimizers import grad_scalers, slots_by_optimizer
from pgkit.upstream.megatron.ownership import deals_out_parameters
from pgkit.upstream.megatron.schedulers import load_scheduler_state

Build = Callable[[ProcessGroupCollection], tuple[Any, ...]]
Batches = Callable[[int], Sequence[Mapping[str, Any] | Sequence[Mapping[str, Any]]]]


@attrs.frozen(eq=False)
class HostState:
    """A rank's state in host memory, so that the next model has the GPU to itself."""

    holding: HeldState
    weights: list[Shard]
    optimizer: list[Shard]
    settings: dict[str, Any]


class Replica:
    """Knows at every moment whether its state is that of a whole number of steps.

    Attributes:
        intact: False until the state is restored, and while the optimizer changes it.
        result: Of the last step.
        settled: Whether that step's `after_step` and save have finished.
        gathered: Whether the weights are known to have caught up with that step.
        unexplained_rows: Those of its vocabulary, unless the model knows how many are padding.
    """

    def __init__(self, groups: ProcessGroupCollection, build: Build, generation: int) -> None:
        self.groups, self._generation = groups, generation
        self.iteration, self.intact, self.settled = 0, False, True
        self.gathered = False
        self.result: StepResult | None = None
        with groups.activate():
            built = build(groups)
        if not isinstance(built, tuple) or len(built) not in (2, 3):
            raise ConfigError(
                f"build returned a {type(built).__name__}. "
                "Return (model, optimizer) or (model, optimizer, scheduler)."
            )
        self.model, self.optimizer = built[:2]
        self.scheduler = built[2] if len(built) == 3 else None
        self._ddp_config = require_trainable(self.model)[0].ddp_config
        resolve_collection(groups, self.model)
        self.view = ModelView.of(self.model, groups)
        weights = self.view.shards()
        self.view.optimizer_target(self.optimizer, weights)  # refuses what could not be recovered
        unexplained = (s for s in weights if s.padded and s.vocabulary is None)
        self.unexplained_rows = min((s.unstacked()[0][0] for s in unexplained), default=math.inf)
        self._buffers = [s.tensor for s in weights if not isinstance(s.owner, torch.nn.Parameter)]
        self._before_step: tuple[list[torch.Tensor], list[Any]] | None = None
        for inner, _ in slots_by_optimizer(self.optimizer):
            inner.register_step_pre_hook(lambda *_: setattr(self, "intact", False))

    def step(
        self, batches: Batches, options: Mapping[str, object], require_sound: Callable[[], None]
    ) -> None:
        self.gathered = False
        # A step changes these before the weights: a router's bias, a witness's ids, the loss scale.
        self._before_step = (
            [buffer.clone() for buffer in self._buffers],
            [copy.deepcopy(scaler.state_dict()) for scaler in grad_scalers(self.optimizer)],
        )
        batch = batches(self.iteration)
        if isinstance(batch, Mapping) or not isinstance(batch, Sequence):
            raise ConfigError(
                f"batches({self.iteration}) returned a {type(batch).__name__}. Return a list of "
                "the microbatches of all replicas, each a dict."
            )
        result = self._train(batch, options)
        require_sound()
        if self.scheduler is not None and not result.skipped:
            self.scheduler.step(increment=1)
        self.iteration += 1
        self.result, self._before_step = result, None
        self.intact, self.settled = True, False

    def _train(self, batch: Sequence[Any], options: Mapping[str, Any]) -> StepResult:
        groups, trained = self.groups, (self.model, self.optimizer)

        def own(given: Sequence[Any]) -> Sequence[Any]:
            return given if lacks_samples(given) else given[groups.dp.rank() :: groups.dp.size()]

        if not batch or not all(isinstance(part, list | tuple) for part in batch):
            return train_step(*trained, own(batch), groups=groups, **options)
        self.optimizer.zero_grad()  # an interrupted step may have left gradients pending
        parts = [forward_backward(*trained, own(part), groups=groups, **options) for part in batch]
        update = optimizer_step(*trained, groups=groups)
        loss, tokens = sum(part.loss for part in parts), sum(part.tokens for part in parts)
        metrics = {
            name: statistics.fmean(part.metrics[name] for part in parts if name in part.metrics)
            for name in dict.fromkeys(name for part in parts for name in part.metrics)
        }
        return StepResult(loss, update.grad_norm, tokens, update.skipped, metrics)

    def holding(self) -> HeldState | None:
        # With overlap_param_gather, a rank's weights lag until it has heard from all its replicas.
        if not self.intact or (self._ddp_config.overlap_param_gather and not self.gathered):
            return None
        return HeldState(
            StateVersion(self.iteration, self._generation),
            replicated=not (
                self._ddp_config.use_distributed_optimizer or deals_out_parameters(self.optimizer)
            ),
            result=attrs.asdict(self.result) if self.result else None,
            settled=self.settled,
        )

    @torch.no_grad()
    def snapshot(self, holding: HeldState) -> HostState:
        """It does not communicate. The replica is not used afterwards."""
        if self._before_step:
            buffers, scales = self._before_step
            for buffer, before in zip(self._buffers, buffers, strict=True):
                buffer.copy_(before)
            with self.groups.activate():
                for scaler, before in zip(grad_scalers(self.optimizer), scales, strict=True):
                    scaler.load_state_dict(before)
        weights = self.view.shards()
        state = self.view.read_optimizer(self.optimizer, weights)
        streams = self.groups.rng.state_dict()
        settings = {
            "optimizer": state.settings,
            "scheduler": self.scheduler and self.scheduler.state_dict(),
            "streams": {name: streams[name] for name in ("seed", "vary_across_replicas")},
        }
        return HostState(holding, _on_host(weights), _on_host(state.shards), settings)


def _on_host(shards: Sequence[Shard]) -> list[Shard]:
    return [
        attrs.evolve(s, tensor=tensor, owner=tensor) for s in shards for tensor in [s.tensor.cpu()]
    ]


class Carrier:
    """The gloo group on which state passes between `ranks`. All of them make it."""

    def __init__(self, ranks: Sequence[int], timeout: float) -> None:
        self._owner = Communicators(ranks, {"purpose": "recovery"}, backend="gloo", timeout=timeout)
        try:
            self.group = self._owner.open("recovery", ranks)
        except BaseException:
            self.close(abort=True)
            raise
        self.members = Members.of(self.group, self._owner.timeout)
        self.members.one_call = True

    def close(self, *, abort: bool) -> None:
        self._owner.close(abort=abort)


def transfer(
    source: HostState | None, target: Replica | None, carrier: Carrier, iteration: int
) -> None:
    """Fill the new replicas from the survivors' snapshots. Each rank has one or both."""
    weights = target.view.shards() if target else []
    state = target.view.optimizer_target(target.optimizer, weights) if target else None
    with target.view.filling() if target else contextlib.nullcontext():
        own = source.settings if source else None
        views = list(filter(None, gather(own, carrier.group).values()))
        collective = Collective(carrier.members, ReshardError, ReshardError)
        move_shards(source.weights if source else [], weights, collective)
        settings = merge_settings(view["optimizer"] for view in views)
        with state.writing(settings) if state else contextlib.nullcontext():
            move_shards(
                source.optimizer if source else [], state.shards if state else [], collective
            )
    if target is None:
        return
    with target.groups.activate():
        if target.scheduler is not None:
            load_scheduler_state(target.scheduler, views[0]["scheduler"], "saved")
    target.groups.rng.seed(iteration=iteration, **views[0]["streams"])
    target.iteration = iteration
