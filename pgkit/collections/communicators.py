"""Process groups that are made together by their members, and destroyed together."""

import contextlib
import uuid
from collections.abc import Mapping, Sequence
from datetime import timedelta

import torch.distributed as dist
from torch.distributed import PrefixStore, ProcessGroup

from pgkit.arguments import as_timeout
from pgkit.collections import tuning
from pgkit.collections.backends import (
    backend_of,
    checked_backend,
    gpu_to_bind,
    is_fake,
    runs_on_nccl,
)
from pgkit.collections.options import GroupOptions
from pgkit.errors import ConfigError, GroupError, LayoutError
from pgkit.layout.ranks import describe_ranks
from pgkit.meeting.agreement import agree, leave
from pgkit.meeting.board import wait_for_count
from pgkit.upstream.torch import internals

_CLOSE_WAIT_SECONDS = 2.0
_CONNECT_WAIT_SECONDS = 5.0
_USUAL = GroupOptions()


def require_distributed() -> None:
    if not dist.is_initialized():
        raise GroupError(
            "torch.distributed is not initialised. Call torch.distributed.init_process_group() "
            "first, or start the ranks with pgkit.testing.run_ranks."
        )


class Communicators:
    """Owns process groups among `members`. Only they call it, and all of them do.

    Making one waits for the members and checks that they pass the same `terms` (JSON values).
    """

    def __init__(
        self,
        members: Sequence[int],
        terms: Mapping[str, object],
        *,
        backend: str | None = None,
        timeout: timedelta | float | None = None,
    ) -> None:
        require_distributed()
        rank, world_size = dist.get_rank(), dist.get_world_size()
        highest = max(members[0], members[-1]) if isinstance(members, range) else max(members)
        if rank not in members:
            raise LayoutError(
                f"Rank {rank} is not among the layout's ranks ({describe_ranks(members)}). Only "
                f"members create it; to use every rank, set world_size={world_size}."
            )
        self.backend = checked_backend(backend)
        fake_world = is_fake(backend_of())
        if fake_world and not is_fake(self.backend) and len(members) > 1:
            raise ConfigError(
                f"backend={backend!r} needs real ranks, and the default group's backend is torch's "
                "fake one. Leave it out."
            )
        usual = internals.default_timeout(self.backend)
        self.timeout = usual if timeout is None else as_timeout(timeout)
        self._groups: list[ProcessGroup] = []
        self._connected = False
        store = internals.default_store()
        present = (
            members if highest < world_size else [r for r in range(world_size) if r in members]
        )
        self._peers = 1 if fake_world else len(present)
        if self._peers == 1:
            token = uuid.uuid4().hex
        else:
            token = agree(store, rank, present, {**terms, "backend": self.backend}, self.timeout)
        if highest >= world_size:  # only now, so that members with a smaller layout hear of it
            raise LayoutError(
                f"The layout uses rank {highest}, but the world has {world_size} ranks. "
                f"Use ranks 0 to {world_size - 1}, or start {highest + 1} processes."
            )
        self._name = f"pgkit.{token}"
        self._store: PrefixStore | None = PrefixStore(self._name, store)

    def open(
        self, label: str, ranks: Sequence[int], options: GroupOptions = _USUAL
    ) -> ProcessGroup:
        """A new group of some members, who all make this call. Use a label once per group."""
        name = f"{self._name}/{label}.{ranks[0]}"
        backend = self.backend if is_fake(self.backend) else options.backend or self.backend
        timeout = self.timeout if options.timeout is None else as_timeout(options.timeout)
        nccl = options != _USUAL and runs_on_nccl(backend)
        if backend == "ucc":
            tuning.prepare_ucc()
        with tuning.with_sharp() if nccl and options.sharp else contextlib.nullcontext():
            tuned = tuning.nccl_options(options) if nccl else None
            group = internals.new_named_group(
                name, ranks, backend, timeout, label, gpu_to_bind(backend), tuned
            )
            self._groups.append(group)
            # A dynamic group's first use may be in mid-step, by ranks that connect in any order.
            if (nccl and options.sharp) or (label.startswith("dynamic") and runs_on_nccl(backend)):
                tuning.connect(group)
        return group

    def note_connected(self) -> None:
        """Say that this member has opened all its groups. Every member says so, or none."""
        if self._store is not None and self._peers > 1:
            self._store.add("connected", 1)
            self._connected = True

    def close(self, *, abort: bool = False) -> None:
        """Destroy the groups. With `abort`, wait for no peer to close: it may be lost."""
        store, self._store = self._store, None
        if store is None:
            return
        # Closing a gloo socket resets it, which fails a peer that is still connecting or reading.
        with contextlib.suppress(dist.DistError):  # the store's host may have left already
            if self._connected:
                wait_for_count(store, "connected", self._peers, _CONNECT_WAIT_SECONDS)
            leave(store, self._peers, 0 if abort else _CLOSE_WAIT_SECONDS)
        while self._groups:
            internals.destroy_group(self._groups.pop(), abort=abort)
