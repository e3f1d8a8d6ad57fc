"""The ranks of all parts agree on a call's microbatches and items, and run the encoders."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from pgkit.collections.collective import Collective
from pgkit.errors import ConfigError
from pgkit.models.parts import LANGUAGE, Groups, ModelPart, Parts
from pgkit.models.record import require_on_device
from pgkit.training.batch import Batch
from pgkit.training.microbatch import ALSO_READ, Microbatch
from pgkit.training.parts.crossing import Crossing
from pgkit.training.parts.encoder import Encoding, Media
from pgkit.training.parts.insertion import Insertion
from pgkit.training.parts.items import Items
from pgkit.training.parts.plan import Demand
from pgkit.training.parts.refusals import refuse_batch_statistics
from pgkit.training.parts.together import from_each
from pgkit.training.placement import Placement
from pgkit.upstream.megatron.wrappers import unwrap
from pgkit.upstream.torch.copies import to_device

Microbatches = Iterable[Mapping[str, object]]


class FedModel(Parts):
    """What a step knows of a `MultimodalModel`.

    Attributes:
        encodings: By the encoders' names.
        token_inputs: Each gives further arguments of the language model's `forward` for a
            microbatch, on every stage. `Placement.pick` makes a value follow its tokens.
    """

    def __init__(
        self, groups: Groups, parts: Mapping[str, ModelPart], encodings: Mapping[str, Encoding]
    ) -> None:
        super().__init__(groups, parts)
        self.encodings = dict(encodings)
        self.token_inputs: list[Callable[[Microbatch, Placement], Mapping[str, object]]] = []

    @property
    def media(self) -> list[Media]:
        return [media for each in self.encodings.values() for media in each.media]

    @property
    def media_keys(self) -> set[str]:
        return {key for media in self.media for key in media.keys}

    def module_of(self, name: str) -> torch.nn.Module | None:
        chunks: list[Any] = [unwrap(chunk) for chunk in self.parts[name].chunks]
        return chunks[0].encoders[name] if chunks else None


class _Language(NamedTuple):
    """What one of the language model's ranks tells the others."""

    demands: dict[str, Demand]
    width: int
    dtype: torch.dtype


class Feed:
    """One call's items. All members make it.

    Args:
        call: It completes "Rank 3 failed to ...".
        microbatches: The user's.
        agree: On the language model's ranks, it makes the batch out of the microbatches' text.
        training: Whether a backward pass follows.

    Attributes:
        batch: On the language model's ranks.
        crossings: By the encoders' names.
    """

    def __init__(
        self,
        model: FedModel,
        call: str,
        microbatches: Microbatches,
        agree: Callable[[Microbatches], Batch],
        *,
        training: bool,
    ) -> None:
        self._model, self._training, members = model, training, model.members
        self.batch: Batch | None = None
        self._items: dict[str, Items] = {}
        self._insertions: dict[str, Insertion] = {}
        own = None
        with Collective(members).checking(call):
            if model.parts[LANGUAGE].groups is not None:
                own = self._read(microbatches, agree)
            elif microbatches is not None and list(microbatches):
                raise ConfigError(
                    "This rank is not the language model's, and its microbatches would be passed "
                    "over. Pass [], as pack gives it here."
                )
            require_on_device(model.chunks)
            for name in model.encodings if training else ():
                if (module := model.module_of(name)) is not None:
                    refuse_batch_statistics(name, module)  # train() may have been called since
        trained = [part.name for part in model.own if training and has_work(part)]
        told = from_each(members, (own, trained))
        language = {rank: each for rank, (each, _) in told.items() if each}
        _, width, dtype = next(iter(language.values()))
        self.crossings = {}
        for name, encoding in model.encodings.items():
            demands = {rank: each.demands[name] for rank, each in language.items()}
            _require_same_items(name, demands)
            self.crossings[name] = Crossing(
                *(members, call, model.parts[name], encoding, model.module_of(name), demands),
                *(width, dtype, any(name in names for _, names in told.values())),
                *(self._items.get(name), self._insertions.get(name)),
            )

    @contextlib.contextmanager
    def encoded(self) -> Iterator[None]:
        """Run the encoders. In the block, the language model takes their rows."""
        for crossing in self.crossings.values():
            crossing.forward(training=self._training)
        with contextlib.ExitStack() as hooks:
            for insertion in self._insertions.values():
                hooks.enter_context(insertion.attached())
            yield

    def _read(self, microbatches: Any, agree: Callable[[Microbatches], Batch]) -> _Language:
        model, language, keys = self._model, self._model.parts[LANGUAGE], self._model.media_keys
        groups, taken = language.collection, []

        def place(number: int) -> str:
            return f"microbatch {number} of replica {groups.dp.rank()}"

        def text() -> Iterator[Any]:
            for each in microbatches:
                is_dict = isinstance(each, Mapping)  # `agree` refuses any other
                taken.append({key: each[key] for key in keys if key in each} if is_dict else {})
                if is_dict:
                    also = functools.partial(self._also_read, taken[-1], place(len(taken) - 1))
                    yield {key: each[key] for key in each if key not in keys} | {ALSO_READ: also}
                else:
                    yield each

        batch = agree(microbatches if isinstance(microbatches, Mapping) else text())
        for name, encoding in model.encodings.items():
            self._items[name] = Items(encoding)
            self._insertions[name] = Insertion(batch.chunks, groups, encoding.after_layers)
        passes = []
        for number, item in enumerate(batch.items):
            whole = item.microbatch and _with_media(item.microbatch, taken[number])
            computed = sharing.computed if (sharing := item.placement.sharing) else None
            for name, items in self._items.items():
                rows = items.add(whole, place(number), computed) if whole else None
                self._insertions[name].add_pass(rows, item.placement)
            inputs = {
                key: to_device(value, groups.device) if isinstance(value, Tensor) else value
                for compute in model.token_inputs
                for key, value in (compute(whole, item.placement) if whole else {}).items()
            }
            begin = functools.partial(_begin, list(self._insertions.values()), number)
            passes.append(attrs.evolve(item, inputs=inputs, begin=begin))
        self.batch, config = attrs.evolve(batch, items=passes), unwrap(batch.chunks[0]).config
        demands = {
            name: Demand(
                *(groups.dp.rank(), items.specs, items.runs(insertion.rows)),
                *(tuple(insertion.sites), insertion.returns),
            )
            for name, items in self._items.items()
            for insertion in [self._insertions[name]]
        }
        return _Language(demands, config.hidden_size, config.params_dtype)

    def _also_read(self, media: Mapping[str, object], place: str, text: Microbatch) -> list[Tensor]:
        """For each token, which row of which item it takes, and its further inputs."""
        whole, read = _with_media(text, media), []
        for encoding in self._model.encodings.values():
            rows = (items := Items(encoding)).add(whole, place)
            read.append(items.contents()[rows])
        for compute in self._model.token_inputs:
            inputs = compute(whole, Placement.as_given(whole)).values()
            read += [value for value in inputs if isinstance(value, Tensor)]
        return read


def _with_media(microbatch: Microbatch, media: Mapping[str, object]) -> Microbatch:
    return attrs.evolve(microbatch, given={**microbatch.given, **media})


def has_work(part: ModelPart) -> bool:
    """Whether any of its parameters is trained."""
    return any(p.requires_grad for chunk in part.chunks for p in chunk.parameters())


def _begin(insertions: list[Insertion], number: int) -> None:
    for insertion in insertions:
        insertion.current = number


def _require_same_items(name: str, demands: Mapping[int, Demand]) -> None:
    first: dict[int, int] = {}
    for rank, demand in demands.items():
        other = first.setdefault(demand.replica, rank)
        if demand.items != demands[other].items:
            raise ConfigError(
                f"Ranks {other} and {rank} are of one replica, and passed different items for the "
                f"encoder {name!r}. Pass the same microbatches on its TP, CP and PP ranks."
            )
