"""The custom calls into the core, on one device's arrays."""

import ctypes
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from trueattn import _native
from trueattn._arguments import CPU, CUDA, Inputs, Scalars
from trueattn._arrays import Arrays
from trueattn.jax._call import OUTPUTS, TRAINABLE, layout_of, reshaped, result_type

PLATFORMS = ("cpu", "cuda")

_GRADIENTS = ("d_out", "d_lse", *(f"d_{name}" for name in TRAINABLE))


def _register_handlers() -> None:
    library = ctypes.CDLL(_native.__file__)
    for kernel in ("forward", "backward", "dropout_words"):
        cpu, cuda, load = (
            jax.ffi.pycapsule(library[f"trueattn_xla_{kernel}_{handler}"])
            for handler in ("cpu", "cuda", "load")
        )
        stages = {"initialize": load, "execute": cuda}
        jax.ffi.register_ffi_target(f"trueattn_{kernel}", cpu, platform="cpu")
        jax.ffi.register_ffi_target(f"trueattn_{kernel}", stages, platform="CUDA")


_register_handlers()


@dataclass(frozen=True)
class Kernels:
    platform: str
    separate_axes: int

    def run(self, arrays: Arrays, scalars: Scalars, wanted: Collection[str]) -> Arrays:
        """The backward pass if `arrays` holds `d_out`, else the forward pass."""
        avals = {name: jax.typeof(array) for name, array in arrays.items()}
        results = {name: result_type(name, avals, self.separate_axes) for name in wanted}
        size = self._workspace_bytes(avals | results, scalars)
        results["workspace"] = reshaped(avals["q"], (size,), np.uint8)
        attributes = {
            name: np.float64(value) if isinstance(value, float) else np.int64(value)
            for name, value in scalars._asdict().items()
        }
        kernel = "backward" if "d_out" in arrays else "forward"
        made = _custom_call(kernel, arrays, results, attributes)
        return {name: made[name] for name in wanted}

    def _workspace_bytes(self, avals: dict[str, Any], scalars: Scalars) -> int:
        if self.platform == "cpu":
            return self._workspace_bytes_on((CPU, 0), avals, scalars)
        # Lowering is not told which GPU will run the program, so it must suit every model.
        models = {gpu.device_kind: gpu for gpu in reversed(jax.local_devices(backend="cuda"))}
        return max(
            self._workspace_bytes_on((CUDA, gpu.local_hardware_id), avals, scalars)
            for gpu in models.values()
        )

    @staticmethod
    def _workspace_bytes_on(
        device: tuple[int, int], avals: dict[str, Any], scalars: Scalars
    ) -> int:
        layouts = {name: layout_of(name, x, device) for name, x in avals.items()}
        inputs, outputs, gradients = (
            tuple(map(layouts.get, names)) for names in (Inputs._fields, OUTPUTS, _GRADIENTS)
        )
        if "d_out" in avals:
            return _native.attention_backward_workspace(inputs, scalars, outputs, gradients, 0)
        return _native.attention_forward_workspace(inputs, scalars, outputs, 0)


def dropout_words(seeds: Any, origins: Any, heads: int, q_len: int, kv_len: int) -> Arrays:
    batch = np.broadcast_shapes(seeds.shape[:-1], origins.shape[:-1])
    results = {
        name: reshaped(jax.typeof(origins), (*batch, heads, length, 2), np.uint32)
        for name, length in (("q_dropout_words", q_len), ("kv_dropout_words", kv_len))
    }
    operands = {"seeds": seeds, "origins": origins}
    return _custom_call("dropout_words", operands, results, {"mapped_axes": np.int64(len(batch))})


def _custom_call(
    kernel: str, operands: Arrays, results: dict[str, Any], attributes: dict[str, Any]
) -> Arrays:
    call = jax.ffi.ffi_call(f"trueattn_{kernel}", list(results.values()))
    made = call(*operands.values(), names=" ".join([*operands, *results]), **attributes)
    return dict(zip(results, made, strict=True))
