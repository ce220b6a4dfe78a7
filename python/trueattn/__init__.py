"""Exact, repeatable fused attention. Import a front: `trueattn.torch` or `trueattn.jax`."""

__version__: str


def __getattr__(name: str) -> str:
    # The library loads late, so that it finds PyTorch's OpenMP runtime in place.
    if name == "__version__":
        from trueattn import _native

        return _native.version()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
