"""The random generators of a forked proc, which must be as a fresh proc's would.

One that the import has seeded keeps its state, since each fresh proc would have that very state.
One that took its seed from the system takes a new one.
"""

from __future__ import annotations

import gc
import os
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

from ferrule._hosts.main._fork_hazards import Unfit

#: What numpy takes from the system for each generator that is given no seed.
_NUMPY_ENTROPY_BYTES = 16
#: torch's own seeds have 53 bits or more. One this large cannot be told from those.
_TORCH_MAY_HAVE_CHOSEN = 1 << 32
_GLOBAL: random.Random = random.seed.__self__  # type: ignore[attr-defined]


def _drew_from(module: str) -> Unfit:
    return Unfit(f"the import draws from {module} with no seed, and all forks would get one result")


def _made_unseeded(module: str) -> Unfit:
    return Unfit(f"the import makes an unseeded {module} generator, which all forks would get")


def _noting(
    method: Callable[..., Any], note: Callable[[random.Random, Any], None]
) -> Callable[..., Any]:
    """`note` gets the generator, and the method's first argument or else its result."""

    @wraps(method)
    def noting(generator: random.Random, *args: Any, **kwargs: Any) -> Any:
        result = method(generator, *args, **kwargs)
        note(generator, args[0] if args else kwargs.get("a", result))
        return result

    return noting


class Seeds:
    def __init__(self) -> None:
        #: By id: each `random.Random` that was seeded, and whether that was from the system.
        self._generators: dict[int, tuple[random.Random, bool]] = {}
        #: The global one's state when it last took a seed from the system.
        self._global_state: object = None
        #: Each state that was read from an unseeded generator, with that generator.
        self._saved: dict[object, random.Random] = {}
        self._is_unseeded_copied = False
        #: The first is that of numpy's global generator.
        self._numpy_entropy: list[int] = []
        #: What torch's generator was seeded with at first.
        self._torch_seed: int | None = None
        self._renewals: list[Callable[[], object]] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around the import."""
        self._note_seed(_GLOBAL, None)
        notes: dict[str, Callable[[random.Random, Any], None]] = {
            "seed": self._note_seed,
            "getstate": self._note_saved,
            "setstate": self._note_restored,
        }
        with ExitStack() as undo:

            def replace(owner: object, name: str, value: object) -> None:
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)

            for name, note in notes.items():
                replace(random.Random, name, _noting(getattr(random.Random, name), note))
                replace(random, name, getattr(_GLOBAL, name))
            # numpy gets its entropy through `random.SystemRandom`, which looks this name up.
            replace(random, "_urandom", self._urandom)
            finder: Any = self
            sys.meta_path.insert(0, finder)
            undo.callback(lambda: sys.meta_path.remove(finder))
            yield

    def _urandom(self, size: int) -> bytes:
        data = os.urandom(size)
        if size == _NUMPY_ENTROPY_BYTES and "numpy.random" in sys.modules:
            self._numpy_entropy.append(int.from_bytes(data, "big"))
        return data

    def _note_seed(self, generator: random.Random, seed: object) -> None:
        self._generators[id(generator)] = generator, seed is None
        if generator is _GLOBAL and seed is None:
            self._global_state = generator.getstate()

    def _note_saved(self, generator: random.Random, state: object) -> None:
        if self._generators.get(id(generator), (None, False))[1]:
            self._saved[state] = generator

    def _note_restored(self, generator: random.Random, _: object) -> None:
        self._generators[id(generator)] = generator, False
        if source := self._saved.get(generator.getstate()):
            self._generators[id(generator)] = generator, True
            self._is_unseeded_copied |= source is not generator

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
        if self._is_unseeded_copied:
            raise Unfit("the import copies an unseeded generator of random")
        # Python itself gives the global generator a new seed in every fork.
        if not self._generators.pop(id(_GLOBAL))[1]:
            self._renewals.append(partial(_GLOBAL.setstate, _GLOBAL.getstate()))
        elif _GLOBAL.getstate() != self._global_state:
            raise _drew_from("random")
        self._renewals += [each.seed for each, unseeded in self._generators.values() if unseeded]

    def _check_numpy(self, module: Any) -> None:
        if len(self._numpy_entropy) > 1:
            raise _made_unseeded("numpy")
        # These have no public names before numpy 1.25. `numpy.random.seed(n)` clears the sequence.
        default = module.mtrand._rand._bit_generator
        for entropy in self._numpy_entropy:
            if _next_raw(module.MT19937(entropy)) == _next_raw(default):
                self._renewals.append(module.seed)
            elif getattr(default._seed_seq, "entropy", None) == entropy:
                raise _drew_from("numpy.random")

    def _check_torch(self, torch: Any) -> None:
        default, constant = torch.default_generator, torch.Generator().initial_seed()
        # The collector does not track these, so they are found through what holds them.
        held, kind = gc.get_referents(*gc.get_objects()), torch.Generator
        for generator in [default, *(each for each in held if type(each) is kind)]:
            seed = generator.initial_seed()
            if seed >= _TORCH_MAY_HAVE_CHOSEN and seed not in (self._torch_seed, constant):
                raise _made_unseeded("torch")
        if default.initial_seed() == self._torch_seed:
            unused = torch.Generator().manual_seed(self._torch_seed)
            if unused.get_state().tolist() != default.get_state().tolist():
                raise _drew_from("torch's generator")
            self._renewals.append(default.seed)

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
