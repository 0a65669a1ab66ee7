"""A differentiable simulator for neural networks that compute with incoherent light."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from optisim.api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """The package loads at its first use, so that `optisim --help` need not import JAX."""
    spec = find_spec(f"{__name__}.{name}") if name.isidentifier() else None
    if spec and not spec.submodule_search_locations:  # as in `from optisim import devices`, while it is loading
        return import_module(spec.name)
    api = import_module(f"{__name__}.api")
    globals().update({public: getattr(api, public) for public in ("__all__", *api.__all__)})
    if name not in globals():
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return globals()[name]


def __dir__() -> list[str]:
    return __getattr__("__all__")
