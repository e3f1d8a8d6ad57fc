"""A leader gives its guests a new name, in a store that may hold the keys of ended processes.

Each guest leaves a random greeting under its own key, and believes only an answer to that greeting.
Both sides stop waiting once `is_off()`.
"""

import json
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.distributed import Store

from pgkit.polling import polls


def invite(
    lobby: Store,
    guests: Iterable[str],
    seconds: float,
    *details: object,
    is_off: Callable[[], bool] = lambda: False,
) -> tuple[str, list[str]]:
    """Send the `guests` a new name and `details`. Return the name, and who did not take it."""
    name, absent = uuid.uuid4().hex, list(guests)
    for _ in polls(seconds):
        absent = [guest for guest in absent if not lobby.check([f"{name}/{guest}"])]
        if not absent or is_off():
            break
        for guest in absent:
            if lobby.check([guest]):
                lobby.set(lobby.get(guest).decode(), json.dumps([name, *details]))
    return name, absent


def invitations(
    lobby: Store, guest: str, seconds: float, is_off: Callable[[], bool] = lambda: False
) -> Iterator[list[Any]]:
    """Poll for `seconds`. Whenever there is an answer, accept it and yield `[name, *details]`."""
    greeting = uuid.uuid4().hex
    lobby.set(guest, greeting)
    for _ in polls(seconds):
        if is_off():
            return
        if lobby.check([greeting]):
            invitation = json.loads(lobby.get(greeting))
            lobby.set(f"{invitation[0]}/{guest}", "")
            yield invitation
