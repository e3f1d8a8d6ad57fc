"""`iter_weights`, and the checks and the plan that every export begins with."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import attrs
import torch
from torch import Tensor

from pgkit.arguments import as_count
from pgkit.collections import ProcessGroupCollection
from pgkit.collections.collective import Collective
from pgkit.collections.resolve import collection_to_tell, resolve_collection
from pgkit.errors import ConfigError, PgkitError, listed
from pgkit.families.built import refuse_further_tokens, require_same_weights
from pgkit.families.weights import Weight
from pgkit.hf.errors import PretrainedError, collective_of
from pgkit.hf.gathering import Checksums, Reading, Senders, batches
from pgkit.hf.lazy import OnePass
from pgkit.hf.pretrained import Pretrained
from pgkit.hf.vision.source import of_first_replicas, whole_shards, whole_source
from pgkit.models.parts import LANGUAGE, Parts
from pgkit.models.record import require_on_device
from pgkit.protocols import Model
from pgkit.tensors.view import ModelView

BUCKET_BYTES = 256 * 2**20
STEP = "export a model"


def iter_weights(
    model: Model | Parts,
    *,
    groups: ProcessGroupCollection | None = None,
    dtype: torch.dtype | str | None = None,
    bucket_bytes: int = BUCKET_BYTES,
    hf_config: object = None,
    ignore: str | Iterable[str] = (),
    merge_lora: bool = True,
) -> Iterator[tuple[str, Tensor]]:
    """Each weight, whole, under its Hugging Face name. All members call it and iterate to the end.

    This is the form that rollout engines take. Every rank gets every tensor, as a copy on its own
    device. Experts come one by one, the vocabulary has no padding, and a tied model has no
    `lm_head.weight`. The result is for one pass. It gives the weights as they are at the call,
    with the adapters that are enabled then.

    Args:
        model: From `from_pretrained`, or built on a config from `convert_config`.
        groups: The model's collection.
        dtype: What to cast to. The default is the model's own.
        bucket_bytes: How much is gathered at a time; a larger tensor goes alone. The extra memory
            is two buckets, and whatever the caller keeps.
        hf_config: The Hugging Face config, for a model that was built in another way.
        ignore: Patterns of Megatron keys to leave out, such as `"value_head.*"`.
        merge_lora: For a LoRA model, whether to give its weights with the adapter merged in, or
            the adapter's own tensors under PEFT's names. The model is not changed.

    Raises:
        ConfigError: On every member, if the model is offloaded or does not match its config. The
            iteration raises it if a weight that is still to come has changed since the call.
    """
    asked = functools.partial(as_asked, model, dtype, hf_config, ignore, merge_lora)
    export = Export.of("iterate over weights", model, groups, asked, bucket_bytes=bucket_bytes)
    buckets = export.batches(export.source.weights, export.limits["bucket_bytes"])
    at_call = [export.reading.checksums(bucket) for bucket in buckets]

    def require_as_at_call(checksums: Checksums) -> None:
        _require_on_device(model)
        checksums.require_same()

    def weights() -> Iterator[tuple[str, Tensor]]:
        for bucket, checksums in zip(buckets, at_call, strict=True):
            check = functools.partial(require_as_at_call, checksums)
            export.collective.begin("gather weights", check)
            yield from export.gather(bucket, export.limits["bucket_bytes"])

    return OnePass(weights())


def as_asked(
    model: Model | Parts, dtype: object, hf_config: object, ignore: object, merge_lora: object
) -> Pretrained:
    """What an export with these arguments gives."""
    if isinstance(model, Parts):
        return whole_source(model, dtype, hf_config, ignore, merge_lora)
    source = Pretrained.of(model, dtype, hf_config, ignore, merge_lora)
    if hf_config is None:
        refuse_further_tokens(model, source.architecture.vocab)
    return source


@attrs.frozen
class WeightMetadata:
    """One of the tensors that `iter_weights` gives."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


def weight_metadata(
    model: Model | Parts,
    *,
    dtype: torch.dtype | str | None = None,
    hf_config: object = None,
    merge_lora: bool = True,
) -> list[WeightMetadata]:
    """The `name`, `shape` and `dtype` of what `iter_weights` gives, in its order.

    It moves no weight and does not communicate. The arguments are those of `iter_weights`.
    """
    describe: Any = whole_source if isinstance(model, Parts) else Pretrained.of
    source = describe(model, dtype, hf_config, merge_lora=merge_lora)
    return [WeightMetadata(w.name, w.shape, source.dtype_of(w)) for w in source.weights]


@attrs.frozen(eq=False)
class Export:
    """A model that is ready to be gathered. Each replica gathers within itself.

    Attributes:
        model: Of a model with a tower, this rank's chunks of the language model, if it has any.
        limits: The caller's sizes, in bytes.
        first: The rank that writes files.
    """

    model: Model
    groups: ProcessGroupCollection
    source: Pretrained
    limits: dict[str, int]
    reading: Reading
    senders: Senders
    collective: Collective
    first: int

    @classmethod
    def of(
        cls,
        call: str,
        model: Model | Parts,
        given: ProcessGroupCollection | None,
        asked: Callable[[], Pretrained],
        **sizes: object,
    ) -> "Export":
        """All members make it, as the first step of `call`."""
        if isinstance(model, Parts):
            return cls._of_parts(call, model, asked, sizes)
        groups = collection_to_tell(given, model)
        collective = collective_of(groups)
        collective.begin(call, lambda: resolve_collection(given, model) and None)
        source, limits = _agreed(collective, model, asked, sizes)
        view = ModelView.of(model, groups)
        shards = collective.run(STEP, lambda: source.shards(view))
        senders = Senders(source.weights, shards, groups)
        collective.run(STEP, lambda: _require_whole(source.weights, senders))
        collective.run(STEP, lambda: require_same_weights(model, source.config))
        reading = Reading(view, source, shards, () if source.lora else None)
        first = groups.layout.ranks[0]
        return cls(model, groups, source, limits, reading, senders, collective, first)

    @classmethod
    def _of_parts(
        cls, call: str, model: Parts, asked: Callable[[], Pretrained], sizes: dict[str, object]
    ) -> "Export":
        """No replica need hold both parts, so the first of each sends to all ranks."""
        collective = Collective(model.members, PretrainedError, PgkitError)
        collective.begin(call, tuple)
        source, limits = _agreed(collective, model, asked, sizes)
        shards = collective.run(STEP, lambda: whole_shards(model, source))
        everyone: Any = SimpleNamespace(whole=model.members.group())
        sent = of_first_replicas(model, source, shards)
        senders = Senders(source.weights, sent, everyone, lambda _: "whole")
        collective.run(STEP, lambda: _require_whole(source.weights, senders))
        chunks, groups = model.parts[LANGUAGE].chunks, model.own[0].collection
        collective.run(
            STEP, lambda: require_same_weights(chunks, source.config) if chunks else None
        )
        reading = Reading(ModelView(chunks, groups), source, sent, () if source.lora else None)
        first = model.parts[LANGUAGE].layout.ranks[0]
        return cls(chunks, groups, source, limits, reading, senders, collective, first)

    def batches(self, weights: Iterable[Weight], most_bytes: int) -> list[list[Weight]]:
        return batches(weights, most_bytes, self.source.nbytes)

    def gather(
        self, weights: Sequence[Weight], most_bytes: int, *, to: int | None = None
    ) -> Iterator[tuple[str, Tensor]]:
        """Given `to`, only that rank's replica takes part."""
        for bucket in self.batches(weights, most_bytes):
            whole = self.reading.gather(bucket, self.senders, to)
            yield from ((w.name, whole.pop(w.name)) for w in bucket if w.name in whole)


def _agreed(
    collective: Collective,
    model: Model | Parts,
    asked: Callable[[], Pretrained],
    sizes: dict[str, object],
) -> tuple[Pretrained, dict[str, int]]:
    def prepare() -> tuple[Pretrained, dict[str, int]]:
        _require_on_device(model)
        return asked(), {name: as_count(name, size) for name, size in sizes.items()}

    source, limits = collective.run(STEP, prepare)
    shared = {"the model's config": source.config, "dtype": source.dtype}
    collective.agree_on(STEP, shared | limits | {"merge_lora": not source.lora})
    return source, limits


def _require_on_device(model: Model | Parts) -> None:
    for chunks in [part.chunks for part in model.own] if isinstance(model, Parts) else [model]:
        require_on_device(chunks)


def _require_whole(weights: Iterable[Weight], senders: Senders) -> None:
    if lacking := [weight.name for weight in weights if weight.name not in senders.parts]:
        raise ConfigError(
            f"The model does not hold all of {listed(lacking, 4)}. Pass all its chunks, and the "
            "config that it was built from."
        )
