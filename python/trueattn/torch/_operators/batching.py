"""The vmap rules' way with attention's tensors: the mapped axis becomes one more batch axis."""

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from trueattn._operands import INPUTS, OUTPUTS, Inputs, Scalars, axes_of, form_of_inputs, primal
from trueattn.torch._functions.tracing import entry_numbers
from trueattn.torch._registration import mapped_first


class Mapping:
    """Inputs without the mapped axis broadcast, but for q and those in `spread`."""

    def __init__(
        self,
        size: int,
        dims: Inputs[Any],
        inputs: Inputs[Any],
        scalars: Scalars,
        spread: Collection[str] = (),
    ) -> None:
        self._size, self._dims, self._given = size, dims, inputs
        self._spread = {"q", *spread, *OUTPUTS}
        self._batch_axes = inputs.q.ndim - (dims.q is not None) - len(axes_of("q"))
        self.inputs: Inputs[Any] = self.of(_numbered(inputs, scalars, dims), dims)

    def of(self, group: Any, dims: Any) -> Any:
        """A named tuple of tensors."""
        return group._make(map(self._mapped, group._fields, group, dims))

    def gradients(self, names: Sequence[str], tensors: Sequence[Tensor]) -> list[Tensor]:
        """Without the axes that their inputs were given."""
        ranks = [
            getattr(self._given, x).ndim - (getattr(self._dims, x) is not None)
            for x in map(primal, names)
        ]
        return [x.flatten(0, x.ndim - 1 - rank) for x, rank in zip(tensors, ranks, strict=True)]

    def _mapped(self, name: str, tensor: Tensor | None, dim: int | None) -> Tensor | None:
        if tensor is None or (dim is None and primal(name) not in self._spread):
            return tensor
        if dim is None:  # With stride 0, at no cost.
            tensor, dim = tensor.expand(self._size, *tensor.shape), 0
        return mapped_first(
            tensor, dim, self._batch_axes + len(axes_of(name, form_of_inputs(self._given)))
        )


def moving(dims: Inputs[Any], directions: Sequence[Any], their_dims: Sequence[Any]) -> set[str]:
    """The inputs to spread, so that each keeps the shape of its tangents, as autograd expects."""
    return {
        primal(name)
        for group, group_dims in zip(directions, their_dims, strict=True)
        for name, tangent, dim in zip(group._fields, group, group_dims, strict=True)
        if tangent is not None
        and primal(name) in INPUTS
        and (dim, getattr(dims, primal(name))) != (None, None)
    }


def _numbered(inputs: Inputs[Any], scalars: Scalars, dims: Inputs[Any]) -> Inputs[Any]:
    """A function's `b` does not count the mapped axis."""
    if not scalars.expressions or inputs.entry_numbers is not None:
        return inputs

    def shape(name: str) -> list[int]:
        sizes = enumerate(getattr(inputs, name).shape)
        return [size for dim, size in sizes if dim != getattr(dims, name)]

    sequences = [] if inputs.q_starts is None else [shape("q_starts")[-1] - 1]
    numbers = entry_numbers(shape("q")[:-3] + sequences, inputs.q.device)
    return inputs._replace(entry_numbers=numbers)
