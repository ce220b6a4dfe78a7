"""Defines operators that autograd, `torch.func`, `torch.compile` and `torch.export` all handle.

`torch.library.custom_op` fails under `torch.func.grad` and gives zeros in forward mode, and an
`autograd.Function` around it cannot be compiled if it refuses forward mode. So these operators have
an Autograd kernel of their own which, like a built-in operator's, serves one level of nested
transforms and hands the call down to the next.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NoReturn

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


def needs_gradient(*arguments: object) -> bool:
    if torch.is_grad_enabled():
        for argument in arguments:
            if argument is not None and getattr(argument, "requires_grad", False):
                return True
    return False


class Schema:
    """An operator's parameters, and the groups in which our code sees them.

    A group is a named tuple's type, or the name of one parameter. `released` gives the types of the
    parameters in their order, which exported programs hold and which therefore never changes.
    Parameters that are `added` later come last, each with a type and a default.
    """

    def __init__(
        self,
        groups: Sequence[Any],
        released: Mapping[str, str],
        added: Mapping[str, tuple[str, Any]] | None = None,
    ) -> None:
        added = added or {}
        self.names = [*released, *added]
        self.text = ", ".join(
            [f"{kind} {name}" for name, kind in released.items()]
            + [f"{kind} {name}={default}" for name, (kind, default) in added.items()]
        )
        self._defaults = (None,) * len(released) + tuple(default for _, default in added.values())
        members = [(group,) if isinstance(group, str) else group._fields for group in groups]
        leaves = [name for names in members for name in names]
        assert sorted(leaves) == sorted(self.names), "the groups must hold each parameter once"
        self._types = [None if isinstance(group, str) else group for group in groups]
        self._places = [[self.names.index(name) for name in names] for names in members]
        self._order = [leaves.index(name) for name in self.names]

    def flatten(self, groups: Sequence[Any]) -> list[Any]:
        leaves: list[Any] = []
        for kind, group in zip(self._types, groups, strict=True):
            leaves.extend([group] if kind is None else group)
        return [leaves[at] for at in self._order]

    def unflatten(self, flat: Sequence[Any], *, are_dims: bool = False) -> list[Any]:
        """The dispatcher leaves out trailing defaults. `are_dims` is for vmap's mapped axes."""
        missing = self._defaults[len(flat) :]
        flat = (*flat, *([None] * len(missing) if are_dims else missing))
        return [
            flat[places[0]] if kind is None else kind._make([flat[at] for at in places])
            for kind, places in zip(self._types, self._places, strict=True)
        ]


def _below_autograd(operator: Operator) -> Operator:
    reverse, forward = torch.is_grad_enabled(), _private.is_forward_grad_enabled()

    def run(*groups: Any) -> Sequence[Tensor]:
        with _private.below_autograd():
            if not _private.transforms_are_active():
                return operator(*groups)
            # A Function turns both modes off, but the outer transforms must see this call.
            with torch.set_grad_enabled(reverse), _private.set_forward_grad_enabled(forward):
                return operator(*groups)

    return run


def define(
    name: str,
    schema: Schema,
    *,
    kernel: Operator,
    fake: Operator,
    vmap: Callable[..., Sequence[Tensor]],
    autograd: Operator | Literal["refuse", "none"],
    formula: Operator | None = None,
) -> Operator:
    """Defines `torch.ops.trueattn.<name>`, which returns a list of tensors.

    The result, and each function given here, takes the schema's groups. `vmap(size, dims, *groups)`
    gets the mapped axes in groups too, and returns tensors mapped along axis 0.
    `autograd(run, *groups)` records `run(*groups)`. With "refuse" every derivative raises, and
    "none" is for operators that have no float input.
    `formula` computes the same with PyTorch's operators, for export to ONNX.
    """
    _LIBRARY.define(f"{name}({schema.text}) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,))
    flat_operator: Operator = getattr(torch.ops.trueattn, name).default

    def operator(*groups: Any) -> Sequence[Tensor]:
        return flat_operator(*schema.flatten(groups))

    def autograd_kernel(*flat: Any) -> Sequence[Tensor]:
        if formula is not None and exports_to_onnx():
            return formula(*schema.unflatten(flat))
        with _private.allow_single_level_functions():
            if isinstance(autograd, str):
                return FirstOrder.apply(_below_autograd(flat_operator), *flat)  # type: ignore[no-any-return]
            return autograd(_below_autograd(operator), *schema.unflatten(flat))

    def vmap_rule(info: Any, in_dims: Any, *flat: Any) -> tuple[list[Tensor], list[int]]:
        for parameter, argument in zip(schema.names, flat, strict=False):
            if isinstance(argument, Tensor):
                readable(parameter, argument)
        dims = schema.unflatten(in_dims, are_dims=True)
        results = list(vmap(info.batch_size, dims, *schema.unflatten(flat)))
        return results, [0] * len(results)

    device_kernel = _private.disable_compiler(lambda *flat: kernel(*schema.unflatten(flat)))
    _LIBRARY.impl(name, device_kernel, "CompositeExplicitAutograd")
    if autograd != "none":
        _LIBRARY.impl(name, _private.disable_compiler(autograd_kernel), "Autograd")
    torch.library.register_fake(
        f"trueattn::{name}", lambda *flat: fake(*schema.unflatten(flat)), lib=_LIBRARY
    )
    torch.library.register_vmap(f"trueattn::{name}", vmap_rule, lib=_LIBRARY)

    def call(*groups: Any) -> Sequence[Tensor]:
        # The Autograd kernel serves programs that hold the operator already, but it comes too late
        # for TorchScript's exporter, and inference mode skips it.
        if formula is not None and not torch.compiler.is_dynamo_compiling() and exports_to_onnx():
            return formula(*groups)
        return operator(*groups)

    return call


def mapped_first(tensor: Tensor, dim: int, rank: int) -> Tensor:
    """Moves the mapped axis to the front, and gives `rank` axes behind it by adding ones."""
    tensor = tensor.movedim(dim, 0)
    return tensor[(slice(None),) + (None,) * (rank + 1 - tensor.ndim)]
