"""A run on many hosts. Ray does membership, transport and the placement of processes."""

from importlib.util import find_spec

from envfarm.errors import InputError


def require_ray() -> None:
    """Call this before importing a module of this package that imports Ray."""
    if missing := [name for name in ("ray", "fsspec", "zstandard") if find_spec(name) is None]:
        raise InputError(f"cluster: needs {missing[0]}; in the checkout, pip install '.[cluster]'")
