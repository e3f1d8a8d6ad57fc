"""`WeightSender`."""

from datetime import timedelta
from typing import Self

import attrs
import torch
import torch.distributed as dist
from torch import Tensor

from pgkit.arguments import as_count
from pgkit.collections import ProcessGroupCollection
from pgkit.collections.collection import state_of
from pgkit.collections.resolve import resolve_collection
from pgkit.families.built import require_same_weights
from pgkit.families.multimodal import multimodal_family
from pgkit.families.weights import Weight
from pgkit.families.writing import PART_OF
from pgkit.hf.pretrained import Pretrained
from pgkit.hf.vision.source import whole_shards, whole_source
from pgkit.hf.vision.weights import TOWER
from pgkit.models.lora import Merge
from pgkit.models.parts import LANGUAGE, Parts
from pgkit.protocols import Model
from pgkit.rollout.meeting import Meeting
from pgkit.rollout.targets import catalogue_of
from pgkit.rollout.transfer import PLAN, Transfer, seconds_of, terms_of
from pgkit.tensors.places import Places
from pgkit.tensors.shard import Shard
from pgkit.tensors.transfer.exchange import block_of
from pgkit.tensors.transfer.holdings import Block
from pgkit.tensors.transfer.rounds import DEFAULT_BUCKET_BYTES
from pgkit.tensors.view import ModelView
from pgkit.upstream.megatron.vocabulary import require_vocabulary


class WeightSender:
    """Sends a model's weights to `WeightReceiver`s. All members make it, and call `send`.

    No rank gathers a weight, and replicas share the sending. A LoRA model's adapter is merged on
    the way. The model may be offloaded.

    ```python
    with WeightSender(model, store, receivers=2) as sender:
        version = sender.send()
    ```

    Args:
        model: From `from_pretrained`, or built on a config from `convert_config`. A vision tower
            is sent too, by its own ranks, which also count as members.
        store: Any of torch's stores that all senders and receivers reach. One store serves one
            sender at a time, so give each further one a `PrefixStore`.
        receivers: How many there are.
        bucket_bytes: A hand-over takes at most two of these in extra memory.
        backend: `"gloo"` or `"nccl"`. The default is NCCL if the model and every receiver's
            targets are on GPUs. NCCL needs a GPU of its own for each process.
        timeout: Seconds or a `timedelta`, for the others to come to each call.

    Attributes:
        version: That of the latest hand-over, or 0.
        sent_bytes: What this rank sends in each.

    Raises:
        ConfigError: On both sides, if a receiver asks for a wrong name or shape, or if the model
            has another vocabulary or output layer than its config.
        GroupError: Another process did not come. The message names it.
    """

    version: int
    sent_bytes: int

    def __init__(
        self,
        model: Model | Parts,
        store: dist.Store,
        *,
        receivers: int,
        bucket_bytes: int = DEFAULT_BUCKET_BYTES,
        backend: str | None = None,
        timeout: timedelta | float | None = None,
    ) -> None:
        seconds, receivers = seconds_of(store, timeout), as_count("receivers", receivers)
        if isinstance(model, Parts):
            groups, ranks = model.own[0].collection, model.members.ranks
        else:
            groups = resolve_collection(None, model)
            ranks = groups.layout.ranks
        self._groups = groups
        if index := ranks.index(dist.get_rank()):
            meeting = Meeting.join(store, "sender", index, seconds)
        else:
            meeting = Meeting.lead(store, len(ranks), receivers, seconds)
        self._blocks: list[Block] = []
        self._places: Places | None = None
        gpu = groups.device if groups.device.type == "cuda" else None

        def own_terms() -> dict[str, object]:
            source, view, shards = _offered(model, groups)
            self._blocks = list(map(block_of, shards))
            self._places = Places(view, shards, "model", "WeightSender")
            catalogue = None if index else meeting.publish(catalogue_of(source.weights))
            about = {"catalogue": catalogue, "on_gpu": gpu is not None}
            return terms_of(backend, bucket_bytes, receivers) | about

        terms = meeting.exchange(PLAN, own_terms)
        self._transfer = Transfer(meeting, terms, lambda: list(dict.fromkeys(self._blocks)), gpu)
        self.version, self.sent_bytes = 0, self._transfer.plan.sent_bytes

    def send(self, version: int | None = None) -> int:
        """Hand over the weights of the latest optimizer step, once every receiver is in `receive`.

        Args:
            version: Their number, such as the step of a resumed run. The default is one more than
                the last.

        Returns:
            The version, which every receiver now has whole.

        Raises:
            ConfigError: On both sides, if the model has changed its form. Nothing has been sent.
            GroupError: A process was lost, came too late or has closed. The message names it. Make
                new ends on both sides.
        """
        held: dict[Block, Tensor] = {}

        def check() -> int:
            state_of(self._groups)
            assert self._places is not None
            held.update(zip(self._blocks, self._places.tensors(), strict=True))
            return self.version + 1 if version is None else as_count("version", version, 0)

        def read() -> dict[Block, Merge]:
            assert self._places is not None
            with torch.inference_mode(False):
                return {self._blocks[at]: merge for at, merge in self._places.read().items()}

        number = as_count("version", self._transfer.agree(check)[0], 0)
        self._transfer.run(held, {}, read)
        self.version = number
        return number

    def close(self) -> None:
        """The receivers' next call raises at once. A second call does nothing."""
        self._transfer.close()
        self._places = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _offered(
    model: Model | Parts, groups: ProcessGroupCollection
) -> tuple[Pretrained, ModelView, list[Shard]]:
    """The model may hold more than its family has, since receivers say what they want."""
    if isinstance(model, Parts):
        source = _under_whole_names(whole_source(model, ignore=["*"]))
        if language := model.parts[LANGUAGE].chunks:
            _require_described(language, source)
        return source, ModelView(model.chunks, groups), whole_shards(model, source)
    source = attrs.evolve(Pretrained.of(model), ignored=["*"])
    _require_described(model, source)
    view = ModelView.of(model, groups)
    return source, view, source.shards(view)


def _under_whole_names(source: Pretrained) -> Pretrained:
    """Receivers may name the language model's weights as its makers' files do, or transformers."""
    starts = [*multimodal_family(source.config[PART_OF]).text_names.items()]
    starts.append(("model.", "model.language_model."))

    def named(weight: Weight) -> Weight:
        more = [
            place._replace(name=new + place.name.removeprefix(old))
            for place in weight.places
            for old, new in starts
            if place.name.startswith(old) and not weight.runs[0].address.key.startswith(TOWER)
        ]
        return attrs.evolve(weight, places=tuple(dict.fromkeys([*weight.places, *more])))

    return attrs.evolve(source, weights=list(map(named, source.weights)))


def _require_described(model: Model, source: Pretrained) -> None:
    require_same_weights(model, source.config)
    shape = source.architecture
    require_vocabulary(model, shape.vocab, tied=shape.tied and not shape.labels)
