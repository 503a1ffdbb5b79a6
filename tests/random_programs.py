"""Seeded programs with nested control flow, which print as they go."""

import random

_HEAD = """import contextlib, itertools, sys, traceback
total = 0
class Stop(Exception):
    def __init__(self, *, code):
        super().__init__("stop")
        self.code = code
class Guard:
    def __init__(self, swallows):
        self.swallows = swallows
    def __enter__(self):
        print("enter")
        return self
    def __exit__(self, kind, *_):
        print("exit", kind and kind.__name__)
        return self.swallows
@contextlib.contextmanager
def scope():
    print("open")
    try:
        yield 1
    finally:
        print("close")
def note(value):
    global total
    total = (total * 31 + value) % 1009
    print(value, total, type(sys.exc_info()[1]).__name__)
    return total
"""
_SOURCES = (
    "range(2)",
    "[3, 1, 2][:total % 4]",
    "{5: 1, 2: 2}",
    "{9, 1, 17}",
    "itertools.islice(itertools.count(total), 2)",
    "(k * k for k in (1, 2))",
    "reversed([4, 7])",
)


class _Writer:
    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.lines = []
        self.calls, self.generators = [], []
        self.counters = 0

    def put(self, depth, text):
        self.lines.append("    " * depth + text)

    def test(self):
        return f"(total + x) % {self.chance.randint(2, 3)} == {self.chance.randint(0, 1)}"

    def call(self):
        return self.chance.choice(["note({})", *self.calls[-2:]]).format(self.chance.randint(0, 9))

    def block(self, depth, room, can):
        for _ in range(self.chance.randint(1, 2)):
            if room and self.chance.random() < 0.8:
                self.chance.choice((self.loop, self.loop, self.attempt, self.within, self.branch))(
                    depth, room - 1, can
                )
            else:
                self.simple(depth, can)

    def simple(self, depth, can):
        statement = self.chance.choice(
            [
                f"x += {self.call()}",
                f"total += {self.call()} % 7",
                f"x = max(x % 5, 1 + {self.call()},\n        {self.call()})",
                f"print([{self.call()} for _ in range(2)], f'{{x}}:{{{self.call()}}}')",
                f"x = (lambda y: x + y + {self.call()})(1)",
            ]
        )
        self.put(depth, statement)
        if self.chance.random() < 0.6:
            self.put(depth, f"if {self.test()}:")
            self.put(depth + 1, self.chance.choice(["raise Stop(code=x)", *can, *can]))

    def loop(self, depth, room, can):
        if self.chance.random() < 0.3:
            self.counters += 1
            name = f"n{self.counters}"
            self.put(depth, f"{name} = 0")
            self.put(depth, f"while ({name} := {name} + 1) < 3:")
        else:
            self.put(depth, f"for i in {self.chance.choice([*_SOURCES, *self.generators * 3])}:")
            self.put(depth + 1, "x += i")
        self.block(depth + 1, room, [*can, "break", "continue"])
        if self.chance.random() < 0.4:
            self.put(depth, "else:")
            self.block(depth + 1, room // 2, can)

    def attempt(self, depth, room, can):
        self.put(depth, "try:")
        self.block(depth + 1, room, can)
        clauses = self.chance.choice([(1,), (1, 2), (3,), (1, 3), (1, 2, 3)])
        for clause in clauses:
            self.put(depth, ("except Stop as stop:", "else:", "finally:")[clause - 1])
            self.block(depth + 1, room // 2, [*can, "raise"] if clause == 1 else can)

    def within(self, depth, room, can):
        managers = ("Guard(True)", "Guard(False)", "scope() as x", "contextlib.suppress(Stop)")
        self.put(depth, f"with {self.chance.choice(managers)}:")
        self.block(depth + 1, room, can)

    def branch(self, depth, room, can):
        for head in (f"if {self.test()}:", "else:"):
            self.put(depth, head)
            self.block(depth + 1, room, can)

    def definition(self, number):
        kind = self.chance.choice(("function", "function", "generator", "class"))
        depth = 1 + (kind == "class")
        if kind == "class":
            self.put(0, f"class C{number}:")
            self.put(1, "def __init__(self, x):")
        else:
            self.put(0, f"def f{number}(x, *rest, scale=1):")
        self.put(depth, "global total")
        self.put(depth, "try:")
        exits = {"function": ["return x"], "generator": ["yield x", "yield x"], "class": []}[kind]
        self.block(depth + 1, 2, exits)
        self.put(depth, "except Stop:")
        self.put(depth + 1, "x += 1")
        self.put(
            depth, {"function": "return x", "generator": "yield x", "class": "self.x = x"}[kind]
        )
        if kind == "generator":
            self.generators.append(f"f{number}(1)")
        elif kind == "class":
            self.calls.append(self.chance.choice([f"C{number}({{}}).x", f"C{number}(x={{}}).x"]))
        else:
            shapes = ("({})", "({}, scale=2)", "(*[{}, 1])", "(**dict(x={}))")
            self.calls.append(f"f{number}{self.chance.choice(shapes)}")


def program(seed):
    writer = _Writer(seed)
    for number in range(3):
        writer.definition(number)
    writer.put(0, "x = 0\ntry:")
    writer.block(1, 3, [])
    writer.put(0, "except Stop as error:")
    writer.put(
        1, "print(error.code, [x.lineno for x in traceback.extract_tb(error.__traceback__)])"
    )
    writer.put(0, "print(x, total)")
    return _HEAD + "\n".join(writer.lines) + "\n"
