"""Checks a drop-in's tensors before PyTorch's operators, which check no storage, read them."""

from typing import Any

from torch import Tensor

from trueattn.compat._values import unwrap
from trueattn.torch._conventions import check_rank
from trueattn.torch._runtime import is_dtensor, readable


def check_tensor(name: str, tensor: Any, axes: str, lowest: int, highest: int | None) -> None:
    check_rank(name, tensor, axes, lowest, highest)
    readable(name, tensor.to_local() if is_dtensor(tensor) else tensor)


def read_numbers(name: str, value: Any) -> Any:
    """The Python numbers in a tensor or an array, or in a sequence of them."""
    if isinstance(value, (tuple, list)):
        return tuple(read_numbers(name, item) for item in value)
    if isinstance(value, Tensor):
        if value.is_meta:
            raise ValueError(f"{name} is on meta; expected a number, or a tensor that holds one")
        readable(name, value)
    return unwrap(value)
