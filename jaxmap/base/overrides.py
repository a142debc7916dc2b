"""Whether a shortcut that a class offers still describes a user's subclass of it."""

from collections.abc import Iterable
from dataclasses import fields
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


def require_decorated(instance: Any) -> None:
    """A subclass that gives a field a new default, and is no dataclass itself, would silently get the old one."""
    for field in fields(instance):
        kind = next((kind for kind in type(instance).__mro__ if field.name in vars(kind)), None)
        if kind and "__dataclass_fields__" not in vars(kind):
            raise TypeError(f"{kind.__name__} sets {field.name}, so put @dataclass(frozen=True, eq=False) above it.")
