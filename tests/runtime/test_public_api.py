"""What `help`, a traceback and `typing.get_type_hints` show of every public name."""

import inspect
import pkgutil
import re
from importlib import import_module
from typing import get_type_hints

import pytest

import ferrule

PACKAGES = ["ferrule"] + [
    f"ferrule.{name}" for name in ("actor", "alloc", "buffer", "collective", "store")
]
PUBLIC = {
    f"{package}.{name}": value
    for package in PACKAGES
    for name in import_module(package).__all__
    if callable(value := getattr(import_module(package), name))
}
# A program is given these, and never calls their constructors.
GIVEN = {
    *("ActorMesh", "Endpoint", "HostMesh", "Instance", "PortReceiver", "ProcMesh", "Stream"),
    *("Communicator",),
}


def callables(name):
    """Each function that `name` offers, with its documentation."""
    value = PUBLIC[name]
    if not inspect.isclass(value):
        yield value, inspect.getdoc(value)
        return
    for key, member in inspect.getmembers(value):
        function = getattr(member, "__func__", member)
        if not (inspect.isfunction(function) and function.__module__.startswith("ferrule")):
            continue
        if key == "__init__" and value.__name__ not in GIVEN:
            yield function, "\n".join(filter(None, (base.__doc__ for base in value.__mro__)))
        elif not key.startswith("_"):
            yield function, inspect.getdoc(member)


@pytest.fixture
def faults():
    """Leaves `unhandled_fault_hook` in its place."""


@pytest.mark.parametrize("name", PUBLIC)
def test_it_shows_a_module_that_it_can_be_imported_from(name):
    value = PUBLIC[name]
    assert value.__module__ in PACKAGES
    assert getattr(import_module(value.__module__), value.__name__) is value


@pytest.mark.parametrize("name", PUBLIC)
def test_its_annotations_resolve(name):
    value = PUBLIC[name]
    members = [member for key, member in inspect.getmembers(value) if not key.startswith("_")]
    getters = [member.fget for member in members if isinstance(member, property)]
    methods = [getattr(value, key, None) for key in ("__init__", "__enter__", "__aenter__")]
    for each in (value, *getters, *filter(inspect.isfunction, members + methods)):
        assert get_type_hints(each).keys() >= inspect.get_annotations(each).keys()


@pytest.mark.parametrize("name", PUBLIC)
def test_it_describes_its_arguments_and_its_result(name):
    assert inspect.getdoc(PUBLIC[name])
    for function, doc in callables(name):
        assert doc, function
        signature = inspect.signature(function)
        for parameter in signature.parameters.keys() - {"self", "cls"}:
            assert re.search(rf"^ +(\w+, )*\**{parameter}(, \w+)*:", doc, re.M), (
                function,
                parameter,
            )
        if signature.return_annotation not in ("None", None, signature.empty):
            assert re.search(r"^(Returns|Yields):", doc, re.M), function


def test_every_error_can_be_imported():
    def subclasses(cls):
        return {cls}.union(*map(subclasses, cls.__subclasses__()))

    for module in pkgutil.walk_packages(ferrule.__path__, "ferrule."):
        if not module.name.startswith("ferrule.integrations."):
            import_module(module.name)
    ours = {cls for cls in subclasses(ferrule.FerruleError) if cls.__module__.startswith("ferrule")}
    plug_ins = {cls for cls in ours if cls.__module__.startswith("ferrule.integrations.")}
    assert ours - plug_ins - set(PUBLIC.values()) == set()
