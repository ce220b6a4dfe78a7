"""The back end of custom calls into the core, on the CPU and on CUDA."""

import ctypes
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from trueattn import _native
from trueattn._arguments import CPU, CUDA, NAN_FOR_BAD_INDICES
from trueattn._arrays import Arrays
from trueattn._operands import (
    COTANGENTS,
    GRADIENTS,
    INPUTS,
    OUTPUTS,
    PADDED,
    SECOND,
    TANGENTS,
    Scalars,
    Tangents,
    directions_of,
    form_of,
    named,
    pick,
    primal,
)
from trueattn.jax._call import layout_of, reshaped, result_type

_REALS = ("scale", "softcap", "dropout", "constants")
# Before the names of the forward tangent's results, in its custom call.
_RESULT = "result_"
_HOW_TO_EXPORT = "To export, trace inside trueattn.jax.use_backend('xla')"


def _register_handlers() -> None:
    library = ctypes.CDLL(_native.__file__)
    for kernel in ("forward", "backward", "tangent", "backward_tangent", "dropout_words"):
        cpu, cuda, load = (
            jax.ffi.pycapsule(library[f"trueattn_xla_{kernel}_{handler}"])
            for handler in ("cpu", "cuda", "load")
        )
        stages = {"initialize": load, "execute": cuda}
        jax.ffi.register_ffi_target(f"trueattn_{kernel}", cpu, platform="cpu")
        jax.ffi.register_ffi_target(f"trueattn_{kernel}", stages, platform="CUDA")


_register_handlers()


@dataclass(frozen=True)
class NativeBackend:
    platform: str
    is_exported: bool = False

    def forward(self, inputs: Arrays, scalars: Scalars, results: Mapping[str, Any]) -> Arrays:
        return self._run("forward", inputs, scalars, results)

    def backward(self, arrays: Arrays, scalars: Scalars, results: Mapping[str, Any]) -> Arrays:
        return self._run("backward", arrays, scalars, results)

    def tangent(self, arrays: Arrays, scalars: Scalars, results: Mapping[str, Any]) -> Arrays:
        point = {name: x for name, x in arrays.items() if name == primal(name)}

        def of_outputs(directions: Arrays) -> Arrays:
            """Always all of them, so that XLA can merge equal calls."""
            avals = {name: jax.typeof(point[name]) for name in ("q", "v")}
            names = ["out", "lse", *{"out_residue"} & point.keys()]
            types = {_RESULT + name: result_type(name, avals, 0) for name in names}
            made = self._run("tangent", point | directions, scalars, types)
            return {f"t_{name}": made[_RESULT + name] for name in names}

        def along(prefix: str) -> Arrays:
            return of_outputs(named(TANGENTS, pick([prefix + x for x in TANGENTS], arrays)))

        made = along("")
        if "d_out" in arrays:
            return self._run("backward_tangent", arrays | made, scalars, results)
        if SECOND in directions_of(arrays):
            made = of_outputs(
                arrays | {"t_lse": made["t_lse"], f"{SECOND}t_lse": along(SECOND)["t_lse"]}
            )
        return {name: made[name] for name in results}

    def dropout_words(
        self, seeds: Any, origins: Any, heads: int, q_len: int, kv_len: int, starts: Arrays
    ) -> Arrays:
        packs = [(*x.shape[:-1], x.shape[-1] - 1) for x in starts.values()]
        batch = np.broadcast_shapes(seeds.shape[:-1], origins.shape[:-1], *packs)
        results = {
            f"{side}_dropout_words": reshaped(
                jax.typeof(origins),
                (*(batch[:-1] if f"{side}_starts" in starts else batch), heads, length, 2),
                np.uint32,
            )
            for side, length in (("q", q_len), ("kv", kv_len))
        }
        operands = {"seeds": seeds, "origins": origins, **starts}
        return _custom_call(
            "dropout_words", operands, results, {"mapped_axes": np.int64(len(batch))}
        )

    def _run(
        self, kernel: str, arrays: Arrays, scalars: Scalars, results: Mapping[str, Any]
    ) -> Arrays:
        avals = {name: jax.typeof(array) for name, array in arrays.items()}
        for name, aval in avals.items():
            if any(map(jax.export.is_symbolic_dim, aval.shape)):
                raise TypeError(
                    f"{name} has shape {aval.shape}; expected sizes that are not symbolic."
                    f" {_HOW_TO_EXPORT}"
                )
        if form_of(arrays) != PADDED:
            scalars = scalars._replace(flags=scalars.flags | NAN_FOR_BAD_INDICES)
        size = self._workspace_bytes({**avals, **results}, scalars)
        workspace = reshaped(avals["q"], (size,), np.uint8)
        attributes = {
            name: np.asarray(value, float if name in _REALS else np.int64)[()]
            for name, value in scalars._asdict().items()
            if value != ()
        }
        # JAX refuses to export a custom call, unless told otherwise, and quotes its scope.
        with jax.named_scope(_HOW_TO_EXPORT) if self.is_exported else nullcontext():
            made = _custom_call(kernel, arrays, {**results, "workspace": workspace}, attributes)
        return {name: made[name] for name in results}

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
        layouts = {name: layout_of(x, device) for name, x in avals.items()}
        inputs, outputs = pick(INPUTS, layouts), pick(OUTPUTS, layouts)
        along = tuple(
            pick([prefix + x for x in Tangents._fields], layouts) for prefix in directions_of(avals)
        )
        if "d_out" in avals:
            gradients = pick(COTANGENTS + GRADIENTS, layouts)
            return _native.attention_backward_workspace(
                inputs, scalars, outputs, gradients, along, 0
            )
        if along:
            results = pick([_RESULT + name for name in OUTPUTS], layouts)
            return _native.attention_tangent_workspace(inputs, scalars, outputs, along, results, 0)
        return _native.attention_forward_workspace(inputs, scalars, outputs, 0)


def _custom_call(
    kernel: str, operands: Arrays, results: dict[str, Any], attributes: dict[str, Any]
) -> Arrays:
    call = jax.ffi.ffi_call(f"trueattn_{kernel}", list(results.values()))
    made = call(*operands.values(), names=" ".join([*operands, *results]), **attributes)
    return dict(zip(results, made, strict=True))
