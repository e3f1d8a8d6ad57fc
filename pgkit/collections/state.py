"""What a collection holds beside its roles, and its lifetime."""

import contextlib
from collections.abc import Callable
from datetime import timedelta
from functools import cached_property
from typing import Any

import attrs
import torch
import torch.distributed as dist

from pgkit.collections.borrowing import ranks_by_role
from pgkit.collections.communicators import Communicators
from pgkit.collections.inference import infer_layout
from pgkit.collections.members import Members
from pgkit.collections.options import read_options
from pgkit.collections.sharing import plan_communicators
from pgkit.errors import ConfigError, PgkitError
from pgkit.layout import Layout
from pgkit.layout.ranks import spans
from pgkit.layout.roles import feature_roles, split_role
from pgkit.rng.streams import RandomStreams, StreamState
from pgkit.upstream.bindings import Bindings
from pgkit.upstream.megatron import parallel_state


def open_roles(
    layout: Layout,
    backend: str | None,
    timeout: timedelta | float | None,
    options: object,
    given: dict[str, object],
) -> tuple[dict[str, Any], Communicators]:
    """Create the groups of `layout` for all roles that are not `given`."""

    def meet(more: dict[str, object]) -> Communicators:
        terms = attrs.asdict(layout, recurse=False) | {"ranks": spans(layout.ranks)} | more
        return Communicators(layout.ranks, terms, backend=backend, timeout=timeout)

    try:
        tuned = read_options(options)
    except ConfigError as error:  # a file may be missing on one node, and the others must hear
        with contextlib.suppress(PgkitError):
            meet({"the error in options": str(error)}).close()
        raise
    owner = meet(tuned.terms())
    roles: dict[str, Any] = {"embd": None, "pos_embd": None}
    try:
        on_gloo = owner.backend == "gloo"
        for planned in plan_communicators(layout, dist.get_rank(), tuned, on_gloo=on_gloo):
            known = [given[role] for role in planned.roles if role in given]
            label = planned.roles[0]
            group = known[0] if known else owner.open(label, planned.ranks, planned.options)
            roles |= dict.fromkeys(planned.roles, group)
        owner.note_connected()
    except BaseException:
        owner.close(abort=True)
        raise
    for name in feature_roles(layout):
        role, key = split_role(name)
        if role == "hcp":
            roles.setdefault(role, []).append(roles.pop(name))
        elif key is not None:
            roles.setdefault(role, {})[key] = roles.pop(name)
    return roles | given, owner


@attrs.define(slots=False, eq=False)
class GroupState:
    """The inside of a collection, which `state_of` gives.

    Attributes:
        owner: Of the groups that the collection made. `None` if it borrows them all.
        closers: `close` calls each with `abort` while the groups still work, latest first.
    """

    roles: dict[str, Any]
    device: torch.device
    known_layout: Layout | None
    vpp: int | None
    owner: Communicators | None = None
    mpu_globals: dict[str, object] | None = None
    closed: bool = False
    rank: int = attrs.Factory(dist.get_rank)
    stream_state: StreamState = attrs.Factory(StreamState)
    closers: list[Callable[[bool], None]] = attrs.Factory(list)

    def layout(self) -> Layout:
        if self.known_layout is None:
            self.known_layout = infer_layout(ranks_by_role(self.roles), self.rank, self.vpp)
        return self.known_layout

    @cached_property
    def streams(self) -> RandomStreams:
        return RandomStreams(self.layout, self.rank, self.device, self.stream_state)

    @cached_property
    def bindings(self) -> Bindings:
        state = self.mpu_globals or parallel_state.state_for(self.roles, self.vpp)
        return parallel_state.global_groups(state)

    @cached_property
    def members(self) -> Members:
        # It is absent only where other groups show several instances.
        in_parts = self.roles.get("inter_dist_opt", True) or self.roles["inter_expt_dist_opt"]
        whole = None if in_parts else self.roles.get("intra_dist_opt")
        ranks = dist.get_process_group_ranks(whole) if whole else self.layout().ranks
        place = (dp.rank(), dp.size()) if (dp := self.roles.get("dp")) else (0, 1)
        return Members(
            ranks, self.device, self.owner.timeout if self.owner else None, whole, *place
        )

    def close(self, abort: bool) -> None:
        # The stack runs every step, last pushed first, even if one of them raises.
        with contextlib.ExitStack() as steps:
            steps.callback(self._release, abort)
            while self.closers:
                steps.callback(self.closers.pop(0), abort)

    def _release(self, abort: bool) -> None:
        self.closed = True
        for owner in filter(None, (self.owner, vars(self).pop("members", None))):
            owner.close(abort=abort)
        self.roles, self.mpu_globals = {}, None
        vars(self).pop("bindings", None)
        parallel_state.drop_cached_groups()
