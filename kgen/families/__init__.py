"""The built-in families. Each subpackage lists its own in `FAMILIES`."""

import functools
import importlib
import pkgutil
from typing import Any

from kgen.errors import unknown
from kgen.family import Family
from kgen.fields import normalize


@functools.cache
def built_in() -> dict[str, Family[Any]]:
    packages = (
        importlib.import_module(f"{__name__}.{module.name}")
        for module in pkgutil.iter_modules(__path__)
    )
    return {family.name: family for package in packages for family in package.FAMILIES}


def find(name: object) -> Family[Any]:
    if normalize(name) not in built_in():
        raise unknown("family", name, built_in())
    return built_in()[normalize(name)]
