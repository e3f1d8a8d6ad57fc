"""Each rank's thread that looks out for a hang.

While none of a rank's other threads can run, it writes a note of their waits. One such rank at a
time is the judge, and reads all notes. A hang is a set of waits that can never finish, in which no
rank has moved over several notes.
"""

import atexit
import contextlib
import fcntl
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta

from pgkit.meeting.agreement import agree
from pgkit.runner import reach, stacks
from pgkit.runner.folder import VARIABLE, RunFolder
from pgkit.runner.hangs import MEETING, Blocked, Hang, Note, find_hang
from pgkit.upstream.torch.waits import Call, Calls, counted_calls

_TICK_SECONDS = 0.5
_BEATS = 3  # how many more notes each rank of a hang must write, all alike
_RETRY_TICKS = 10
_BUSY = 0.3  # of a core. A rank that uses more is moving data, whatever its threads wait for
_SHORT = timedelta(minutes=1)  # a program may count on a timeout below this, and handle it
_LINGER_SECONDS = 15.0
_PEER_IS_GONE = re.compile("Connection (closed|reset) by peer|Broken pipe")


@contextlib.contextmanager
def watched() -> Iterator[None]:
    """Run the program inside. The watch goes on after the block, through its exit handlers."""
    if not (watch := _start()):
        yield
        return
    try:
        yield
    except BaseException as error:
        if os.getpid() == watch.pid:
            with contextlib.suppress(OSError):
                watch.note_error(error)
        raise


def _start() -> "_Watch | None":
    if not (folder := RunFolder.of_this_rank()):
        return None
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    try:
        folder.path.mkdir(exist_ok=True)
        with open(folder.path / f"pid.{rank}", "x") as file:
            file.write(str(os.getpid()))
    except OSError:  # as in a process that a rank has started, which is no rank itself
        return None
    watch = _Watch(folder, Calls(rank, size))
    os.environ.pop(VARIABLE, None)  # ranks that the program starts belong to another run
    if size > 1:
        counted_calls(watch.calls).__enter__()
        threading.Thread(target=watch.run, name="pgkit-watch", daemon=True).start()
        atexit.register(watch.note_end)  # before the program's handlers, so it runs after them
    return watch


class _Watch:
    def __init__(self, folder: RunFolder, calls: Calls) -> None:
        self.folder, self.calls, self.pid = folder, calls, os.getpid()
        self._name, self._has_launcher = f"note.{calls.rank}", VARIABLE in os.environ
        self._ending: str | None = "reached the end of the program"
        self._lost: tuple[int, Call, stacks.Stack] | None = None
        self._roles: dict[str, list[str]] = {}
        self._asked_at: object = None
        self._next_try = 0.0
        self._writing, self._over = threading.Lock(), threading.Event()

    def run(self) -> None:
        # Without its folder, as on a full disk, the watch is silent and the program goes on.
        with contextlib.suppress(OSError), open(self.folder.path / "judge", "w") as seat:
            note, judge = Note(), _Judge(self.folder)
            earlier: list[Blocked] = []
            used, then = time.process_time() - time.thread_time(), time.monotonic()
            while not self._over.wait(_TICK_SECONDS):
                before, used = used, time.process_time() - time.thread_time()
                is_busy = used - before > _BUSY * (time.monotonic() - then)
                then, blocked = time.monotonic(), [] if is_busy else self._blocked()
                if blocked and _places(blocked) == _places(earlier):
                    note = self._publish(replace(note, beat=note.beat + 1, blocked=blocked))
                    with contextlib.suppress(BlockingIOError):
                        fcntl.flock(seat, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        if hang := judge.look():
                            self._end_the_run(hang)
                elif note.blocked:
                    note = self._publish(Note(note.stall + 1, note.beat))
                    fcntl.flock(seat, fcntl.LOCK_UN)
                earlier = blocked

    def note_error(self, error: BaseException) -> None:
        stack = list(traceback.walk_tb(error.__traceback__))[::-1]
        if isinstance(error, SystemExit) and not error.code:
            line = stacks.line_of_program(stack)
            self._ending = f"exited at {line}" if line else "exited"
            return
        is_secondary = bool(_PEER_IS_GONE.search(str(error)))
        if is_secondary and self.calls.failed and self.calls.failed[0] == id(error):
            # gloo does not say who has left, or why. If that rank just ended, the judge will.
            self._lost = threading.get_ident(), self.calls.failed[1], stack
            time.sleep(_LINGER_SECONDS)
            self._lost = None
        self._ending = None  # the launcher reports a failure
        summary = traceback.format_exception_only(error)
        record = {
            "order": (is_secondary, time.time()),
            "error": next(line for line in summary if not line.startswith(" ")).strip(),
            "traceback": "".join(traceback.format_exception(error)),
        }
        self.folder.write(f"error.{self.calls.rank}", record)

    def note_end(self) -> None:
        if os.getpid() == self.pid:
            with contextlib.suppress(OSError):
                self._publish(Note(ended=self._ending), is_last=True)

    def _publish(self, note: Note, *, is_last: bool = False) -> Note:
        with self._writing:
            if self._over.is_set():
                return note
            if is_last:
                self._over.set()
            if note.blocked or note.ended:
                ledgers = list(self.calls.ledgers)
                counts = {each.key: dict(each.counts) for each in ledgers}
                recent = {each.key: list(each.recent) for each in ledgers}
                self.folder.write(self._name, replace(note, counts=counts, recent=recent))
            else:
                (self.folder.path / self._name).unlink(missing_ok=True)
        return note

    def _blocked(self) -> list[Blocked]:
        """Every thread's wait, or nothing if any thread could still run."""
        found, has_bystander, is_main_parked = [], False, False
        awake, parked = [], []
        for thread, top in sorted(sys._current_frames().items()):  # noqa: SLF001
            if thread == threading.get_ident():
                continue
            stack: stacks.Stack = list(traceback.walk_stack(top))
            call, timeout = self.calls.waiting.get(thread, (None, None))
            if (lost := self._lost) and lost[0] == thread:
                _, call, stack = lost
            if call:
                if (timeout or call.ledger.timeout) < _SHORT:
                    return []
                wait = stacks.describe(stack, call.ledger.members, call, self._roles_of(call))
                found.append(Blocked(call.ledger.key, call.kind, call.channel, call.number, wait))
            elif meeting := self._meeting(stack):
                found.append(meeting)
            elif stacks.is_bystander(stack):
                has_bystander = True
            elif not stacks.is_parked(stack):
                awake.append(stack)
            else:
                parked.append(stack)
                is_main_parked |= thread == threading.main_thread().ident
        # A thread that is awake may wake those that are parked.
        if found and awake and not self._are_harmless(awake + parked, _places(found)):
            return []
        return [] if is_main_parked and has_bystander else found

    def _are_harmless(self, threads: list[stacks.Stack], places: object) -> bool:
        """That takes a while to find, so only a wait that lasts asks, and seldom in vain."""
        is_lasting, self._asked_at = places == self._asked_at, places
        if not is_lasting or time.monotonic() < self._next_try:
            return False
        with contextlib.suppress(Exception):  # it reads objects that other threads may change
            if all(map(reach.is_harmless, threads)):
                return True
        self._next_try = time.monotonic() + _RETRY_TICKS * _TICK_SECONDS
        return False

    def _meeting(self, stack: stacks.Stack) -> Blocked | None:
        given = next((f.f_locals for f, _ in stack if f.f_code is agree.__code__), {})
        if "own" not in given or given["timeout"] < _SHORT or not self.calls.is_launchers_world:
            return None
        wait = stacks.describe(stack, given["members"], None, [])
        return Blocked(given["own"]["id"], MEETING, "", 0, wait)

    def _roles_of(self, call: Call) -> list[str]:
        """They take a while to find, so a sound run never does."""
        key = call.ledger.key
        if key not in self._roles and (self.folder.path / "suspected").exists():
            self._roles[key] = stacks.roles_of(call.ledger.group())
        return self._roles.get(key, [])

    def _end_the_run(self, hang: Hang) -> None:
        self.folder.write("hang", hang)
        if not self._has_launcher:
            os.write(2, f"pgkit: {hang}\n".encode())
            os._exit(1)  # torchrun ends the others
        self._over.wait()  # keep the judge's seat


def _places(blocked: list[Blocked]) -> list[tuple[str, str, int]]:
    return [(each.group, each.channel, each.number) for each in blocked]


class _Judge:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._first: dict[int, Note] = {}

    def look(self) -> Hang | None:
        """The hang, once all its ranks have said several times that they have not moved."""
        gone = [rank for rank, pid in self._folder.by_rank("pid").items() if not _is_alive(pid)]
        notes = {rank: Note.from_json(note) for rank, note in self._folder.by_rank("note").items()}
        notes |= {r: Note(ended="exited") for r in gone if r not in notes or notes[r].blocked}
        if not (hang := find_hang(notes)):
            self._first = {}
            return None
        (self._folder.path / "suspected").touch()
        waiting = {rank: notes[rank] for wait in hang.waits for rank in wait.ranks}
        if _stalls(waiting) != _stalls(self._first):
            self._first = waiting
        is_sure = all(note.beat >= self._first[r].beat + _BEATS for r, note in waiting.items())
        return hang if is_sure else None


def _stalls(notes: dict[int, Note]) -> dict[int, int]:
    return {rank: note.stall for rank, note in notes.items()}


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True
