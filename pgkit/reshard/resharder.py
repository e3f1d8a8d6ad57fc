"""`Resharder`."""

from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any, Self, TypeVar

import attrs

from pgkit.arguments import as_count
from pgkit.collections import ProcessGroupCollection
from pgkit.collections.collective import Collective, gather
from pgkit.collections.communicators import Communicators
from pgkit.collections.members import Members
from pgkit.errors import ConfigError, GroupError
from pgkit.layout import Layout
from pgkit.layout.ranks import describe_ranks
from pgkit.models.parts import Parts
from pgkit.protocols import Model
from pgkit.reshard.errors import ReshardError
from pgkit.reshard.optimizers import StateMove
from pgkit.reshard.side import LORA, MAKE, RUN, TIED, Side
from pgkit.tensors.shard import Shard
from pgkit.tensors.transfer.exchange import Exchange
from pgkit.tensors.transfer.rounds import DEFAULT_BUCKET_BYTES

T = TypeVar("T")


class Resharder:
    """Copies a model's weights into the same model under another layout, with no disk.

    The two sides may be on the same ranks, on overlapping ranks or on separate ones. Every rank of
    either side makes it and calls `run`; no other rank does. The plan is made once, here. A LoRA
    model's adapter is merged on the way, unless the target has the same adapter.

    ```python
    with Resharder(trainer, rollout, source=train_groups, target=rollout_groups) as resharder:
        for microbatches in data:
            train_step(trainer, optimizer, microbatches)
            resharder.run()
    ```

    Args:
        source_model: This rank's chunks of the model to read, or `None` if it has none.
        target_model: This rank's chunks of the model to write, or `None` if it has none.
        source: The source's collection, by default the model's own. A rank that is not on that side
            passes its `Layout`, which for a `MultimodalModel` is any that has all of its ranks.
        target: The same for the target.
        optimizers: The source's and the target's, with `None` for a side that this rank is not on.
            Master weights, moments, step counts, group settings and the loss scale then move too.
        bucket_bytes: A run takes at most two of these in extra memory on each rank.
        vocab_size: The vocabulary without its padding. Given this, the two sides may be padded to
            any lengths. Models from `from_pretrained` or `gpt_model_kwargs` know it themselves.
        backend: For the transfers. The default is that of torch's default group.
        timeout: Seconds or a `timedelta`, for the other ranks to come and for each transfer.

    Attributes:
        sent_bytes: What this rank sends in each run.
        received_bytes: What this rank receives in each run.

    Raises:
        ReshardError: On every rank, if some element of the target would not be written exactly
            once, or the optimizers do not match. The message names the parameter.
    """

    sent_bytes: int
    received_bytes: int

    def __init__(
        self,
        source_model: Model | Parts | None,
        target_model: Model | Parts | None,
        *,
        source: ProcessGroupCollection | Layout | None = None,
        target: ProcessGroupCollection | Layout | None = None,
        optimizers: tuple[Any, Any] | None = None,
        bucket_bytes: int = DEFAULT_BUCKET_BYTES,
        vocab_size: int | None = None,
        backend: str | None = None,
        timeout: timedelta | float | None = None,
    ) -> None:
        sides = Side.of("source", source_model, source), Side.of("target", target_model, target)
        members = sorted({rank for side in sides for rank in side.layout.ranks})
        terms = {f"the {side.name}": describe_ranks(sorted(side.layout.ranks)) for side in sides}
        terms |= {"bucket_bytes": repr(bucket_bytes), "vocab_size": repr(vocab_size)}
        terms |= {"optimizers": "None" if optimizers is None else "a pair"}
        self._communicators = Communicators(members, terms, backend=backend, timeout=timeout)
        self._broken = False
        self._members = Members.of(
            self._communicators.open("reshard", members), self._communicators.timeout
        )
        self._collective = Collective(self._members, ReshardError, ReshardError)
        try:
            move = _plan(*sides, optimizers, self._collective, bucket_bytes, vocab_size)
        except BaseException:
            self.close()
            raise
        self._open: _Move | None = move
        plans = [move.weights.plan, *([move.state.exchange.plan] if move.state else [])]
        self.sent_bytes = sum(plan.sent_bytes for plan in plans)
        self.received_bytes = sum(plan.received_bytes for plan in plans)

    def run(self) -> None:
        """Give the target the source's weights as of its latest optimizer step.

        Either side may be offloaded. Without `optimizers`, the master weights of any optimizer that
        the target has follow its weights.

        Raises:
            ReshardError: On every rank, if a model has changed since the plan was made, or the
                target's optimizer keeps master weights that cannot follow.
            GroupError: A rank was lost or came too late.
        """
        if self._open is None or self._broken:
            state = "is closed" if self._open is None else "failed in the middle of a run"
            raise GroupError(f"This Resharder {state}. Make a new one.")
        try:
            self._open.run(self._collective)
        except (ReshardError, ConfigError):
            raise  # with nothing sent
        except BaseException as error:
            self._broken = True  # messages that are left on their way would meet the next run's
            if not isinstance(error, RuntimeError):
                raise
            raise GroupError(
                f"Resharding failed, and the target may be half written: {error} "
                "Make a new Resharder once all its ranks are there."
            ) from error

    def close(self) -> None:
        """Destroy its process group and let go of both models. A second call does nothing."""
        self._open = None
        for owner in (self._members, self._communicators):
            owner.close(abort=self._broken)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


@attrs.frozen(eq=False)
class _Move:
    """`merges` is whether the source's adapter is merged, as the target has none."""

    source: Side
    target: Side
    weights: Exchange
    state: StateMove | None
    merges: bool

    def run(self, collective: Collective) -> None:
        source, target, state = self.source, self.target, self.state
        for side in (source, target):  # a member may be in another call, on either collection
            if members := side.members():
                Collective(members).maxima(RUN, tuple)
        with collective.checking(RUN):
            held, needed = source.tensors(), target.tensors()
            write = target.write()
        merged = source.places.read(merge=self.merges) if source.places else {}
        present = state.prepare() if state else None
        with write:
            self.weights.run(held, _to_send(needed, state), merged)
            if state and present:
                state.run(present, needed)


def _to_send(weights: list[T], state: StateMove | None) -> list[T]:
    """Those of the target's that are not rounded from their masters."""
    return [each for number, each in enumerate(weights) if not (state and number in state.rounded)]


def _plan(
    source: Side,
    target: Side,
    optimizers: object,
    collective: Collective,
    bucket_bytes: int,
    vocab_size: int | None,
) -> _Move:
    bucket_bytes = as_count("bucket_bytes", bucket_bytes)
    with collective.checking(MAKE):
        if optimizers is not None:
            _take_optimizers(source, target, optimizers)
        held, needed = source.shards(), target.shards()
        target.check_declared(needed)
        if vocab_size is not None:
            _check_vocabulary([*held, *needed], as_count("vocab_size", vocab_size))
    group = collective.members.group()
    settings = gather((source.settings(), target.settings()), group).values()
    shared = _shared_settings(settings)
    held_lora, needed_lora = (
        any(LORA in own for own in side) for side in zip(*settings, strict=True)
    )
    # Unless both sides know how long the vocabulary is, extra rows may be real tokens.
    one_vocabulary = vocab_size is not None or "vocab_size" in shared
    options: dict[str, Any] = {"bucket_bytes": bucket_bytes, "one_vocabulary": one_vocabulary}
    state = None
    if optimizers is not None:
        state = StateMove.plan((source, target), (held, needed), collective, **options)
    weights = Exchange(held, _to_send(needed, state), collective, **options)
    return _Move(source, target, weights, state, held_lora and not needed_lora)


def _take_optimizers(source: Side, target: Side, optimizers: object) -> None:
    if not (isinstance(optimizers, tuple | list) and len(optimizers) == 2):
        raise ConfigError(
            f"optimizers= is a {type(optimizers).__name__}, and no pair. Pass "
            "optimizers=(source_optimizer, target_optimizer)."
        )
    source.take_optimizer(optimizers[0])
    target.take_optimizer(optimizers[1])


def _check_vocabulary(shards: Iterable[Shard], vocab_size: int) -> None:
    for shard in shards:
        if shard.vocabulary not in (None, vocab_size):
            raise ConfigError(
                f"vocab_size={vocab_size}, but {shard.key} has {shard.vocabulary} real rows. Leave "
                "it out, and build both models with one vocabulary."
            )
        if shard.padded and shard.global_shape[0] < vocab_size:
            raise ConfigError(
                f"{shard.key} has {shard.global_shape[0]} rows, fewer than vocab_size="
                f"{vocab_size}. Build both models with the whole vocabulary."
            )


def _shared_settings(by_rank: Iterable[tuple[Mapping[str, str], Mapping[str, str]]]) -> set[str]:
    """The settings that both sides state, which must agree."""
    sources, targets = (
        {setting for settings in side for setting in settings.items()}
        for side in zip(*by_rank, strict=True)
    )
    for name, wanted in sorted(targets - sources):
        for held in (value for other, value in sources if other == name):
            tied = " That decides whether output_layer.weight exists." if name == TIED else ""
            raise ReshardError(
                f"The source has {name}={held} and the target {name}={wanted}.{tied} "
                "Build both from the same model config."
            )
    return {name for name, _ in sources & targets}
