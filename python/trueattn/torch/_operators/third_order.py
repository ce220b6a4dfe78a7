"""Third derivatives, which the kernels lack. They raise, or under `patch` use the formula."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor

from trueattn._operands import TRAINED, Inputs, Scalars, named
from trueattn.torch import _private
from trueattn.torch._conventions import without_autocast
from trueattn.torch._operators import formula
from trueattn.torch._operators.no_backward import refuse_gradient
from trueattn.torch._registration import OneLevel, needs_gradient

# Is told why PyTorch's operators take over, and may forbid it by raising.
Notify: TypeAlias = Callable[[str], None]

REASON = "a third derivative is asked for"
_REFUSAL = (
    "trueattn's attention has no third derivatives, and its weights no second ones; "
    "PyTorch's has, with SDPBackend.MATH"
)
# Each pass that autograd records keeps this, and sets it again for the passes that it causes.
NOTIFY: contextvars.ContextVar[Notify | None] = contextvars.ContextVar("notify", default=None)


@contextlib.contextmanager
def notifying(notify: Notify | None) -> Iterator[None]:
    token = NOTIFY.set(notify)
    try:
        yield
    finally:
        NOTIFY.reset(token)


def links(
    sources: Sequence[Any], results: Sequence[Tensor], pull_back: Callable[..., Any]
) -> Sequence[Tensor]:
    """Stand-ins for tensors like `results`, whose gradients `pull_back` takes to the `sources`.

    Autograd runs that only if those gradients are asked for. `hvp` differentiates three times, but
    the last time by a cotangent.
    """
    if not (needs_gradient(*sources) or _private.has_tangent(*sources)):
        return ()
    return _Links.apply((results, pull_back), *sources)  # type: ignore[no-any-return]


class _Links(OneLevel):
    @staticmethod
    def forward(ctx: Any, job: Any, *sources: Any) -> tuple[Tensor, ...]:
        results, pull_back = job
        ctx.notify = NOTIFY.get()
        ctx.pull_back = None if ctx.notify is None else pull_back
        ctx.kinds = [None if x is None else (x.dtype, x.shape) for x in sources]
        return tuple(x.new_zeros(()).expand(x.shape) for x in results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.notify is None:
            (refused,) = refuse_gradient(cotangents[0], _REFUSAL)
            found = [kind and refused.to(kind[0]).expand(kind[1]) for kind in ctx.kinds]
        else:
            ctx.notify(REASON)
            found = ctx.pull_back(cotangents)
        _, *needed = ctx.needs_input_grad
        return None, *[x if on else None for x, on in zip(found, needed, strict=True)]

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> NoReturn:
        raise NotImplementedError(_REFUSAL)


def gradients(
    inputs: Inputs[Any],
    scalars: Scalars,
    d_out: Tensor,
    u: Sequence[Any],
    w: Sequence[Any],
    t_d_out: Tensor | None = None,
) -> list[Tensor | None]:
    """Those of w (H(d_out) u + t_d_out J), by the trained inputs, d_out and the absent d_lse."""

    def energy(x: dict[str, Tensor], cotangent: Tensor) -> Tensor:
        return (formula.attention(inputs._replace(**x), scalars, fuse=False)[0] * cotangent).sum()

    def along(function: Callable[..., Any], direction: Sequence[Any], *arguments: Any) -> Any:
        gradient = torch.func.grad(function)(*arguments)
        return sum(
            (gradient[name] * step).sum() for name, step in named(TRAINED, direction).items()
        )

    def slope(x: dict[str, Tensor], cotangent: Tensor) -> Any:
        return along(energy, u, x, cotangent) + (0 if t_d_out is None else energy(x, t_d_out))

    trained = named(TRAINED, [getattr(inputs, name) for name in TRAINED])
    with without_autocast(d_out):
        of_inputs, of_d_out = torch.func.grad(lambda *at: along(slope, w, *at), (0, 1))(
            trained, d_out
        )
    return [*map(of_inputs.get, TRAINED), of_d_out, None]
