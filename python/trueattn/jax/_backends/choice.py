"""Which back end runs a call."""

from contextlib import AbstractContextManager
from typing import Literal, TypeAlias, get_args

import jax

from trueattn.jax._backends.native import NativeBackend
from trueattn.jax._backends.protocol import Backend
from trueattn.jax._backends.xla import XlaBackend

Name: TypeAlias = Literal["auto", "native", "pallas", "xla"]

NATIVE_PLATFORMS = ("cpu", "cuda")
# `jit` keeps programs apart by this.
_CHOSEN = jax.make_user_context("auto")


def use_backend(name: Name) -> AbstractContextManager[None]:
    """A context manager that sets the back end of the calls traced inside it, and their gradients.

    Args:
        name: "native" is the CPU and CUDA kernels. "pallas" is the TPU kernels, which are
            interpreted on other platforms. "xla" is plain XLA operations, which run anywhere and
            suit `jax.export`. "auto", the default, chooses by the platform when lowering.
    """
    if not isinstance(name, str) or name not in get_args(Name):
        raise ValueError(f"name is {name!r}; expected one of {get_args(Name)}")
    return _CHOSEN(name)  # type: ignore[no-any-return]


def chosen_name() -> Name:
    return _CHOSEN.value  # type: ignore[no-any-return]


def backend_for(name: str, platform: str | None, is_exported: bool) -> Backend:
    """A `platform` of None is any that has no kernels of its own."""
    if name in ("auto", "native") and platform in NATIVE_PLATFORMS:
        return NativeBackend(platform, is_exported)
    if name == "native":
        raise NotImplementedError(
            'the back end is "native", which runs on CPUs and CUDA only; expected "auto" here'
        )
    if name == "pallas" or (name == "auto" and platform == "tpu"):
        # Importing Pallas takes a while.
        from trueattn.jax._backends.pallas.backend import PallasBackend

        return PallasBackend(interpret=platform != "tpu", falls_back=name == "auto")
    return XlaBackend()
