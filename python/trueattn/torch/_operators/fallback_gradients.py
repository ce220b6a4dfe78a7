"""The derivatives that the kernels lack and that only the backward pass learns of, for `patch`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trueattn._operands import Inputs, Scalars, primal
from trueattn.torch import _private
from trueattn.torch._operators import formula
from trueattn.torch._registration import FirstOrder

# Is told why PyTorch's operators take over, and may forbid it by raising.
Notify = Callable[[str], None]
SECOND_DERIVATIVE = "a second derivative is asked for"


class Backward(NamedTuple):
    """A backward pass, less its tensors."""

    scalars: Scalars
    wanted: Sequence[str]
    run_kernel: Callable[[], Sequence[Tensor]]
    notify: Notify


def are_needed(d_out: Tensor) -> bool:
    """Whether this backward pass is recorded, or is batched in the way that operators lack."""
    return torch.is_grad_enabled() or _private.is_legacy_batched(d_out)


def gradients(backward: Backward, d_out: Tensor, inputs: Sequence[Any]) -> Sequence[Tensor]:
    """The wanted gradients, in a form that autograd can differentiate again."""
    if not _private.is_legacy_batched(d_out):
        return _Differentiable.apply(backward, d_out, *inputs)  # type: ignore[no-any-return]
    backward.notify("batched gradients are asked for")
    return _by_formula(backward, d_out, _aliases(inputs), create_graph=torch.is_grad_enabled())


@torch.enable_grad()
def _aliases(tensors: Sequence[Any]) -> tuple[Any, ...]:
    """Views, so that each gets a gradient of its own even if two tensors are the same."""
    return tuple(None if tensor is None else tensor.view_as(tensor) for tensor in tensors)


def _by_formula(
    backward: Backward, d_out: Tensor, inputs: Sequence[Any], create_graph: bool
) -> Sequence[Tensor]:
    named: Inputs[Any] = Inputs(*inputs)
    leaves = [getattr(named, primal(name)) for name in backward.wanted]
    with torch.enable_grad(), torch.autocast(d_out.device.type, enabled=False):
        out, _ = formula.attention(named, backward.scalars, fuse=False)
        return torch.autograd.grad(out, leaves, d_out, create_graph=create_graph)


class _Differentiable(torch.autograd.Function):
    """The first derivatives by the kernels, and theirs by the formula."""

    jvp = staticmethod(FirstOrder.jvp)

    @staticmethod
    def forward(ctx: Any, backward: Backward, *tensors: Any) -> tuple[Tensor, ...]:
        ctx.first_order = backward._replace(run_kernel=list)
        ctx.save_for_backward(*tensors)
        return tuple(backward.run_kernel())

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        ctx.first_order.notify(SECOND_DERIVATIVE)
        d_out, *inputs = tensors = _aliases(ctx.saved_tensors)
        _, *needed = ctx.needs_input_grad
        first = _by_formula(ctx.first_order, d_out, inputs, create_graph=True)
        # A first derivative may be a constant, as v's is if nothing else is trained.
        varying = [pair for pair in zip(first, cotangents, strict=True) if pair[0].requires_grad]
        if not varying:
            return (None,) * (1 + len(needed))
        second = iter(
            torch.autograd.grad(
                [gradient for gradient, _ in varying],
                [tensor for tensor, on in zip(tensors, needed, strict=True) if on],
                [cotangent for _, cotangent in varying],
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )
        )
        return None, *[next(second) if on else None for on in needed]
