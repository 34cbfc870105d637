"""A value behaves in an actor as it does in its sender."""

import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import pickle
import types

import cloudpickle
import pytest
from actor_kit import LONG
from hypothesis import given, settings
from hypothesis import strategies as st


class Model:
    def forward(self):
        return "original"


def patched(value):
    def forward(self):
        return "patched", value

    model = Model()
    model.forward = types.MethodType(forward, model)
    return model


def local_instance(value):
    class Local:
        __slots__ = ("held",)
        # Not `value` itself: a class that comes home keeps its own attributes, and shares none.
        shared = observe(value)

        @property
        def forward(self):
            return lambda: (self.held, self.shared)

    instance = Local()
    instance.held = value
    return instance


def cyclic(value):
    loop = [value]
    loop.append(loop)
    return loop


WRAPPERS = [
    patched,
    local_instance,
    cyclic,
    lambda value: [value, value],
    lambda value: lambda: value,
    lambda value: functools.partial(lambda held: held, value),
    lambda value: collections.OrderedDict(a=value),
    lambda value: collections.deque([value], 3),
    lambda value: collections.namedtuple("Pair", "a b")(value, 1),
    lambda value: dataclasses.make_dataclass("Record", ["field"])(value),
    lambda value: types.SimpleNamespace(field=value),
    lambda value: types.MappingProxyType({"key": value}),
    lambda value: KeyError(value),
]
LEAVES = st.one_of(
    st.none(),
    st.integers(),
    st.floats(),
    st.text(max_size=5),
    st.binary(max_size=5).map(bytearray),
    st.frozensets(st.integers(0, 5), max_size=2),
    st.sampled_from([fractions.Fraction(1, 3), decimal.Decimal("1.10"), datetime.date.min, ...]),
    st.builds(lambda: enum.Enum("Colour", "RED GREEN").GREEN),
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(st.sampled_from(WRAPPERS), inner).map(lambda pair: pair[0](pair[1]))
    ),
    max_leaves=6,
)


def observe(value, seen=None):
    """All that a program can learn of a value, with what it shares, as plain data."""
    seen = {} if seen is None else seen
    if isinstance(value, list):
        if id(value) in seen:
            return "again", seen[id(value)][0]
        seen[id(value)] = len(seen), value
    if hasattr(value, "forward"):
        parts = [value.forward()]
    elif callable(value):
        parts = [value()]
    elif isinstance(value, (dict, types.MappingProxyType)):
        parts = value.items()
    elif isinstance(value, (list, tuple, collections.deque)):
        parts = value
    elif hasattr(value, "field") or isinstance(value, KeyError):
        parts = getattr(value, "args", None) or [value.field]
    else:
        return repr(value)
    return type(value).__name__, [observe(part, seen) for part in parts]


def test_random_values_arrive_as_cloudpickle_would_give_them(proc, spawn):
    worker = spawn(proc)

    @settings(max_examples=150)
    @given(VALUES)
    def check(value):
        expected = observe(value)
        assert worker.run.call_one(observe, value).get(LONG) == expected
        assert observe(worker.echo.call_one(value).get(LONG)) == expected
        assert observe(pickle.loads(cloudpickle.dumps(value))) == expected

    check()


def test_a_script_has_one_set_of_globals_in_each_proc(programs):
    out, _ = programs.run("""
        DEVICE, SEEN, RATE = "cpu", [], 1
        def setup():
            global DEVICE
            DEVICE = f"cuda:{current_rank().rank}"
        def remember(x, memory=[]):
            memory.append(x)
            return len(memory)
        class Tally(Worker):
            sum = 0
            @endpoint
            def take(self, x):
                SEEN.append(x)
                Tally.sum += x * RATE
                return DEVICE, list(SEEN), Tally.sum
        procs = this_host().spawn_procs({"gpus": 2}, bootstrap=setup)
        both = procs.spawn("a", Tally)
        zero, one = both.slice(gpus=0), both.slice(gpus=1)
        one.take.call_one(5).get()
        procs.spawn("b", Tally).initialized.get()
        print(one.take.call_one(7).get())
        # What one proc has changed does not spread with the code that it passes on.
        one.run.call_one(lambda: zero.echo.call_one(Tally).get()).get()
        print(zero.take.call_one(1).get(), Tally.sum, SEEN, DEVICE)
        # What the script has changed arrives with the next code that uses it.
        RATE, Tally.sum = 10, 100
        print(one.run.call_one(lambda: (RATE, Tally.sum, SEEN)).get())
        print([one.run.call_one(remember, x).get() for x in "abc"])
        print(one.echo.call_one(setup).get() is setup)
        for i in range(3):
            print(one.run.call_one(lambda: i).get(), end="")
    """)
    assert out.splitlines() == [
        "('cuda:1', [5, 7], 12)",
        "('cuda:0', [1], 1) 0 [] cpu",
        "(10, 100, [5, 7])",
        "[1, 2, 3]",
        "True",
        "012",
    ]


def test_a_local_class_is_not_rewound_by_its_instances(proc, spawn):
    class Sample:
        made = 0

    def make(like):
        type(like).made += 1
        return type(like).made

    worker = spawn(proc)
    assert [worker.run.call_one(make, Sample()).get(LONG) for _ in range(3)] == [1, 2, 3]


def test_a_scripts_classes_can_be_pickled_in_a_proc_and_reach_its_children(programs):
    client = programs.start(
        """
        import multiprocessing, pickle
        from concurrent.futures import ProcessPoolExecutor
        print("the script runs", flush=True)
        class Config:
            rate = 3
        def double(config):
            return Config() if config is None else 2 * config.rate
        def work():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                doubled, made = pool.map(double, [Config(), None])
            return doubled, type(made) is Config, pickle.dumps(Config())
        worker = this_host().spawn_procs().spawn("worker", Worker)
        doubled, is_same, pickled = worker.run.call_one(work).get()
        print(doubled, is_same, type(pickle.loads(pickled)) is Config)
        """,
        file="script.py",
    )
    assert client.communicate(timeout=LONG) == ("the script runs\n6 True True\n", "")


DEFINITIONS = """
    import abc, collections, contextlib, dataclasses, enum, functools, typing
    T = typing.TypeVar("T")
    class Step(typing.NamedTuple):
        reward: float
        done: bool = False
        def scaled(self): return 2 * self.reward
    class Longer(Step):
        __slots__ = ()
    class Options(typing.TypedDict, total=False):
        rate: float
    @typing.runtime_checkable
    class Scorer(typing.Protocol):
        def scaled(self): ...
    class Box(typing.Generic[T]):
        __slots__ = ("item", "__weakref__")
        def __init__(self, item): self.item = item
    @dataclasses.dataclass(frozen=True, slots=True, order=True)
    class Sample:
        tokens: tuple = (1, 2)
        notes: list = dataclasses.field(default_factory=list)
    class Mode(enum.IntFlag):
        TRAIN, EVAL = 1, 2
    class Role(str, enum.Enum):
        USER = "user"
        def shout(self): return self.value.upper()
    class Counted(type):
        def __call__(cls, *args): return super().__call__(*args), cls.__name__
    class Made(metaclass=Counted):
        pass
    class Environment(abc.ABC):
        @abc.abstractmethod
        def step(self): ...
        @classmethod
        def name(cls): return cls.__name__
        @staticmethod
        def version(): return 1
    class Grid(Environment):
        def step(self): return super().name()
        @functools.cached_property
        def cells(self): return []
        @functools.cache
        def cost(self): return object()
    class Rows(collections.defaultdict):
        pass
    class Refusal(Exception):
        pass
    @functools.lru_cache(maxsize=7)
    def fibonacci(n): return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
    @contextlib.contextmanager
    def managed(): yield "inside"
    def entered():
        with managed() as value: return value
    CASES = [
        (lambda step: (step, step.scaled(), type(step) is Step, Step(1)._asdict()), Step(2.0)),
        (lambda step: (step._replace(done=True), isinstance(step, Scorer)), Longer(1.0)),
        (lambda options: (Options(rate=1) == options, Options.__total__), Options(rate=1)),
        (lambda box: (box.item, hasattr(box, "__dict__"), Box[int](4).item), Box(3)),
        (lambda s: (dataclasses.asdict(s), s == Sample(), s < Sample((2,))), Sample()),
        (lambda mode: (mode | Mode.EVAL, mode is Mode.TRAIN), Mode.TRAIN),
        (lambda role: (role.shout(), role == "user", Role("user") is role), Role.USER),
        (lambda _: Made()[1], None),
        (lambda grid: (grid.step(), grid.version(), Environment.__abstractmethods__), Grid()),
        (lambda grid: (grid.cells is grid.cells, grid.cost() is grid.cost()), Grid()),
        (lambda rows: (type(rows) is Rows, rows["new"]), Rows(list)),
        (lambda error: isinstance(error, Refusal) and error.args, Refusal("no")),
        (lambda n: (fibonacci(n), fibonacci.cache_info().maxsize), 60),
        (lambda _: entered(), None),
    ]
"""


def test_a_scripts_definitions_of_every_kind_behave_in_a_proc_as_at_home(programs):
    source = """
    worker = this_host().spawn_procs().spawn("worker", Worker)
    for observe, value in CASES * 2:
        returned = worker.echo.call_one(value).get()
        assert worker.run.call_one(observe, value).get() == observe(returned) == observe(value)
    print(worker.run.call_one(lambda: fibonacci.cache_info().misses).get())
    """
    assert programs.run(DEFINITIONS + source) == ("61\n", "")


def test_globals_share_their_objects_in_whatever_order_they_arrive(programs):
    out, _ = programs.run("""
        import collections, itertools, types
        class Weight:
            __slots__ = ("value",)
        weight = Weight()
        weight.value = 0
        model = types.SimpleNamespace(layers={"first": [weight]})
        Group = collections.namedtuple("Group", "weights rate")
        optimiser = {"groups": (Group({weight}, 1), [weight]), "state": {weight: "moments"}}
        def step():
            [one], [other] = optimiser["groups"][0].weights, optimiser["groups"][1]
            assert one is other and optimiser["state"][one]
            one.value += optimiser["groups"][0].rate
        def scale(): model.layers["first"][0].value *= 10
        def shift(): weight.value += 2
        def read(): return model.layers["first"][0].value
        def run(*calls): return [worker.run.call_one(call).get() for call in calls][-1]
        for order in itertools.permutations([step, scale, shift]):
            worker = this_host().spawn_procs().spawn("worker", Worker)
            print(run(*order, read), end=" ")
        # A change to one global keeps what the proc did to the other.
        optimiser["groups"] = Group({weight}, 100), [weight]
        print(run(step, read), end=" ")
        # A change to what they share reaches both, whichever of them brings it.
        worker.run.call_one(lambda: setattr(os, "step", step)).get()
        weight.value = 1000
        print(run(read, lambda: os.step(), read), run(shift, step, read))
    """)
    assert out == "12 30 3 3 30 21 121 1100 1202\n"


@pytest.mark.torch
def test_a_global_optimiser_trains_the_global_model_that_came_earlier(programs):
    out, _ = programs.run("""
        import torch
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        optimiser = torch.optim.SGD(model.parameters(), lr=1.0)
        def weight(): return model.weight.item()
        def train():
            optimiser.zero_grad()
            model(torch.ones(1)).backward()
            optimiser.step()
        worker = this_host().spawn_procs().spawn("worker", Worker)
        print([worker.run.call_one(call).get() for call in (weight, train, train, weight)])
    """)
    assert out == "[0.0, None, None, -2.0]\n"
