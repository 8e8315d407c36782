"""The built-in model families. Each module here lists its own as FAMILIES."""

import importlib
import pkgutil

from pinfer_tune.plugin import Family, hookimpl


@hookimpl
def pinfer_tune_families() -> list[Family]:
    names = [f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__)]
    return [family for name in names for family in importlib.import_module(name).FAMILIES]
