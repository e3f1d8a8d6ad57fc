"""Read from a thread's stack whether it can run, and where in the program it waits."""

import gc
import os
import sys
import sysconfig
from collections.abc import Sequence
from types import FrameType

from torch.distributed import GroupMember, ProcessGroup

from pgkit.runner.hangs import Wait
from pgkit.upstream.torch.waits import Call

Stack = Sequence[tuple[FrameType, int]]  # frames and their lines, the innermost first

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_LIBRARIES = ("torch", "megatron.core", "megatron.training", "megatron.bridge", "pgkit")
# The threads that these start neither call a collective nor run the program's code.
BYSTANDERS = (
    "multiprocessing.queues", "multiprocessing.resource_sharer", "torch.utils.data._utils",
    "torch._inductor", "tqdm._monitor", "tensorboard", "tensorboardX", "wandb", "mlflow",
    "comet_ml", "sentry_sdk",
)  # fmt: skip


def is_parked(stack: Stack) -> bool:
    """Whether the thread sleeps until another thread of the process wakes it."""
    top = stack[0][0]
    match _module(top), top.f_code.co_qualname:
        case "threading", "Condition.wait" | "Thread.join" | "Thread._wait_for_tstate_lock":
            return top.f_locals.get("timeout") in (None, -1)
        case ("threading", "_shutdown") | ("concurrent.futures.thread", "_worker"):
            return True
    return False


def is_bystander(stack: Stack) -> bool:
    if stack[-1][0].f_code.co_qualname != "Thread._bootstrap":
        return False
    entry = next((frame for frame, _ in reversed(stack) if _module(frame) != "threading"), None)
    return entry is not None and _is_in(entry, BYSTANDERS)


def describe(stack: Stack, members: Sequence[int], call: Call | None, roles: list[str]) -> Wait:
    """`call` is None for a meeting in the store."""
    own = next((at for at, (frame, _) in enumerate(stack) if is_users(frame)), len(stack))
    below = [frame for frame, _ in stack[:own] if not _is_in(frame, ("pgkit.upstream.torch",))]
    return Wait(
        call=_name(call, below) if call else "the meeting that makes groups",
        members=list(members),
        roles=roles,
        line=line_of_program(stack),
        inside=_library_function(below),
        in_backward=any(frame.f_code.co_name == "_engine_run_backward" for frame, _ in stack),
    )


def line_of_program(stack: Stack) -> str | None:
    for frame, line in stack:
        if is_users(frame):
            return f"{frame.f_code.co_filename.removeprefix(os.getcwd() + os.sep)}:{line}"
    return None


def roles_of(group: ProcessGroup | None) -> list[str]:
    """Its roles in any collection, pgkit's or Megatron's. This looks through all objects."""
    if group is None:
        return []
    found = ["world"] if group is GroupMember.WORLD else []
    states, natives = "pgkit.collections.state", "megatron.core.process_groups_config"
    state = getattr(sys.modules.get(states), "GroupState", None)
    native = getattr(sys.modules.get(natives), "ProcessGroupCollection", None)
    for each in gc.get_objects():
        if type(each) is state or type(each) is native:
            held = each.roles if type(each) is state else vars(each)
            found += [role for role, value in held.items() if value is group]
    label = [] if group.group_desc in ("undefined", "default_pg") else [group.group_desc]
    return sorted(dict.fromkeys(found), key=lambda role: role not in label) or label


def _name(call: Call, frames: Sequence[FrameType]) -> str:
    """The function of torch.distributed that was called, or else what the thread waits for."""
    name, _, root = call.kind.partition(" ")
    functions = []
    for frame in frames:
        if _is_in(frame, ("torch.distributed.distributed_c10d",)):
            functions.append(frame.f_code.co_name)
        elif not _is_in(frame, ("torch", "pgkit.emulation", "pgkit.upstream.bindings")):
            break
    public = [function for function in functions if not function.startswith("_")]
    words = [public[-1] if public else name, root]
    if call.channel:
        direction, peer, tag = call.channel.split(" ", 2)
        words += [direction, "any rank" if peer == "any" else f"rank {peer}"]
        words += [f"with tag {tag}"] if tag != "0" else []
    said = " ".join(filter(None, words))
    return said if functions else f"wait() for {said}"


def _library_function(frames: Sequence[FrameType]) -> str | None:
    """Megatron's innermost function, or else the one of pgkit's that the program called."""
    for frame in frames:
        if _is_in(frame, ("megatron",)):
            return f"{_module(frame)}.{frame.f_code.co_qualname}"
    stand_ins = ("pgkit.emulation", "pgkit.upstream", "pgkit.runner", "pgkit.cli", "pgkit.check")
    ours = [f for f in frames if _is_in(f, ("pgkit",)) and not _is_in(f, stand_ins)]
    return f"pgkit's {ours[-1].f_code.co_qualname}" if ours else None


def is_users(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    if _is_in(frame, _LIBRARIES) or frame.f_globals.get("__package__") in ("pgkit", "pgkit.check"):
        return False
    installed = "-packages" in file or file.startswith((_STANDARD_LIBRARY, "<"))
    return frame.f_globals is vars(sys.modules["__main__"]) or not installed


def is_users_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    is_own = file.endswith(".py") and "-packages" not in file and not is_in(name, _LIBRARIES)
    return name == "__main__" or is_own


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_in(frame: FrameType, packages: Sequence[str]) -> bool:
    return is_in(_module(frame), packages)


def is_in(module: str, packages: Sequence[str]) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)
