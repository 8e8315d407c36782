"""The built-in model families. Each module here lists its own as FAMILIES.

A module whose name starts with an underscore holds what several of them share.
"""

import importlib
import pkgutil

from pinfer_tune.plugin import Family, hookimpl


@hookimpl
def pinfer_tune_families() -> list[Family]:
    modules = (module.name for module in pkgutil.iter_modules(__path__))
    names = [f"{__name__}.{name}" for name in modules if not name.startswith("_")]
    return [family for name in names for family in importlib.import_module(name).FAMILIES]
