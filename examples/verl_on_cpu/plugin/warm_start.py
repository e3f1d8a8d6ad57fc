"""Run a Python command in a fork of a server that has the slow libraries imported.

The process that was started stays as a stand-in: the fork gets its arguments, environment and open
files, and each ends with the other. The server ends with `launch`.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading

# Not Ray or verl, which read their settings as they are imported, and not Megatron, which the
# engine imports in its own time.
PRELOADED = (
    "datasets",
    "tensordict",
    "peft",
    "vllm.entrypoints.cli.serve",
    "vllm.v1.worker.gpu_worker",
)
_MOST_BYTES, _MOST_FILES = 2**20, 250


def start_server() -> None:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(_address())
        listener.listen()
        subprocess.Popen([sys.executable, __file__], stdin=listener)


def run_in_a_fork() -> None:
    """Hand this process's command over. It returns only if there is no server."""
    if not os.path.exists(_address()):
        return
    files = _inherited_files()
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.connect(_address())
    request = json.dumps([sys.orig_argv[1:], dict(os.environ), os.getcwd(), files])
    socket.send_fds(server, [request.encode()], files)
    os._exit(int(server.recv(8) or 1))


def _address() -> str:
    return os.path.join(os.environ["RAY_TMPDIR"], "warm_start")


def _inherited_files() -> list[int]:
    numbers = os.listdir("/proc/self/fd")  # one of them is this listing's own, and closed by now
    return [int(number) for number in numbers if os.path.lexists(f"/proc/self/fd/{number}")]


def _next_request(listener: socket.socket) -> socket.socket:
    """It returns only in a fork."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        client, _ = listener.accept()
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return client
        client.close()


def _end_with_stand_in(process: int, client: socket.socket) -> None:
    with contextlib.suppress(OSError):
        client.recv(1)  # nothing more is sent, so this waits for its end
    with contextlib.suppress(ProcessLookupError):
        os.kill(process, signal.SIGKILL)


def _watch(process: int, client: socket.socket) -> None:
    threading.Thread(target=_end_with_stand_in, args=(process, client), daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])
    with contextlib.suppress(OSError):
        client.send(str(status).encode())
    os._exit(0)


def _take_over(client: socket.socket) -> list[str]:
    """Become the stand-in's process, and give its arguments."""
    request, given, _, _ = socket.recv_fds(client, _MOST_BYTES, _MOST_FILES)
    arguments, environment, folder, numbers = json.loads(request)
    if process := os.fork():
        for file in given:
            os.close(file)
        _watch(process, client)
    client.close()
    os.setpgid(0, 0)  # Ray ends a worker's whole group
    spare = [os.dup2(file, 512 + at) for at, file in enumerate(given)]  # clear of `numbers`
    for file in given:
        os.close(file)
    for file, number in zip(spare, numbers, strict=True):
        os.dup2(file, number)
        os.close(file)
    os.environ.update(environment)
    os.chdir(folder)
    return arguments


def _run(arguments: list[str]) -> None:
    sys.path.insert(0, os.getcwd())
    match arguments:
        case ["-c", code, *rest]:
            sys.argv = ["-c", *rest]
            exec(code, {})
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case _:
            sys.argv = arguments
            runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    sys.stdout.flush()
    listening = socket.socket(fileno=sys.stdin.fileno())
    stand_in = _next_request(listening)
    listening.detach()
    _run(_take_over(stand_in))
