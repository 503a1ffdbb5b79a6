"""pandas: which tables share memory, and its options."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from ckptwrap.agents.python.basics import Call, Reduction
from ckptwrap.agents.python.pickler import Pickler, reduces
from ckptwrap.agents.python.values.instances import its_own

_pandas: Any = sys.modules["pandas"]


def _trackers(table: Any) -> list[Any]:
    if isinstance(table, _pandas.Index):
        return [vars(table).get("_references")]
    return [getattr(block, "refs", None) for block in table._mgr.blocks]


@reduces("pandas.NDFrame", "pandas.Index")
def _table(pickler: Pickler, table: Any) -> Reduction:
    """Tables that share memory until one is written to must know of each other again."""
    groups = [
        each and pickler.once(("sharers", id(each)), each, lambda: Call(list))
        for each in _trackers(table)
    ]
    if any(groups):
        pickler.later.append(Call(_join, table, groups))
    return its_own(pickler, table)


def _join(table: Any, groups: list[Any]) -> None:
    is_index = isinstance(table, _pandas.Index)
    for index, (own, group) in enumerate(zip(_trackers(table), groups)):
        if group is None or own is None:
            continue
        group.append(own)
        if group[0] is not own and is_index:
            table._references = group[0]
            group[0].add_index_reference(table)
        elif group[0] is not own:
            table._mgr.blocks[index].refs = group[0]
            group[0].add_reference(table._mgr.blocks[index])


def settings() -> Iterator[Call]:
    for name, option in _pandas._config.config._registered_options.items():
        value = _pandas.get_option(name)
        if value is not option.defval and value != option.defval:
            yield Call(_pandas.set_option, name, value)
