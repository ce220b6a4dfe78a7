"""Results that have no gradient, and say so if a backward pass reaches them, compiled or not."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from trueattn.torch import _private
from trueattn.torch._registration import Schema, define, needs_gradient, refusing


def _raise(gradient: Tensor, message: str) -> NoReturn:
    raise NotImplementedError(message)


# A compiler traces the backward pass even if none will run, so only this operator's kernel raises.
refuse_gradient = define(
    "refuse_gradient",
    Schema(["gradient", "message"], {"gradient": "Tensor", "message": "str"}),
    kernel=_raise,
    fake=lambda gradient, _: [gradient.new_empty(())],
    vmap=lambda size, dims, gradient, message: _raise(gradient, message),
    autograd=refusing("a gradient that is refused has no derivative"),
)


class _NoBackward(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(message: str, result: Tensor, source: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.message = inputs[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
        return None, None, refuse_gradient(gradient, ctx.message)[0].float()


def without_backward(message: str, results: list[Tensor], sources: list[Any]) -> list[Tensor]:
    """`results` were computed from `sources` under `no_grad`, so autograd would count them as 0."""
    # vmap hides `requires_grad`.
    is_hidden = torch.is_grad_enabled() and _private.transforms_are_active()
    links = [
        x[None][:0].sum().float()
        for x in sources
        if x is not None and (is_hidden or needs_gradient(x))
    ]
    if not links:
        return results
    source = torch.stack(links).sum()
    return [_NoBackward.apply(message, result, source) for result in results]
