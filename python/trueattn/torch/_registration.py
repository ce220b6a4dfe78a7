"""Defines operators that autograd, `torch.func`, `torch.compile` and `torch.export` all handle.

`torch.library.custom_op` fails under `torch.func.grad` and gives zeros in forward mode, and an
`autograd.Function` around it cannot be compiled if it has a rule for forward mode. So these
operators have an Autograd kernel of their own which, like a built-in operator's, serves one level
of nested transforms and hands the call down to the next.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from trueattn.torch import _private
from trueattn.torch._runtime import exports_to_onnx, readable

Operator = Callable[..., Sequence[Tensor]]

_LIBRARY = torch.library.Library("trueattn", "FRAGMENT")


class OneLevel(_private.SingleLevelFunction):
    """An autograd.Function for an operator's Autograd kernel."""

    apply: Callable[..., Any]

    @staticmethod
    def _compiled_autograd_key(ctx: Any) -> tuple[int]:
        return _private.compiled_autograd_key(ctx)  # type: ignore[no-any-return]


class _Refused(OneLevel):
    @staticmethod
    def forward(ctx: Any, message: str, run: Operator, *arguments: Any) -> tuple[Tensor, ...]:
        ctx.message = message
        return tuple(run(*arguments))

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        raise NotImplementedError(ctx.message)

    jvp = backward


def refusing(message: str) -> Operator:
    """The `autograd` of an operator whose every derivative raises."""

    def record(run: Operator, *groups: Any) -> Sequence[Tensor]:
        tensors = [
            x
            for group in groups
            for x in (group if isinstance(group, tuple) else [group])
            if isinstance(x, Tensor)
        ]
        return _Refused.apply(message, lambda *_: run(*groups), *tensors)  # type: ignore[no-any-return]

    return record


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
    autograd: Operator | None,
    formula: Operator | None = None,
) -> Operator:
    """Defines `torch.ops.trueattn.<name>`, which returns a list of tensors.

    The result, and each function given here, takes the schema's groups. `vmap(size, dims, *groups)`
    gets the mapped axes in groups too, and returns tensors mapped along axis 0.
    `autograd(run, *groups)` records `run(*groups)`. It is None if no input can have a derivative.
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
            assert autograd is not None
            return autograd(_below_autograd(operator), *schema.unflatten(flat))

    def mapped(size: int, in_dims: Any, *flat: Any) -> list[Tensor]:
        for parameter, argument in zip(schema.names, flat, strict=False):
            if isinstance(argument, Tensor):
                readable(parameter, argument)
        dims = schema.unflatten(in_dims, are_dims=True)
        return list(vmap(size, dims, *schema.unflatten(flat)))

    def vmap_rule(info: Any, in_dims: Any, *flat: Any) -> tuple[list[Tensor], list[int]]:
        results = mapped(info.batch_size, in_dims, *flat)
        return results, [0] * len(results)

    device_kernel = _private.disable_compiler(lambda *flat: kernel(*schema.unflatten(flat)))
    _LIBRARY.impl(name, device_kernel, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, lambda *flat: _private.map_legacy_batch(mapped, flat), "Batched")
    if autograd is not None:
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
