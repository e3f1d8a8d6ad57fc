"""A port for a store that another process will open."""

import contextlib
import socket


@contextlib.contextmanager
def reserved_port():
    """A port that was only found free may go to any new connection before the store opens it.

    This one is bound and not listened on, so the kernel gives it only to a server that names it.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield str(holder.getsockname()[1])
