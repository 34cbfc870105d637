"""What makes the public names look right to `help`, tracebacks and `typing.get_type_hints`."""

from __future__ import annotations

from importlib import import_module
from types import FunctionType
from typing import Any, get_type_hints


def publish(namespace: dict[str, Any]) -> None:
    """Makes the classes and functions in a package's `__all__` show that package as their module.

    A package's `__init__` ends with `publish(globals())`. A name that an earlier package has
    published keeps that package.
    """
    for name in namespace["__all__"]:
        value = namespace.get(name)
        if isinstance(value, (type, FunctionType)) and "._" in value.__module__:
            if isinstance(value, type) and value.__annotations__:
                # A class's annotations are looked up in `__module__`, which is about to change.
                hints = get_type_hints(value)
                value.__annotations__ = {field: hints[field] for field in value.__annotations__}
            value.__module__ = namespace["__name__"]


class LazyModule:
    """A module that is imported when one of its attributes is first read.

    It lets an annotation name a module that is slow to import, such as asyncio or torch.
    """

    def __init__(self, name: str) -> None:
        self.__name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        value = getattr(import_module(self.__name), attribute)
        setattr(self, attribute, value)
        return value
