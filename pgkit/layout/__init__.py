"""Pure arithmetic from parallel sizes to ranks."""

from pgkit.layout._layout import Coords, Layout

__all__ = ["Coords", "Layout"]
