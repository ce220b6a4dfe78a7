"""The tangent passes as PyTorch operators. `derivatives` gives them their derivatives."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from trueattn._operands import Inputs, Outputs, Scalars, primal
from trueattn.torch._operators import batching, kernels, schemas
from trueattn.torch._operators.kernels import Rows, Saved, gradient_names
from trueattn.torch._registration import Operator, define


def _to_list(outputs: Outputs[Any]) -> list[Tensor]:
    return [x for x in (outputs.out, outputs.lse, outputs.out_residue) if x is not None]


def define_forward(name: str, directions: Sequence[Any], autograd: Operator) -> Operator:
    """Of (inputs, scalars, saved, *directions). It gives t_out, t_lse and any residue."""

    def vmap(
        size: int, dims: Any, inputs: Inputs[Any], scalars: Scalars, saved: Saved, *along: Any
    ) -> Sequence[Tensor]:
        input_dims, _, *other_dims = dims
        spread = batching.moving(input_dims, along, other_dims[1:])
        mapping = batching.Mapping(size, input_dims, inputs, scalars, spread)
        return operator(mapping.inputs, scalars, *map(mapping.of, (saved, *along), other_dims))

    operator = define(
        name,
        schemas.tangent(*directions),
        kernel=lambda *groups: _to_list(kernels.tangent(*groups)),
        fake=lambda inputs, *_: _to_list(kernels.new_tangents(inputs.q, inputs.v)),
        vmap=vmap,
        autograd=autograd,
    )
    return operator


def define_backward(name: str, autograd: Operator) -> Operator:
    """Of (inputs, scalars, rows, direction, wanted). It gives the wanted gradients' tangents."""

    def kernel(
        inputs: Inputs[Any], scalars: Scalars, rows: Rows, along: Any, wanted: Sequence[bool]
    ) -> list[Tensor]:
        return list(kernels.backward(inputs, scalars, rows, gradient_names(wanted), along).values())

    def fake(inputs: Inputs[Any], *others: Any) -> list[Tensor]:
        return list(kernels.new_gradients(inputs, gradient_names(others[-1])).values())

    def vmap(
        size: int,
        dims: Any,
        inputs: Inputs[Any],
        scalars: Scalars,
        rows: Rows,
        along: Any,
        wanted: Sequence[bool],
    ) -> Sequence[Tensor]:
        input_dims, _, row_dims, along_dims, _ = dims
        names = gradient_names(wanted)
        spread = batching.moving(input_dims, [along], [along_dims]) | {*map(primal, names)}
        mapping = batching.Mapping(size, input_dims, inputs, scalars, spread)
        groups = mapping.of(rows, row_dims), mapping.of(along, along_dims)
        return mapping.gradients(names, operator(mapping.inputs, scalars, *groups, wanted))

    operator = define(
        name, schemas.backward_tangent(), kernel=kernel, fake=fake, vmap=vmap, autograd=autograd
    )
    return operator
