"""The random generators of a forked proc, which must be as a fresh proc's would.

One that the import has seeded keeps its state, since each fresh proc would have that very state.
One that took its seed from the system takes a new one.
"""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

from ferrule._hosts.main._fork_hazards import Unfit, instances_of

#: numpy takes 128 bits from the system. A seed this large was hardly written by hand.
_FROM_THE_SYSTEM = 1 << 96
_GLOBAL: random.Random = random.seed.__self__  # type: ignore[attr-defined]


def _drew_from(module: str) -> Unfit:
    return Unfit(f"the import draws from {module} with no seed, and all forks would get one result")


class Seeds:
    def __init__(self) -> None:
        #: By id: each `random.Random` that was seeded, and whether that was from the system.
        self._generators: dict[int, tuple[random.Random, bool]] = {}
        self._global_state: object = None
        #: What torch's generator was seeded with at first.
        self._torch_seed: int | None = None
        self._renewals: list[Callable[[], object]] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around the import."""
        self._note(_GLOBAL, from_system=True)
        with ExitStack() as undo:
            for name in ("seed", "setstate"):
                undo.callback(setattr, random.Random, name, getattr(random.Random, name))
                undo.callback(setattr, random, name, getattr(random, name))
                setattr(random.Random, name, self._noting(getattr(random.Random, name)))
                setattr(random, name, getattr(_GLOBAL, name))
            finder: Any = self
            sys.meta_path.insert(0, finder)
            undo.callback(lambda: sys.meta_path.remove(finder))
            yield

    def _noting(self, method: Callable[..., None]) -> Callable[..., None]:
        @wraps(method)
        def noting(generator: random.Random, *args: Any, **kwargs: Any) -> None:
            method(generator, *args, **kwargs)
            given = args[0] if args else kwargs.get("a", kwargs.get("state"))
            self._note(generator, from_system=given is None)

        return noting

    def _note(self, generator: random.Random, from_system: bool) -> None:
        self._generators[id(generator)] = generator, from_system
        if generator is _GLOBAL:
            self._global_state = generator.getstate()

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """Finds nothing. torch imports more once it has made its generator, which is seen here."""
        if self._torch_seed is None:
            generator = getattr(sys.modules.get("torch._C"), "default_generator", None)
            if generator is not None:
                self._torch_seed = generator.initial_seed()

    def check(self) -> None:
        """After the import: decides what `renew` does.

        Raises:
            Unfit: A generator cannot be made as it would be in a fresh proc.
        """
        self._check_random()
        if numpy_random := sys.modules.get("numpy.random"):
            self._check_numpy(numpy_random)
        if self._torch_seed is not None:
            self._check_torch(sys.modules["torch"])

    def _check_random(self) -> None:
        # Python itself gives the global generator a new seed in every fork.
        if not self._generators.pop(id(_GLOBAL))[1]:
            self._renewals.append(partial(_GLOBAL.setstate, _GLOBAL.getstate()))
        elif _GLOBAL.getstate() != self._global_state:
            raise _drew_from("random")
        self._renewals += [each.seed for each, unseeded in self._generators.values() if unseeded]

    def _check_numpy(self, module: Any) -> None:
        # These have no public names before numpy 1.25. `numpy.random.seed(n)` clears the sequence.
        default = module.mtrand._rand._bit_generator
        for generator in (default, *instances_of(module.BitGenerator)):
            entropy = getattr(generator._seed_seq, "entropy", None)
            if not isinstance(entropy, int) or entropy < _FROM_THE_SYSTEM:
                continue
            if generator is not default:
                raise Unfit(
                    "the import makes an unseeded numpy generator, which all forks would get"
                )
            if type(default)(default._seed_seq).random_raw(4).tolist() != _next_raw(default):
                raise _drew_from("numpy.random")
            self._renewals.append(module.seed)

    def _check_torch(self, torch: Any) -> None:
        generator = torch.default_generator
        if generator.initial_seed() == self._torch_seed:
            unused = torch.Generator().manual_seed(self._torch_seed)
            if unused.get_state().tolist() != generator.get_state().tolist():
                raise _drew_from("torch's generator")
            self._renewals.append(generator.seed)

    def renew(self) -> None:
        """In a new proc."""
        for renewal in self._renewals:
            renewal()


def _next_raw(generator: Any) -> Any:
    """The next numbers of a numpy generator, which stays as it is."""
    state = generator.state
    numbers = generator.random_raw(4).tolist()
    generator.state = state
    return numbers
