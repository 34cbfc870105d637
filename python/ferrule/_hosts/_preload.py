"""`preload=` as the spawner sees it: the names, and which procs can share a template.

Every proc imports the modules before its bootstrap function. One that was forked from a template
finds them imported already, so a proc can always be started afresh instead.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from importlib import import_module

from ferrule._errors import FerruleTypeError, FerruleValueError
from ferrule._hosts._environment import ProcOverrides
from ferrule._serialize import Packed, pack

#: The variables in which a forked proc may differ from its template. The GPU drivers read theirs
#: when they start, which they have not in a template, and only Python code reads torchrun's, which
#: the template notices. Any other might be read by native code as it loads, which nothing can see.
LATE_VARIABLES = frozenset(
    {
        "CUDA_VISIBLE_DEVICES",
        *("MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
        *("GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_NAME", "ROLE_RANK", "ROLE_WORLD_SIZE"),
    }
)


def checked_modules(preload: object) -> tuple[str, ...] | None:
    if preload is None:
        return None
    if isinstance(preload, (str, bytes)) or not isinstance(preload, Iterable):
        raise FerruleTypeError(
            f'preload must be a list of module names, such as ["torch"], not {preload!r}.'
        )
    names = list(preload)
    for name in names:
        if not isinstance(name, str):
            raise FerruleTypeError(f'preload takes names such as "torch", not {name!r}.')
        if name == "__main__":
            raise FerruleValueError(
                "preload cannot name __main__, since procs do not run the script. Name the "
                "modules that it imports."
            )
        if not all(part.isidentifier() for part in name.split(".")):
            raise FerruleValueError(
                f"preload names {name!r}, which is no module's name. Write it as after `import`, "
                'such as "torch.distributed".'
            )
    return tuple(dict.fromkeys(names))


def import_modules(names: Sequence[str]) -> None:
    """Looks for all the packages first, so that a misspelt one costs no slow import."""
    # Slow to import, and only procs with modules to preload need it.
    from importlib.util import find_spec

    for package in (name.partition(".")[0] for name in names):
        if package not in sys.modules and find_spec(package) is None:
            raise ModuleNotFoundError(
                f"preload names {package!r}, and {sys.executable} has no such module. Check the "
                "spelling, and install it on this host or send it with workspace=.",
                name=package,
            )
    for name in names:
        import_module(name)


def _import_then_run(names: Sequence[str], bootstrap: Packed | None) -> object:
    import_modules(names)
    return bootstrap.open()() if bootstrap else None


def pack_bootstrap(
    bootstrap: Callable[[], object] | None, modules: Sequence[str] | None
) -> Packed | None:
    """All that a proc runs before its actors."""

    def packed(function: Callable[[], object]) -> Packed:
        return Packed(*pack(function, "the bootstrap function")).copy()

    own = packed(bootstrap) if bootstrap else None
    return packed(partial(_import_then_run, modules, own)) if modules else own


def early_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Those that a proc must have in common with its template."""
    return {name: value for name, value in variables.items() if name not in LATE_VARIABLES}


def mark_unshared(overrides: Mapping[int, ProcOverrides], ranks: range) -> dict[int, ProcOverrides]:
    """The overrides of one host's ranks. One that could share a template with no other has none."""
    found = {rank: overrides.get(rank, ProcOverrides({})) for rank in ranks}
    needs = {
        rank: frozenset([*early_variables(own.variables).items(), ("Python", own.python)])
        for rank, own in found.items()
    }
    sharing = Counter(needs.values())
    differing = frozenset.union(*sharing) - frozenset.intersection(*sharing)
    names = ", ".join(sorted({name for name, _ in differing}))
    why = f"no other rank on its host has the same {names}, which an import may depend on"
    return {
        rank: own._replace(why_afresh=why) if differing and sharing[needs[rank]] == 1 else own
        for rank, own in found.items()
    }
