"""`iter_weights`, and the checks and the plan that every export begins with."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import attrs
import torch
from torch import Tensor

from pgkit.arguments import as_count
from pgkit.collections import ProcessGroupCollection
from pgkit.collections.resolve import collection_to_tell, resolve_collection
from pgkit.errors import ConfigError, listed
from pgkit.families.built import refuse_further_tokens, require_same_weights
from pgkit.families.weights import Weight
from pgkit.hf.errors import collective_of
from pgkit.hf.gathering import Checksums, Reading, Senders, batches
from pgkit.hf.lazy import OnePass
from pgkit.hf.pretrained import Pretrained
from pgkit.models.record import require_on_device
from pgkit.protocols import Model
from pgkit.tensors.view import ModelView

BUCKET_BYTES = 256 * 2**20
STEP = "export a model"


def iter_weights(
    model: Model,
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
        require_on_device(model)
        checksums.require_same()

    def weights() -> Iterator[tuple[str, Tensor]]:
        for bucket, checksums in zip(buckets, at_call, strict=True):
            check = functools.partial(require_as_at_call, checksums)
            collective_of(export.groups).begin("gather weights", check)
            yield from export.gather(bucket, export.limits["bucket_bytes"])

    return OnePass(weights())


def as_asked(
    model: Model, dtype: object, hf_config: object, ignore: object, merge_lora: object
) -> Pretrained:
    """What an export with these arguments gives."""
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
    model: Model,
    *,
    dtype: torch.dtype | str | None = None,
    hf_config: object = None,
    merge_lora: bool = True,
) -> list[WeightMetadata]:
    """The `name`, `shape` and `dtype` of what `iter_weights` gives, in its order.

    It moves no weight and does not communicate. The arguments are those of `iter_weights`.
    """
    source = Pretrained.of(model, dtype, hf_config, merge_lora=merge_lora)
    return [WeightMetadata(w.name, w.shape, source.dtype_of(w)) for w in source.weights]


@attrs.frozen(eq=False)
class Export:
    """A model that is ready to be gathered. Each replica gathers within itself.

    Attributes:
        limits: The caller's sizes, in bytes.
    """

    model: Model
    groups: ProcessGroupCollection
    source: Pretrained
    limits: dict[str, int]
    reading: Reading
    senders: Senders

    @classmethod
    def of(
        cls,
        call: str,
        model: Model,
        given: ProcessGroupCollection | None,
        asked: Callable[[], Pretrained],
        **sizes: object,
    ) -> "Export":
        """All members make it, as the first step of `call`."""
        groups = collection_to_tell(given, model)
        collective = collective_of(groups)
        collective.begin(call, lambda: resolve_collection(given, model) and None)

        def prepare() -> tuple[Pretrained, dict[str, int]]:
            require_on_device(model)
            return asked(), {name: as_count(name, size) for name, size in sizes.items()}

        source, limits = collective.run(STEP, prepare)
        shared = {"the model's config": source.config, "dtype": source.dtype}
        collective.agree_on(STEP, shared | limits | {"merge_lora": not source.lora})
        view = ModelView.of(model, groups)
        shards = collective.run(STEP, lambda: source.shards(view))
        senders = Senders(source.weights, shards, groups)
        collective.run(STEP, lambda: _require_whole(source.weights, senders))
        collective.run(STEP, lambda: require_same_weights(model, source.config))
        reading = Reading(view, source, shards, () if source.lora else None)
        return cls(model, groups, source, limits, reading, senders)

    def batches(self, weights: Iterable[Weight], most_bytes: int) -> list[list[Weight]]:
        return batches(weights, most_bytes, self.source.nbytes)

    def gather(
        self, weights: Sequence[Weight], most_bytes: int, *, to: int | None = None
    ) -> Iterator[tuple[str, Tensor]]:
        """Given `to`, only that rank's replica takes part."""
        for bucket in self.batches(weights, most_bytes):
            whole = self.reading.gather(bucket, self.senders, to)
            yield from ((w.name, whole.pop(w.name)) for w in bucket if w.name in whole)


def _require_whole(weights: Iterable[Weight], senders: Senders) -> None:
    if lacking := [weight.name for weight in weights if weight.name not in senders.parts]:
        raise ConfigError(
            f"The model does not hold all of {listed(lacking, 4)}. Pass all its chunks, and the "
            "config that it was built from."
        )
