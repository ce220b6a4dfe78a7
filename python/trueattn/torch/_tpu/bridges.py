"""How each of PyTorch's two TPU packages calls a JAX function."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import torch
from torch import Tensor

from trueattn.torch._registration import needs_gradient
from trueattn.torch._tpu.passes import run_pass


class Torchax:
    """Its tensors hold JAX arrays, which may be traced, so JAX's transformations see the call."""

    def __init__(self, q: Any) -> None:
        self._environment = q._env

    def run(self, tensors: Sequence[Any], request: str) -> list[Tensor]:
        results = run_pass([tensor.jax() for tensor in tensors], request)
        return self._environment.j2t_iso(results)  # type: ignore[no-any-return]

    def autocast_type(self) -> torch.dtype | None:
        return self._environment.param.autocast_dtype  # type: ignore[no-any-return]

    def traced_seed(self, tensors: Sequence[Any]) -> Tensor | None:
        """Two words if JAX traces the call, where a seed from the host would be a constant."""
        if not any(isinstance(tensor.jax(), jax.core.Tracer) for tensor in tensors):
            return None
        if needs_gradient(*tensors) or not isinstance(self._environment.prng_key, jax.core.Tracer):
            raise ValueError(
                "seed is missing, with dropout in a call that JAX traces; expected a seed, or a"
                " traced key in torchax's override_property(prng=...) and JAX's own gradients"
            )
        bits = jax.random.bits(self._environment.get_and_rotate_prng_key(), (2,), "uint32")
        return self._environment.j2t_iso(bits.view("int32"))  # type: ignore[no-any-return]


class TorchTpu:
    """It exports the function for a TPU, and runs that as a PyTorch operator."""

    def __init__(self, q: Tensor) -> None:
        self._device_type = q.device.type

    def run(self, tensors: Sequence[Any], request: str) -> list[Tensor]:
        # Otherwise the exported program would expect 32 bits of an int64 tensor.
        with jax.enable_x64(True):
            return list(_operator()(list(tensors), request))

    def autocast_type(self) -> torch.dtype | None:
        is_on = torch.is_autocast_enabled(self._device_type)
        return torch.get_autocast_dtype(self._device_type) if is_on else None

    def traced_seed(self, tensors: Sequence[Any]) -> None:
        """JAX never traces a call on its tensors."""


@functools.cache
def _operator() -> Any:
    return torch.tpu.pallas.jax_op("trueattn_tpu::run_pass", run_pass)  # type: ignore[attr-defined]


def bridge_for(q: Tensor) -> Torchax | TorchTpu:
    return Torchax(q) if q.device.type == "jax" else TorchTpu(q)
