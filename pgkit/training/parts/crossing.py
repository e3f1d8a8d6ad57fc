"""One encoder's part in one call: items go to its ranks, rows come back, and gradients return."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch
import torch.distributed as dist
from torch import Tensor

from pgkit.collections.members import Members
from pgkit.errors import ConfigError, listed
from pgkit.models.parts import ModelPart
from pgkit.training.modes import in_mode
from pgkit.training.parts.encoder import Encoding, Media
from pgkit.training.parts.insertion import Insertion
from pgkit.training.parts.items import Items
from pgkit.training.parts.plan import Demand, Job, RowLink, plan_jobs, plan_links
from pgkit.training.parts.together import confirming
from pgkit.training.parts.transport import Form, swap
from pgkit.upstream.torch.copies import to_device


@attrs.define(eq=False)
class Crossing:
    """All members make it, and call `forward` and `backward`.

    Attributes:
        module: The encoder, on its ranks.
        demands: By the language model's ranks.
        width: The language model's hidden size.
        dtype: The language model's, in which rows and their gradients travel.
        trains: Whether gradients go back.
        items: The replica's, on the language model's ranks.
        insertion: Likewise.
    """

    members: Members
    call: str
    part: ModelPart
    encoding: Encoding
    module: torch.nn.Module | None
    demands: Mapping[int, Demand]
    width: int
    dtype: torch.dtype
    trains: bool
    items: Items | None
    insertion: Insertion | None
    jobs: list[Job] = attrs.field(init=False)
    _giving: dict[int, RowLink] = attrs.field(init=False)
    _taking: dict[int, RowLink] = attrs.field(init=False)
    _outputs: list[Tensor] = attrs.field(init=False, factory=list)

    def __attrs_post_init__(self) -> None:
        rank = dist.get_rank()
        self.jobs = plan_jobs(self.demands, self.part.layout.ranks)
        links = plan_links(self.jobs, self.demands, rank).items()
        self._giving = {taker: link for (giver, taker), link in links if giver == rank}
        self._taking = {giver: link for (giver, taker), link in links if taker == rank}

    def forward(self, *, training: bool) -> None:
        got: dict[int, list[Tensor]] = {}
        if self.jobs:
            inputs = self._fetch_items()
            with confirming(self.members, f"{self.call}, in the encoder {self.part.name!r}"):
                self._outputs = self._encode(inputs, training) if inputs else []
            got = self._deliver_rows()
        if not self.trains:
            self._outputs = []
        if self.insertion is None:
            return
        count = sum(_count(link) for link in self._taking.values())
        for number, output in enumerate(self.insertion.sites):
            values = torch.empty(count, self.width, dtype=self.dtype, device=self.members.device)
            for giver, link in self._taking.items():
                values.index_copy_(0, self._index(link.taken), got[giver][number])
            self.insertion.fill(output, values, trains=self.trains)

    def backward(self, scale: float) -> None:
        """The gradients of this rank's rows are `scale` times those of the loss."""
        if not (self.trains and self.jobs):
            return
        sent = {}
        if self.insertion and self.insertion.returns:
            grads = [self.insertion.take_gradient(out).div_(scale) for out in self.insertion.sites]
            for giver, link in self._taking.items():
                sent[giver] = [grad[self._index(link.taken)] for grad in grads]
        links = {to: link for to, link in self._giving.items() if self.demands[to].returns}
        got = swap(self.members, sent, {to: self._forms(to, link) for to, link in links.items()})
        with confirming(self.members, f"{self.call}, in the encoder {self.part.name!r}"):
            outputs, self._outputs = self._outputs, []
            grads = [torch.zeros_like(output) for output in outputs]
            for taker, link in links.items():
                for output, grad in zip(self.demands[taker].outputs, got[taker], strict=True):
                    grads[output].index_copy_(0, self._index(link.given), grad)
            if pairs := [(o, g) for o, g in zip(outputs, grads, strict=True) if o.requires_grad]:
                with self.part.collection.activate():
                    torch.autograd.backward([o for o, _ in pairs], [g for _, g in pairs])

    def _fetch_items(self) -> list[tuple[Job, tuple[Tensor, ...]]]:
        rank = dist.get_rank()
        sent: dict[int, list[Tensor]] = defaultdict(list)
        expected: dict[int, list[Form]] = defaultdict(list)
        for job in self.jobs:
            if job.source == rank:
                assert self.items is not None
                sent[job.encoder] += self.items.tensors[job.item]
            if job.encoder == rank:
                expected[job.source] += job.spec.tensors
        got = {source: iter(each) for source, each in swap(self.members, sent, expected).items()}
        return [
            (job, tuple(itertools.islice(got[job.source], len(job.spec.tensors))))
            for job in self.jobs
            if job.encoder == rank
        ]

    def _encode(self, inputs: list[tuple[Job, tuple[Tensor, ...]]], training: bool) -> list[Tensor]:
        """Each output, for all of this rank's items."""
        results = []
        with (
            self.part.collection.activate(),
            in_mode(self.part.chunks, training=training),
            torch.set_grad_enabled(self.trains),
        ):
            for number, run in itertools.groupby(inputs, lambda pair: pair[0].spec.media):
                media, own = self.encoding.media[number], list(run)
                for batch in [own] if media.forward else [[each] for each in own]:
                    result = self._run(media, [item for _, item in batch])
                    results.append(self._checked(result, [job for job, _ in batch]))
            return [torch.cat(each).to(self.dtype) for each in zip(*results, strict=True)]

    def _run(self, media: Media, items: list[tuple[Tensor, ...]]) -> object:
        assert self.module is not None
        if media.forward:
            return media.forward(self.module, items)
        dtype = self.part.chunks[0].config.params_dtype
        return self.module(*(x.to(dtype) if x.is_floating_point() else x for x in items[0]))

    def _checked(self, result: Any, jobs: Sequence[Job]) -> list[Tensor]:
        outputs = list(result) if isinstance(result, list | tuple) else [result]
        found = [list(x.shape) if isinstance(x, Tensor) else type(x).__name__ for x in outputs]
        shape = [sum(job.spec.rows for job in jobs), self.width]
        if found != (wanted := [shape] * (1 + len(self.encoding.after_layers))):
            samples = listed(list(dict.fromkeys(job.spec.sample.lower() for job in jobs)))
            raise ConfigError(
                f"For {samples}, the encoder {self.part.name!r} gave outputs of {found}, and the "
                f"placeholders need {wanted}. Each is [Media's rows, hidden size], and there is "
                "one more than after_layers has entries."
            )
        return outputs

    def _deliver_rows(self) -> dict[int, list[Tensor]]:
        sent = {}
        for taker, link in self._giving.items():
            index = self._index(link.given)
            sent[taker] = [self._outputs[n].detach()[index] for n in self.demands[taker].outputs]
        own = dist.get_rank()
        expected = {giver: self._forms(own, link) for giver, link in self._taking.items()}
        return swap(self.members, sent, expected)

    def _forms(self, taker: int, link: RowLink) -> list[Form]:
        return [((_count(link), self.width), self.dtype)] * len(self.demands[taker].outputs)

    def _index(self, runs: Sequence[range]) -> Tensor:
        index = torch.cat([torch.arange(run.start, run.stop) for run in runs])
        return to_device(index, self.members.device)


def _count(link: RowLink) -> int:
    return sum(map(len, link.given))
