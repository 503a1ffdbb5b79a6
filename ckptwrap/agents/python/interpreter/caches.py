"""The content of an lru_cache. A cached function may print or draw random numbers."""

from __future__ import annotations

import functools
import gc
from typing import Any

from ckptwrap.agents.python.interpreter import memory
from ckptwrap.agents.python.interpreter.memory import WORD, word

_NEXT, _KEY, _RESULT = 24, 40, 48  # in a link of the ring that orders a bounded cache


def _probe() -> tuple[int, int, int, int, Any]:
    """Where the two counts, the table and the function lie, and what precedes keywords in a key."""
    wrapper: Any = functools.lru_cache(None)(dict)
    for number in [*range(37), *range(23)]:
        wrapper(key=number)
    table = next(x for x in gc.get_referents(wrapper) if type(x) is dict and len(x) == 37)
    words = [word(id(wrapper) + at).value for at in range(0, type(wrapper).__basicsize__, WORD)]
    hits, misses, place, function = (WORD * words.index(x) for x in (23, 37, id(table), id(dict)))
    return hits, misses, place, function, next(iter(table))[0]


_HITS, _MISSES, _TABLE, _FUNCTION, _KEYWORDS = _probe()


def content(wrapper: Any) -> tuple[Any, ...]:
    """Its function, its calls from the least recently used on, and its counts."""
    hits, misses, limit, size = wrapper.cache_info()
    if limit is None:
        entries = list(memory.peek(id(wrapper) + _TABLE).items())
    else:
        entries, link = [], id(wrapper)
        for _ in range(size):
            link = word(link + _NEXT).value
            entries.append((memory.peek(link + _KEY), memory.peek(link + _RESULT)))
    typed = wrapper.cache_parameters()["typed"]
    calls = [(*_arguments(key, typed), result) for key, result in entries]
    return memory.peek(id(wrapper) + _FUNCTION), calls, hits, misses


def _arguments(key: Any, typed: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if type(key) is not tuple:
        return (key,), {}
    mark = next((index for index, each in enumerate(key) if each is _KEYWORDS), None)
    if mark is None:
        return key[: len(key) // 2 if typed else None], {}
    named = key[mark + 1 :]
    if typed:  # the type of each argument comes last
        named = named[: 2 * (len(named) - mark) // 3]
    return key[:mark], dict(zip(named[::2], named[1::2]))


def refill(wrapper: Any, function: Any, calls: list[Any], hits: int, misses: int) -> None:
    results = (result for _, _, result in calls)
    memory.replace(id(wrapper) + _FUNCTION, lambda *_, **__: next(results))
    for arguments, keywords, _ in calls:
        wrapper(*arguments, **keywords)
    if wrapper.cache_info().currsize != len(calls):
        raise ValueError("an argument of a cached function was changed after the call")
    memory.replace(id(wrapper) + _FUNCTION, function)
    word(id(wrapper) + _HITS).value, word(id(wrapper) + _MISSES).value = hits, misses
