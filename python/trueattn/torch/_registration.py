"""Defines operators that autograd, `torch.func`, `torch.compile` and `torch.export` all handle.

`torch.library.custom_op` fails under `torch.func.grad` and gives zeros in forward mode, and an
`autograd.Function` around it cannot be compiled if it refuses forward mode. So these operators have
an Autograd kernel of their own which, like a built-in operator's, serves one level of nested
transforms and hands the call down to the next.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from trueattn.torch import _private
from trueattn.torch._runtime import exports_to_onnx, readable

Operator = Callable[..., Sequence[Tensor]]

_LIBRARY = torch.library.Library("trueattn", "FRAGMENT")
_WAY_OUT = (
    "Use PyTorch's own function for the forward call: for attention, outside "
    "trueattn.torch.patch() and under sdpa_kernel(SDPBackend.MATH)"
)


class FirstOrder(_private.SingleLevelFunction):
    """Calls `run(*arguments)`. Every derivative raises, until a subclass gives `backward`."""

    apply: Callable[..., Any]

    @staticmethod
    def forward(ctx: Any, run: Operator, *arguments: Any) -> tuple[Tensor, ...]:
        return tuple(run(*arguments))

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise NotImplementedError(
            "trueattn has no second derivatives, and a gradient that it computed is being "
            f"differentiated. {_WAY_OUT}"
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise NotImplementedError(
            "trueattn has no forward-mode derivatives, and an input or a cotangent has a tangent. "
            f"{_WAY_OUT}"
        )

    @staticmethod
    def _compiled_autograd_key(ctx: Any) -> tuple[int]:
        return _private.compiled_autograd_key(ctx)  # type: ignore[no-any-return]

    @classmethod
    def record(cls, run: Operator, *arguments: Any) -> tuple[Tensor, ...]:
        """Runs the call, and records it for the current level of transforms alone."""
        return cls.apply(run, *arguments)  # type: ignore[no-any-return]


def needs_gradient(*arguments: object) -> bool:
    if torch.is_grad_enabled():
        for argument in arguments:
            if argument is not None and getattr(argument, "requires_grad", False):
                return True
    return False


def _below_autograd(operator: Operator) -> Operator:
    reverse, forward = torch.is_grad_enabled(), _private.is_forward_grad_enabled()

    def run(*arguments: Any) -> Sequence[Tensor]:
        with _private.below_autograd():
            if not _private.transforms_are_active():
                return operator(*arguments)
            # A Function turns both modes off, but the outer transforms must see this call.
            with torch.set_grad_enabled(reverse), _private.set_forward_grad_enabled(forward):
                return operator(*arguments)

    return run


def define(
    name: str,
    parameters: str,
    *,
    kernel: Operator,
    fake: Operator,
    vmap: Callable[..., Sequence[Tensor]],
    autograd: Operator | None,
    formula: Operator | None = None,
) -> Operator:
    """Defines `torch.ops.trueattn.<name>`, which returns a list of tensors.

    `vmap(size, in_dims, *arguments)` returns them mapped along axis 0. `autograd(run, *arguments)`
    records `run(*arguments)`, usually by `FirstOrder.record`; it is None if no input is a float.
    `formula(*arguments)` computes the same with PyTorch's operators, for export to ONNX.
    """
    _LIBRARY.define(f"{name}({parameters}) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,))
    operator: Operator = getattr(torch.ops.trueattn, name).default
    names = [parameter.split()[1] for parameter in parameters.split(",")]

    def autograd_kernel(*arguments: Any) -> Sequence[Tensor]:
        assert autograd is not None
        if formula is not None and exports_to_onnx():
            return formula(*arguments)
        with _private.allow_single_level_functions():
            return autograd(_below_autograd(operator), *arguments)

    def vmap_rule(info: Any, in_dims: Any, *arguments: Any) -> tuple[list[Tensor], list[int]]:
        for parameter, argument in zip(names, arguments, strict=True):
            if isinstance(argument, Tensor):
                readable(parameter, argument)
        results = list(vmap(info.batch_size, in_dims, *arguments))
        return results, [0] * len(results)

    device_kernel = _private.disable_compiler(lambda *arguments: kernel(*arguments))
    _LIBRARY.impl(name, device_kernel, "CompositeExplicitAutograd")
    if autograd is not None:
        _LIBRARY.impl(name, _private.disable_compiler(autograd_kernel), "Autograd")
    torch.library.register_fake(f"trueattn::{name}", fake, lib=_LIBRARY)
    torch.library.register_vmap(f"trueattn::{name}", vmap_rule, lib=_LIBRARY)

    def call(*arguments: Any) -> Sequence[Tensor]:
        # The Autograd kernel serves programs that hold the operator already, but it comes too late
        # for TorchScript's exporter, and inference mode skips it.
        if formula is not None and not torch.compiler.is_dynamo_compiling() and exports_to_onnx():
            return formula(*arguments)
        return operator(*arguments)

    return call


def mapped_first(tensor: Tensor, dim: int, rank: int) -> Tensor:
    """Moves the mapped axis to the front, and gives `rank` axes behind it by adding ones."""
    tensor = tensor.movedim(dim, 0)
    return tensor[(slice(None),) + (None,) * (rank + 1 - tensor.ndim)]
