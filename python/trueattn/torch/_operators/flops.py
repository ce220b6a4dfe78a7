"""Our operators in PyTorch's FLOP counter, which counts matrix products, whatever a mask hides."""

import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch

from trueattn.torch._imports import when_imported

Shape = Sequence[int]


def _products(q: Shape, k: Shape, v: Shape, *, of_q_size: int, of_v_size: int) -> int:
    scores = math.prod(q[:-1]) * k[-3]
    return 2 * scores * (of_q_size * q[-1] + of_v_size * v[-1])


def _forward(q: Shape, k: Shape, v: Shape, *_: object, **__: object) -> int:
    return _products(q, k, v, of_q_size=1, of_v_size=1)


def _backward(q: Shape, k: Shape, v: Shape, *_: object, **__: object) -> int:
    """The scores again and the gradients of q and k; those of the weights and of v."""
    return _products(q, k, v, of_q_size=3, of_v_size=2)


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


def count(name: str) -> None:
    """Registers `trueattn::<name>` and its backward operator, whose first arguments are q, k, v."""
    _register(name, _forward, _backward)


def count_linear() -> None:
    _register("linear", _linear, _linear_backward)
