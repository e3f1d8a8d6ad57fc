"""Count a rank's calls on each gloo group, and know in which of them each thread waits."""

import functools
import inspect
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from threading import get_ident
from typing import Any, NamedTuple

import attrs
import torch
from torch.distributed import ProcessGroup, Work
from torch.distributed import distributed_c10d as c10d

from pgkit.upstream.bindings import Change
from pgkit.upstream.patches import Scope, patch, under

# A group's methods, by what a program calls them. Releases of torch differ in which they have.
_COLLECTIVES = {
    "all_reduce": ("allreduce", "allreduce_coalesced"),
    "all_gather": (
        "allgather", "allgather_coalesced", "_allgather_base", "allgather_into_tensor_coalesced",
        "all_gather_single", "all_gather_single_coalesced",
    ),
    "reduce_scatter": (
        "reduce_scatter", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced",
        "reduce_scatter_single", "reduce_scatter_single_coalesced",
    ),
    "all_to_all": ("alltoall", "alltoall_base", "all_to_all_single"),
    **{name: (name,) for name in ("broadcast", "reduce", "gather", "scatter")},
    **{name: (name,) for name in ("barrier", "monitored_barrier")},
}  # fmt: skip
_KINDS = {method: kind for kind, methods in _COLLECTIVES.items() for method in methods}
_KINDS |= {"send": "send", "recv": "recv", "recv_anysource": "recv"}
_ROOTED = ("broadcast", "reduce", "gather", "scatter")
_REMEMBERED = 16


@attrs.define(eq=False)
class GroupCalls:
    """This rank's calls on one group.

    Attributes:
        key: The same on all members.
        counts: How many calls it has begun on each channel. All collectives share the channel "",
            and messages have one for each direction, peer and tag.
        recent: The kinds of its last collectives.
    """

    key: str
    members: Sequence[int]
    timeout: timedelta
    group: Callable[[], ProcessGroup | None] = lambda: None
    counts: defaultdict[str, int] = attrs.Factory(lambda: defaultdict(int))
    recent: deque[str] = attrs.Factory(lambda: deque(maxlen=_REMEMBERED))

    def begin(self, kind: str, channel: str = "") -> "Call":
        self.counts[channel] += 1
        if not channel:
            self.recent.append(kind)
        return Call(self, kind, channel, self.counts[channel])

    def take_back(self, call: "Call") -> None:
        self.counts[call.channel] -= 1
        if not call.channel:
            self.recent.pop()


class Call(NamedTuple):
    ledger: GroupCalls
    kind: str
    channel: str
    number: int


@attrs.define(eq=False)
class Calls:
    """What one rank of `size` has called.

    Attributes:
        waiting: By thread, the call in which it is, and the timeout that it gave, if any.
        failed: The `id` of the last error that a wait raised, and that wait's call.
    """

    rank: int
    size: int
    ledgers: list[GroupCalls] = attrs.Factory(list)
    waiting: dict[int, tuple[Call, timedelta | None]] = attrs.Factory(dict)
    failed: tuple[int, Call] | None = None
    # By `id`, which is faster than a weak dictionary. Python reuses ids, so these stay small.
    _by_group: dict[int, GroupCalls] = attrs.Factory(dict)
    _by_work: dict[int, tuple[Callable[[], object], Call]] = attrs.Factory(dict)
    _made: Counter[str] = attrs.Factory(Counter)
    is_launchers_world: bool = False

    def creating(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(stock)

        @functools.wraps(stock)
        def create(*args: Any, **kwargs: Any) -> Any:
            if not (ledger := self._new_ledger(signature.bind(*args, **kwargs).arguments)):
                return stock(*args, **kwargs)
            self.waiting[get_ident()] = ledger.begin("new_group"), None
            try:
                made = stock(*args, **kwargs)
            finally:
                self.waiting.pop(get_ident(), None)
            self._by_group[id(made[0])], ledger.group = ledger, weakref.ref(made[0])
            return made

        return create

    def _new_ledger(self, given: dict[str, Any]) -> GroupCalls | None:
        """None for NCCL, whose calls do not wait, and in a world that numbers ranks otherwise."""
        if not (members := given["global_ranks_in_group"]):
            place = given["group_rank"], given["group_size"]
            self.is_launchers_world, members = place == (self.rank, self.size), range(place[1])
        backend = str(given["backend"]).removeprefix("cpu:")
        on_gloo = backend == "gloo" or (backend == "undefined" and not torch.cuda.is_available())
        if not (on_gloo and self.is_launchers_world and self.rank in members):
            return None
        name = f"{given['group_name']} of {hash(tuple(members))}"
        self._made[name] += 1  # names repeat in a new world
        timeout = given.get("timeout") or c10d.default_pg_timeout
        self.ledgers.append(GroupCalls(f"{name} #{self._made[name]}", list(members), timeout))
        return self.ledgers[-1]

    def counting(self, method: str) -> Callable[..., Any]:
        stock, kind = getattr(ProcessGroup, method), _KINDS[method]
        has_timeout = method == "monitored_barrier"

        def count(group: ProcessGroup, /, *args: Any, **kwargs: Any) -> Any:
            ledger = self._by_group.get(id(group))
            if ledger is None or ledger.group() is not group:
                return stock(group, *args, **kwargs)
            call = ledger.begin(*_identify(method, kind, ledger.members, args, kwargs))
            self.waiting[get_ident()] = call, _timeout(args, kwargs) if has_timeout else None
            try:
                work = stock(group, *args, **kwargs)
            except Exception as error:
                ledger.take_back(call)
                self.failed = id(error), call
                raise
            finally:
                self.waiting.pop(get_ident(), None)
            if work is not None:
                self._by_work[id(work)] = weakref.ref(work), call
            return work

        # By this name pybind11 knows that a subclass in Python has not overridden the method.
        count.__code__ = count.__code__.replace(co_name=method)
        return _never_compiled(count)

    def waiting_for_work(self) -> Callable[..., Any]:
        stock = Work.wait

        def wait(work: Work, /, *args: Any, **kwargs: Any) -> Any:
            known = self._by_work.get(id(work))
            if known is None or known[0]() is not work:
                return stock(work, *args, **kwargs)
            call = known[1]
            self.waiting[get_ident()] = call, _timeout(args, kwargs) if args or kwargs else None
            try:
                return stock(work, *args, **kwargs)
            except RuntimeError as error:
                self.failed = id(error), call
                raise
            finally:
                self.waiting.pop(get_ident(), None)

        return _never_compiled(wait)


def _never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Within `torch.compile`, Dynamo would compile it anew for each count."""
    frames: Any = torch._C._dynamo.eval_frame
    skipped = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, skipped)
    return function


def _timeout(args: Sequence[Any], kwargs: dict[str, Any]) -> timedelta | None:
    given = args[0] if args else kwargs.get("timeout")
    return timedelta(seconds=given) if isinstance(given, float) else given


def _identify(
    method: str, kind: str, members: Sequence[int], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[str, str]:
    """A call's kind and channel. Bad arguments are left for torch to refuse."""
    if kind in _ROOTED:
        root = getattr(args[-1] if args else None, "rootRank", None)
        return (kind if root is None else f"{kind} with root {_member(members, root)}"), ""
    if kind not in ("send", "recv"):
        return kind, ""
    tag = kwargs.get("tag", args[-1] if args else None)
    if method == "recv_anysource":
        return kind, f"from any {tag}"
    peer = args[1] if len(args) > 1 else kwargs.get("dstRank", kwargs.get("srcRank"))
    return kind, f"{'to' if kind == 'send' else 'from'} {_member(members, peer)} {tag}"


def _member(members: Sequence[int], place: Any) -> int | None:
    return members[place] if place in range(len(members)) else None


@patch(
    "glue",
    Scope.PROCESS,
    "torch.distributed:Work.wait",
    "torch.distributed.distributed_c10d:_new_process_group_helper",
    where_present=under("torch.distributed:ProcessGroup.", *_KINDS),
)
def counted_calls(calls: Calls) -> list[Change]:
    """Counts the calls on each gloo group under `pgkit run` and `pgkit check`, to find a hang."""
    methods = {name: calls.counting(name) for name in _KINDS if hasattr(ProcessGroup, name)}
    return [
        (ProcessGroup, methods),
        (Work, {"wait": calls.waiting_for_work()}),
        (c10d, {"_new_process_group_helper": calls.creating(c10d._new_process_group_helper)}),
    ]
