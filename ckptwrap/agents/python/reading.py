"""Reads the user's source for what it does to libraries, whose own variables are not saved."""

from __future__ import annotations

import ast
import dis
import os
import re
import sys
from collections.abc import Iterator
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from ckptwrap.agents.python import origins, wishes
from ckptwrap.agents.python.basics import Blocked, Call
from ckptwrap.agents.python.pickler import key_of, look_up

_SETTER = re.compile(r"set|srand|init|config|use$|enable|disable|register|update|.*seed", re.I)
# Their usual settings are saved, or change no result.
_UNDERSTOOD = {
    *("numpy", "scipy", "torch", "pandas", "sklearn", "matplotlib", "pylab", "seaborn", "mpmath"),
    *("tqdm", "numba", "lightning", "pytorch_lightning", "transformers", "ckptwrap", "click"),
}
_NOT_UNDERSTOOD = re.compile(r"torch.set_flush_denormal|resource.setrlimit|mimetypes\.|codecs\.")
_SAVED_ELSEWHERE = re.compile(r"os\.environ|sys\.(path|modules|argv|std)")
_CARRIES_STATE = {"random.Random", "numpy.RandomState", "numpy.Generator", "itertools.count"}
_VOUCH = "If a resume can do without that, or ckptwrap.on_restore repeats it, call"


class Uses(NamedTuple):
    """Dotted names that begin with a module, each with its line."""

    assigned: dict[str, int]
    called: dict[str, int]  # for the effect alone: the result is thrown away
    id_line: int


@cache
def _uses(path: str) -> Uses:
    with open(path, "rb") as file:
        nodes = list(ast.walk(ast.parse(file.read())))
    imported = {}
    for node in nodes:
        if isinstance(node, ast.Import):
            for each in node.names:
                top = each.name.partition(".")[0]
                imported[each.asname or top] = each.name if each.asname else top
        elif isinstance(node, ast.ImportFrom) and not node.level:
            imported |= {x.asname or x.name: f"{node.module}.{x.name}" for x in node.names}

    def dotted(node: ast.AST) -> str:
        if isinstance(node, ast.Attribute):
            return (parent := dotted(node.value)) and f"{parent}.{node.attr}"
        if isinstance(node, ast.Subscript):
            return dotted(node.value).rstrip("[") and dotted(node.value).rstrip("[") + "["
        return imported.get(node.id, "") if isinstance(node, ast.Name) else ""

    uses = Uses({}, {}, 0)
    bound = {x.arg for x in nodes if isinstance(x, ast.arg)}
    bound |= {x.id for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}
    for node in nodes:
        if isinstance(node, (ast.Attribute, ast.Subscript)) and isinstance(node.ctx, ast.Store):
            uses.assigned.setdefault(dotted(node), node.lineno)
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            uses.called.setdefault(dotted(node.value.func), node.lineno)
        elif isinstance(node, ast.Name) and node.id == "id" and "id" not in bound:
            uses = uses._replace(id_line=node.lineno)
    return uses


def _resolve(name: str) -> tuple[str, str] | None:
    """Splits a dotted name into a library's module that is loaded, and the rest."""
    parts = name.split(".")
    for count in range(len(parts) - 1, 0, -1):
        module = sys.modules.get(".".join(parts[:count]))
        if module is not None:
            is_users = origins.is_users(origins.content(module))
            return None if is_users else (".".join(parts[:count]), ".".join(parts[count:]))
    return None


def _value(module: str, path: str) -> Any:
    try:
        return look_up(module, path)
    except Exception:  # the line has not run, or the name meant something else there
        return _value


def library_changes() -> Iterator[tuple[Call, Any]]:
    """Calls that redo what the script has assigned in libraries, each with its value."""
    for module in origins.user_modules().values():
        path = origins.file_of(module)
        if not path.endswith(".py") or not os.path.isfile(path):
            continue
        uses, where = _uses(path), os.path.basename(path)
        if uses.id_line and "id" not in wishes.trusted:
            raise Blocked(
                f"{where} line {uses.id_line} uses id(), which gives other numbers after a resume",
                'If no such number is kept for long, call ckptwrap.assume_safe("id")',
            )
        for name in uses.assigned:
            yield from _assignment(name)
        for name, line in uses.called.items():
            yield from _call(name, f"{where} line {line}")


def _assignment(name: str) -> Iterator[tuple[Call, Any]]:
    name, bracket, _ = name.partition("[")
    place = None if _SAVED_ELSEWHERE.match(name) else _resolve(name)
    if not place or (value := _value(*place)) is _value:
        return
    if not bracket:
        parent, _, last = place[1].rpartition(".")
        yield Call(setattr, Call(look_up, place[0], parent), last, value), value
    elif type(value) in (dict, list, set):
        yield Call(_refill, Call(look_up, *place), value.copy()), None


def _refill(container: Any, content: Any) -> None:
    container.clear()
    (container.extend if type(container) is list else container.update)(content)


def _call(name: str, where: str) -> Iterator[tuple[Call, Any]]:
    owner, _, function = name.rpartition(".")
    package = name.partition(".")[0]
    if not _resolve(name.replace("[", "")) or package in wishes.trusted:
        return
    if refills := list(_assignment(f"{owner}[")):
        yield from refills
    elif _NOT_UNDERSTOOD.match(name) or (
        _SETTER.match(function) and package not in _UNDERSTOOD and not origins.is_standard(package)
    ):
        raise Blocked(
            f"{where} calls {name}(), which may change state inside {package}",
            f'{_VOUCH} ckptwrap.assume_safe("{package}")',
        )


def hidden_state() -> Iterator[Call]:
    """The counters and random generators of libraries that ckptwrap knows nothing about."""
    for name, module in list(sys.modules.items()):
        package, path = name.partition(".")[0], origins.file_of(module)
        if not path or package in _UNDERSTOOD or package in wishes.trusted:
            continue
        if path.endswith(tuple(EXTENSION_SUFFIXES)):
            if not origins.is_library_file(path):
                raise Blocked(
                    f"{name} is compiled, and may keep state of its own",
                    f'{_VOUCH} ckptwrap.assume_safe("{package}")',
                )
        elif package in _imported_by_user() and not origins.is_standard(package):
            yield from () if origins.is_users(origins.content(module)) else _module_state(module)


def _imported_by_user() -> set[str]:
    return _packages_in(len(sys.modules))


@cache
def _packages_in(_: int) -> set[str]:
    values = [x for module in origins.user_modules().values() for x in vars(module).values()]
    names = (x.__name__ if isinstance(x, ModuleType) else type(x).__module__ for x in values)
    owners = (x.__module__ for x in values if isinstance(x, (type, FunctionType)))
    return {str(name).partition(".")[0] for name in (*names, *owners)}


def _module_state(module: ModuleType) -> Iterator[Call]:
    for name, value in list(origins.content(module).items()):
        kind = key_of(type(value))
        if type(value) in (int, float) and name in _rebound(module):
            yield Call(setattr, module, name, value)
        elif kind == "itertools.count":
            yield Call(setattr, module, name, Call(*value.__reduce__()[:1], *value.__reduce__()[1]))
        elif kind in _CARRIES_STATE:
            holder = Call(look_up, module.__name__, name)
            yield Call(_set_random_state, holder, _random_state(value))


def _random_state(generator: Any) -> Any:
    if hasattr(generator, "bit_generator"):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state(False)


def _set_random_state(generator: Any, state: Any) -> None:
    if hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


@cache
def _rebound(module: ModuleType) -> set[str]:
    """The names that a module's functions declare global and assign."""
    members = list(vars(module).values())
    members += [x for kind in members if isinstance(kind, type) for x in vars(kind).values()]
    codes = (
        x.__code__ for x in members if type(x) is FunctionType and x.__globals__ is vars(module)
    )
    store = dis.opmap["STORE_GLOBAL"]
    writers = (code for code in codes if store in code.co_code[::2])
    return {x.argval for code in writers for x in dis.get_instructions(code) if x.opcode == store}
