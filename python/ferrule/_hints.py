"""What generic classes need of `typing` at run time, without the 10 ms of importing it."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Generic, ParamSpec, TypeVar, overload
else:

    class Generic:
        __slots__ = ()
        __class_getitem__ = classmethod(type(list[int]))

    def TypeVar(name, *constraints, **options):
        return name

    ParamSpec = TypeVar

    def overload(function):
        return function


__all__ = ["Generic", "ParamSpec", "TypeVar", "overload"]
