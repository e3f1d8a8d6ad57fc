"""Classes that users pickle keep the import path that they were released with."""

import sys
from collections.abc import Callable
from typing import TypeVar

Class = TypeVar("Class", bound=type)


def pickled_as(module: str) -> Callable[[Class], Class]:
    """Unpickling imports the parent of `module` first, so that parent must import the class."""

    def keep_path(kind: Class) -> Class:
        sys.modules[module], kind.__module__ = sys.modules[kind.__module__], module
        return kind

    return keep_path
