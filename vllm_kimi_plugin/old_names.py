"""The one table of released names that have moved. The plugin's own code uses only the new ones."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

_MOVED = {
    "kernels.unpack_exact:encode_scales": "kernels.scales:encode_scales",
    "kernels.unpack_exact:fit_to_tables": "kernels.scales:fit_to_tables",
    "kernels.unpack_fp8:encode_scales": "kernels.scales:store_scales",
}


def moved_from(module_name: str) -> Callable[[str], Any]:
    """Return the `__getattr__` for a module that names have left."""
    package, _, old_module = module_name.partition(".")

    def find(name: str) -> Any:
        if f"{old_module}:{name}" not in _MOVED:
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        new_module, _, new_name = _MOVED[f"{old_module}:{name}"].partition(":")
        return getattr(import_module(f"{package}.{new_module}"), new_name)

    return find
