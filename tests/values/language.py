import abc, argparse, array, collections, dataclasses, decimal, enum, fractions, functools, io, itertools, random, re, threading, typing, weakref

T = typing.TypeVar("T")


def define():
    class Colour(enum.Enum):
        RED = 1
        GREEN = 2

    class Bits(enum.IntFlag):
        A = 1
        B = 2

    class Shape(abc.ABC):
        kinds = []

        def __init_subclass__(cls, *, tag):
            Shape.kinds.append(tag)

        @abc.abstractmethod
        def area(self): ...

    class Square(Shape, tag="square"):
        __slots__ = ("side", "__weakref__") if not hasattr(Shape, "__weakref__") else ("side",)
        made = 0

        def __init__(self, side):
            super().__init__()
            self.side = side
            Square.made += 1

        def area(self):
            return self.side**2

        @property
        def twice(self):
            return 2 * self.side

        @functools.cached_property
        def noise(self):
            return random.random()

        @classmethod
        def unit(cls):
            return cls(1)

    @dataclasses.dataclass(frozen=True, order=True)
    class Point(typing.Generic[T]):
        x: int
        tags: tuple = dataclasses.field(default_factory=tuple)

    class Node:
        def __init__(self, name):
            self.name, self.links, self.cache = name, set(), {}

        def __hash__(self):
            return hash(self.name)

        def __getstate__(self):
            return {"name": self.name}

    class Settings(dict):
        def __init__(self):
            self.__dict__ = self

    class Proxy:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

    class Pair(typing.NamedTuple):
        a: int
        b: int = 2

    def counter():
        count = 0

        def bump():
            nonlocal count
            count += 1

        return bump, lambda: count

    return Colour, Bits, Shape, Square, Point, Node, Settings, Proxy, Pair, counter()


@functools.lru_cache(maxsize=2)
def drawn(key, scale=1):
    return random.random() * scale


@functools.singledispatch
def describe(value):
    return "thing"




def linked(a, b):
    a.links.add(b)
    b.links.add(a)
    return a


random.seed(5)
decimal.getcontext().prec = 5
describe.register(int, lambda value: "int")
Colour, Bits, Shape, Square, Point, Node, Settings, Proxy, Pair, (bump, read) = define()
square, node, settings = Square.unit(), linked(Node(1), Node(2)), Settings()
arguments = argparse.Namespace(n=0)
alias, keys, everything = vars(arguments), settings.keys(), globals()
table, ordered = dict.fromkeys("abc", 0), collections.OrderedDict(a=1, b=2, c=3)
items, backwards = iter(table.items()), reversed(ordered.values())
members = {64 * k for k in range(9)} | {"x", "y", 1.5}
members -= {0, 128}
stock = collections.defaultdict(lambda: [0]), collections.Counter(), collections.deque(maxlen=2)
text, own, reference = io.StringIO(), random.Random(2), weakref.ref(square)
lock, proxy, numbers = threading.RLock(), Proxy([1]), array.array("d")
pairs = itertools.chain(itertools.product("ab", repeat=2), zip(itertools.count(), "cd"))
flip, pick, found = functools.partial(sorted, reverse=True), random.choice, re.compile("a+")
for step in {3, 11, 19}:
    with lock:
        bump(), members.add(step * 64), settings.update({f"k{step}": step}), text.write(str(step))
        table["c"] += step; ordered["a"] += 1; alias["n"] += 1; everything["extra"] = step
    node.cache[step] = own.gauss(0, 1); stock[0][1][0] += 1; stock[2].append(step); numbers.append(step)
    print(read(), members.pop(), list(members), list(keys), settings.k3 if "k3" in settings else 0, next(items), next(backwards), arguments.n, extra)
    print(drawn(step % 2), drawn(1, scale=step), drawn.cache_info(), square.noise, square.twice, Square.made, Shape.kinds, isinstance(square, Shape), reference() is square)
    print(Colour(1), Colour["GREEN"] is Colour.GREEN, list(Colour), repr(Bits.A | Bits.B), dataclasses.asdict(Point(step)), Point(1) < Point(2), Pair(1)._replace(a=4))
    print(node.cache, [each.name for each in node.links], stock[0][1], stock[2], text.getvalue(), proxy.count(1), next(pairs), pick("abcdef"), flip([1, 2]), numbers)
    print(decimal.Decimal(1) / 3, describe(1), describe(""), found.match("aab").end(), fractions.Fraction(step, 3))
