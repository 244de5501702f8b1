"""Imports and exercises libraries once, so that every kernel starts with them and shares them."""

import gc
import importlib
import io
import os
import sys
from contextlib import suppress
from importlib.machinery import PathFinder

Origins = dict[str, tuple[str, int] | None]


def preload() -> Origins:
    """Gives where each package came from. Nothing here may start a thread: the caller forks."""
    # Seconds of imports, for a debugger that no client here can reach.
    sys.modules["debugpy"] = None  # type: ignore[assignment]
    importlib.import_module("caisson_guest.interpreter.kernel")
    importlib.import_module("ipykernel.debugger")
    del sys.modules["debugpy"]
    for exercise in (_table, _figure):
        with suppress(ImportError):
            exercise()
    gc.freeze()
    return {
        name: _origin(name)
        for name, module in list(sys.modules.items())
        if "." not in name and "-packages/" in str(getattr(module, "__file__", ""))
    }


def is_current(origins: Origins) -> bool:
    """False once a package has been upgraded, shadowed or removed."""
    importlib.invalidate_caches()
    return all(_origin(name) == origin for name, origin in origins.items())


def _origin(name: str) -> tuple[str, int] | None:
    spec = PathFinder.find_spec(name)
    return (spec.origin, os.stat(spec.origin).st_mtime_ns) if spec and spec.origin else None


def _table() -> None:
    import pandas

    # Imported outside a kernel, pandas has taken its defaults for a terminal.
    pandas.set_option("display.max_columns", 20)
    table = pandas.read_csv(io.StringIO("a,b\nx,1.5\n")).groupby("a").sum()
    table.to_html()
    table.to_string()


def _figure() -> None:
    from matplotlib.figure import Figure

    importlib.import_module("matplotlib.pyplot")
    figure = Figure()
    figure.subplots().plot([0, 1])
    figure.savefig(io.BytesIO(), format="png", bbox_inches="tight")
