"""Matplotlib: its parameters, and the figures that pyplot holds."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from ckptwrap.agents.python.basics import Call, Reduction
from ckptwrap.agents.python.pickler import Pickler, reduces

_matplotlib: Any = sys.modules["matplotlib"]


@reduces("matplotlib.CallbackRegistry")
def _callbacks(_: Pickler, registry: Any) -> Reduction:
    """Its own pickling drops those that tie a colour bar to its image."""
    if "button_press_event" in (registry._signals or ()):  # the canvas makes its own anew
        return NotImplemented
    twin: Any = object.__new__(type(registry))
    every = {number for each in registry.callbacks.values() for number in each}
    vars(twin).update(vars(registry), _pickled_cids=every)
    return object.__new__, (type(registry),), twin.__getstate__()


@reduces("matplotlib.Colormap", may_be_shared=False)
def _colour_map(*_: Any) -> Reduction:
    """By value, as a script may have changed one of Matplotlib's own."""
    return NotImplemented


def early_settings() -> Iterator[Call]:
    """A figure that is loaded needs the backend."""
    original = dict(dict.items(_matplotlib.rcParamsOrig))
    changed = {
        k: v for k, v in dict.items(_matplotlib.rcParams) if repr(v) != repr(original.get(k))
    }
    if isinstance(backend := dict.get(_matplotlib.rcParams, "backend"), str):
        yield Call(_matplotlib.use, backend)
    changed.pop("backend", None)
    yield Call(dict.update, _matplotlib.rcParams, changed)


def settings() -> Iterator[Call]:
    if "matplotlib.pyplot" in sys.modules:
        managers = _matplotlib._pylab_helpers.Gcf.figs
        yield Call(_set_figures, [(n, each.canvas.figure) for n, each in managers.items()])


def _set_figures(figures: list[tuple[int, Any]]) -> None:
    """Loading has opened them, but under other numbers and in another order."""
    managers = _matplotlib._pylab_helpers.Gcf.figs
    managers.clear()
    for number, figure in figures:
        managers[number] = figure.canvas.manager
        managers[number].num = number
        setattr(figure, "_number" if "_number" in vars(figure) else "number", number)
