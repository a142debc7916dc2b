"""Whether a shortcut that a class offers still describes a user's subclass of it."""

from collections.abc import Iterable
from typing import Any


def is_current(instance: Any, shortcut: str, sources: Iterable[str]) -> bool:
    """Whether the method `shortcut` is defined, in a class that has seen every override of those that it follows."""
    order = type(instance).__mro__

    def depth(name: str) -> int:
        return next((place for place, kind in enumerate(order) if name in vars(kind)), len(order))

    return depth(shortcut) < len(order) and all(depth(shortcut) <= depth(name) for name in sources)


def inherits(instance: Any, kind: type, methods: Iterable[str]) -> bool:
    """Whether these methods are all still those of `kind`."""
    return all(getattr(type(instance), name) is getattr(kind, name) for name in methods)
