"""Exact, repeatable fused attention. Import a front end: `trueattn.torch` or `trueattn.jax`."""

from collections import Counter

# The library loads late, so that it finds PyTorch's OpenMP runtime in place.
__version__: str


def __getattr__(name: str) -> str:
    if name == "__version__":
        from trueattn import _native

        return _native.version()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def call_counts() -> Counter[str]:
    """The forward and backward passes that this process has run, by back end and kernel family.

    The keys are "cpu/attention", "cpu/layers", "cuda/portable", "cuda/hopper" and "cuda/layers";
    a family that has not run is left out. Subtract an earlier result to see what some code ran.
    Tracing counts nothing, and neither does the replay of a CUDA graph.
    """
    from trueattn import _native

    return +Counter(_native.call_counts())
