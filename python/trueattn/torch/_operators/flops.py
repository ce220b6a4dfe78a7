"""Our operators in PyTorch's FLOP counter, which counts matrix products, whatever a mask hides."""

import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch

from trueattn.torch._imports import when_imported

Shape = Sequence[int]


def _attention(names: Sequence[str], *, of_q_size: int, of_v_size: int) -> Callable[..., int]:
    """Packed sequences count as if all had the mean length."""

    def formula(*shapes: Any, **_: object) -> int:
        given, (q, k, v) = dict(zip(names, shapes, strict=False)), shapes[:3]
        scores = math.prod(q[:-1]) * k[-3]
        if given.get("page_table") is not None:
            scores *= given["page_table"][-1]
        elif given.get("q_starts") is not None:
            scores //= max(given["q_starts"][-1] - 1, 1)
        return 2 * scores * (of_q_size * q[-1] + of_v_size * v[-1])  # type: ignore[no-any-return]

    return formula


def _linear(x: Shape, weight: Shape, *_: object, **__: object) -> int:
    return 2 * math.prod(x) * weight[0]


def _linear_backward(x: Shape, weight: Shape, *others: Any, **__: object) -> int:
    wants_input, wants_weight, _ = others[-1]
    return _linear(x, weight) * (int(wants_input) + int(wants_weight))


def _register(name: str, forward: Callable[..., int], backward: Callable[..., int]) -> None:
    def register(counter: ModuleType) -> None:
        counter.register_flop_formula(getattr(torch.ops.trueattn, name))(forward)
        counter.register_flop_formula(getattr(torch.ops.trueattn, f"{name}_backward"))(backward)

    when_imported("torch.utils.flop_counter", register)


def count_attention(forward_names: Sequence[str], backward_names: Sequence[str]) -> None:
    """Given the names of the two operators' parameters."""
    # Backward: the scores again and the gradients of q and k; those of the weights and of v.
    _register(
        "attention",
        _attention(forward_names, of_q_size=1, of_v_size=1),
        _attention(backward_names, of_q_size=3, of_v_size=2),
    )


def count_linear() -> None:
    _register("linear", _linear, _linear_backward)
