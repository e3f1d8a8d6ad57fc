"""What both ends do alike: agree on terms, plan, and run one hand-over."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pgkit.arguments import as_count, as_timeout
from pgkit.errors import ConfigError, GroupError
from pgkit.rollout.meeting import Meeting
from pgkit.tensors.transfer.executor import Executor, SourceReader
from pgkit.tensors.transfer.holdings import Block, Holdings, pack_blocks, unpack_blocks
from pgkit.tensors.transfer.planner import plan_rank
from pgkit.tensors.transfer.rounds import RoundCuts, rounds_of
from pgkit.upstream.torch.link import Link

PLAN = "plan the hand-over"
# The part of the timeout that a message may take. NCCL does not tell a process that its peer has
# failed, so the peer must wait longer than that for its report, and takes the rest.
_LINK_SHARE = 0.4


def seconds_of(store: object, timeout: object) -> float:
    """These two are needed before any other process can be told of a mistake."""
    if not isinstance(store, dist.Store):
        raise ConfigError(f"store is a {type(store).__name__}. Give one of torch's stores.")
    return (dist.default_pg_timeout if timeout is None else as_timeout(timeout)).total_seconds()


def terms_of(backend: object, bucket_bytes: object, receivers: object) -> dict[str, object]:
    if backend not in (None, "gloo", "nccl"):
        raise ConfigError(f"{backend=} is unknown. Give 'gloo' or 'nccl'.")
    return {
        "backend": backend,
        "bucket_bytes": as_count("bucket_bytes", bucket_bytes),
        "receivers": as_count("count", receivers),
        "has_gpu": torch.cuda.is_available(),
    }


class Transfer:
    """All senders and receivers make it. Each has either blocks that it holds, or that it needs.

    `gpu` is the one that they are on, which need not be the current one.
    """

    def __init__(
        self,
        meeting: Meeting,
        terms: Sequence[Mapping[str, object]],
        blocks: Callable[[], Sequence[Block]],
        gpu: torch.device | None,
    ) -> None:
        self._meeting, self._link, self._gpu = meeting, None, gpu
        backend, bucket_bytes = _agreed(meeting, terms)
        own: list[Block] = []

        def list_blocks() -> str:
            own.extend(blocks())
            return meeting.publish(pack_blocks(own))

        names = meeting.exchange(PLAN, list_blocks)

        def plan() -> list[int]:
            sides = (range(meeting.senders), range(meeting.senders, len(names)))
            held, needed = (own, []) if meeting.place < meeting.senders else ([], own)
            holdings = (_holdings(meeting, {at: names[at] for at in side}) for side in sides)
            self.plan = plan = plan_rank(meeting.place, held, needed, *holdings)  # type: ignore[arg-type]
            return [plan.sent_bytes + plan.received_bytes, len(plan.sends) + len(plan.receives)]

        most = map(max, zip(*meeting.exchange(PLAN, plan), strict=True))
        self._rounds = rounds_of(self.plan, RoundCuts.of(bucket_bytes, *most))

        def connect() -> None:
            store = dist.PrefixStore("link", meeting.store)
            timeout = timedelta(seconds=meeting.seconds * _LINK_SHARE)
            with self._on_own_gpu():
                self._link = Link(backend, store, meeting.place, len(names), timeout, gpu)

        meeting.exchange("connect", connect, GroupError)

    def agree(self, check: Callable[[], object]) -> list[object]:
        """Wait until all are ready. If `check` raises on any, nothing is sent."""
        if self._link is None:
            raise GroupError("This end of the hand-over is closed. Make new ones on both sides.")
        try:
            return self._meeting.exchange("start a hand-over", check)
        except GroupError:
            self.close(abort=True)
            raise

    @torch.inference_mode()  # which may also write to tensors that were made in it
    def run(
        self,
        source: Mapping[Block, Tensor],
        target: Mapping[Block, Tensor],
        read: Callable[[], Mapping[Block, SourceReader]] = dict,
    ) -> None:
        """`read` brings `source` up to date, and gives the merges that its blocks need."""
        link, failure = self._link, None
        assert link is not None
        try:
            with self._on_own_gpu():
                executor = Executor(source, target, link.post, link.device, read())
                executor.run(self.plan, self._rounds)
        except Exception as error:
            failure, self._link = error, None
            link.close(abort=True)

        def report() -> None:
            if failure:
                raise failure

        try:
            share = 1 - _LINK_SHARE if failure else 1
            self._meeting.exchange("move the weights", report, GroupError, share)
        except BaseException:
            self.close(abort=True)
            raise

    def close(self, *, abort: bool = False) -> None:
        link, self._link = self._link, None
        if link:
            link.close(abort=abort)
            # The store's host may have gone first.
            with contextlib.suppress(RuntimeError):
                self._meeting.leave()

    def _on_own_gpu(self) -> contextlib.AbstractContextManager[object]:
        """Or else NCCL and the locking of memory would take memory on the current GPU too."""
        return torch.cuda.device(self._gpu) if self._gpu else contextlib.nullcontext()


def _agreed(meeting: Meeting, terms: Sequence[Mapping[str, Any]]) -> tuple[str, int]:
    for place, own in enumerate(terms):
        if own["receivers"] != meeting.receivers:
            raise ConfigError(
                f"Sender 0 has receivers={meeting.receivers}, and {meeting.name_of(place)} counts "
                f"{own['receivers']}. Give one number."
            )
    named = {own["backend"] for own in terms} - {None}
    on_gpus = all(own["has_gpu"] for own in terms)
    if len(named) > 1 or (named == {"nccl"} and not on_gpus):
        raise ConfigError(
            "backend='nccl' needs a GPU and that backend on every process. Give 'gloo'."
        )
    usual = "nccl" if all(own["on_gpu"] for own in terms) else "gloo"
    return next(iter(named), usual), min(own["bucket_bytes"] for own in terms)


def _holdings(meeting: Meeting, names: Mapping[int, str]) -> Holdings:
    replicas = defaultdict(list)
    for place, name in names.items():
        replicas[name].append(place)
    return Holdings(
        (places, unpack_blocks(meeting.read(name))) for name, places in replicas.items()
    )
