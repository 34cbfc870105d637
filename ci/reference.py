"""`python -m ci.reference`: writes the pages of the manual that come from the installed code."""

import importlib
import inspect
from collections.abc import Callable, Iterator

from ci.bootstrap import ROOT
from ferrule._settings import all_settings

_MODULES = ("", ".actor", ".alloc", ".buffer", ".collective", ".store")
# Classes that a program is given, and does not make.
GIVEN = {
    "ActorMesh",
    "Context",
    "Endpoint",
    "Future",
    "HostMesh",
    "Instance",
    "Port",
    "PortReceiver",
    "ProcMesh",
    "Stream",
}
_WRITTEN = "`ci/nox -s docs` writes this page from the code."

_SETTINGS_HEAD = f"""# Settings and limits

Each setting is a keyword of `ferrule.configure`, and the variable `FERRULE_<NAME>` in capitals.
Procs that start later inherit it. Sizes take KiB, MiB, GiB or TiB, and switches take 1 or 0.
The toolchain's variables are in [Build a portable wheel](wheel.md#sources-tools-and-the-cache).
{_WRITTEN}

```python
import ferrule

ferrule.configure(host_timeout=30, max_message_size="16GiB")
```

| Setting | Default | Meaning |
|---|---|---|
"""


def _default(value: object) -> str:
    if value in (None, "", ()):
        return ""
    if isinstance(value, bool):
        return str(int(value))
    for unit, shift in (("GiB", 30), ("MiB", 20)):
        if isinstance(value, int) and value and value % (1 << shift) == 0:
            return f"{value >> shift}{unit}"
    return f"{value:g}" if isinstance(value, float) else str(value)


def settings_page() -> str:
    rows = (
        f"| `{name}` | {_default(setting.default)} | {setting.doc} |\n"
        for name, setting in sorted(all_settings().items())
    )
    return _SETTINGS_HEAD + "".join(rows)


def _summary(thing: object) -> str:
    first = (inspect.getdoc(thing) or "").partition("\n\n")[0]
    return " ".join(first.split()).replace("|", r"\|")


def _call(name: str, function: Callable[..., object]) -> str:
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}"


def _members(name: str, cls: type, shown: set[object]) -> Iterator[tuple[str, object]]:
    """Leaves out what a base that has been `shown` already lists."""
    ours = [base for base in reversed(cls.__mro__) if base.__module__.startswith("ferrule")]
    members = {key: member for base in ours for key, member in vars(base).items()}
    is_made = "__init__" in members and name not in GIVEN and not issubclass(cls, Exception)
    yield (_call(name, members["__init__"]) if is_made else name), cls
    for key, member in members.items():
        if key.startswith("_") or any(hasattr(base, key) for base in shown & set(ours)):
            continue
        if inspect.isfunction(member):
            yield _call(f"{name}.{key}", member), member
        elif isinstance(member, property):
            yield f"{name}.{key}", member


def api_page() -> str:
    lines = [f"# API reference\n\n{_WRITTEN} `help()` has each whole description, and the types."]
    shown: set[object] = set()
    for module in (importlib.import_module(f"ferrule{suffix}") for suffix in _MODULES):
        lines += [f"\n## `{module.__name__}`\n", _summary(module), "\n| Name | Does |\n|---|---|"]
        for name in sorted(module.__all__, key=str.lower):
            thing = getattr(module, name)
            if name.startswith("_") or thing in shown:
                continue
            if inspect.isclass(thing):
                entries = list(_members(name, thing, shown))
            else:
                entries = [(_call(name, thing), thing)]
            lines += [f"| `{title}` | {_summary(entry)} |" for title, entry in entries]
            shown.add(thing)
    return "\n".join(lines) + "\n"


PAGES = {"api.md": api_page, "settings.md": settings_page}

if __name__ == "__main__":
    for page, write in PAGES.items():
        (ROOT / "docs" / page).write_text(write())
