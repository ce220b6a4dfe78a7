"""How autograd differentiates each of attention's passes, by means of the others.

With J the Jacobian of the outputs, and H(c) the Hessian of their product with a cotangent c:

    the backward pass gives c J,              its tangent H(c) u,
    the forward pass's tangent gives J u,     and the second tangent the derivative of that along w.

A pass counts what the forward pass saved as a function of the inputs, so that gets no gradient.
"""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad

from trueattn._operands import (
    INPUTS,
    REFUSED,
    REQUIRED,
    TANGENTS,
    TRAINED,
    Inputs,
    Scalars,
    Tangents,
    form_of_inputs,
    named,
    refuse_gradients,
)
from trueattn.torch import _private, _shortcut
from trueattn.torch._operators import tangents, third_order
from trueattn.torch._operators.kernels import Rows, Saved, gradient_names
from trueattn.torch._operators.schemas import SecondTangents
from trueattn.torch._registration import OneLevel, Operator
from trueattn.torch._runtime import is_plain, profiled, snapshot

# One for each trained input, or for the output and the LSE. None stands for zeros.
Vector: TypeAlias = Sequence[Any]

_FLOATS = TRAINED + REFUSED
_COUNT = len(TRAINED)
pick_floats = operator.attrgetter(*_FLOATS)
_pick_trained = operator.attrgetter(*TRAINED)
_pick_tangents = operator.attrgetter(*TANGENTS)
_pick_optional = operator.attrgetter(*[name for name in INPUTS if name not in REQUIRED])
_TRAINED_AT = [Inputs._fields.index(name) for name in TRAINED]
_NO_GRADIENTS = (None,) * len(REFUSED)
_ZEROS = (None,) * _COUNT


def _has_any(vector: Vector) -> bool:
    return any(x is not None for x in vector)


def _scattered(results: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    given = iter(results)
    return [next(given) if on else None for on in wanted]


def _added(first: Vector, second: Vector) -> list[Tensor | None]:
    return [
        y if x is None else x if y is None else x + y for x, y in zip(first, second, strict=True)
    ]


class _Point(NamedTuple):
    """Where the derivatives are taken."""

    inputs: Inputs[Any]
    scalars: Scalars
    saved: Saved

    def rows(self, d_out: Tensor | None, d_lse: Tensor | None) -> Rows:
        out = self.saved.out
        return Rows(
            out.new_zeros(()).expand(out.shape) if d_out is None else d_out, d_lse, *self.saved
        )

    def direction(self, u: Vector) -> Tangents[Any]:
        """u, together with J u."""
        along: Tangents[Any] = Tangents(**named(TANGENTS, u))
        if not _has_any(u):
            return along
        refuse_gradients(named(TRAINED, u), form_of_inputs(self.inputs))
        return _with_results(along, _tangent(*self, along))

    def pull_back(self, c: Vector, wanted: Sequence[bool]) -> Vector:
        """c J"""
        from trueattn.torch._operators.attention import ONE_DEVICE  # It imports this module.

        if not (any(wanted) and _has_any(c)):
            return _ZEROS
        return _scattered(
            ONE_DEVICE.backward(self.inputs, self.scalars, (), self.rows(*c), wanted), wanted
        )

    def hessian(
        self, c: Vector, u: Tangents[Any], wanted: Sequence[bool], t_c: Vector = (None, None)
    ) -> Vector:
        """H(c) u + t_c J"""
        if u.t_out is None or not (any(wanted) and _has_any(c)):
            return self.pull_back(t_c, wanted)
        along = u._replace(t_d_out=t_c[0], t_d_lse=t_c[1])
        return _scattered(
            _backward_tangent(self.inputs, self.scalars, self.rows(*c), along, wanted), wanted
        )

    def curvature(self, u: Tangents[Any], w: Tangents[Any]) -> Vector:
        if u.t_out is None or w.t_out is None:
            return None, None
        return _second_tangent(*self, u, SecondTangents(*w))[:2]


def _with_results(along: Tangents[Any], results: Sequence[Tensor]) -> Tangents[Any]:
    return along._replace(**dict(zip(("t_out", "t_lse", "t_out_residue"), results, strict=False)))


def _save(
    ctx: Any, inputs: Inputs[Any], scalars: Scalars, saved: Sequence[Any], *others: Any
) -> None:
    for tensor in _pick_optional(inputs):
        if tensor is not None and tensor.is_inference():
            inputs = Inputs._make(map(_savable, INPUTS, inputs))
            break
    ctx.scalars, ctx.notify = scalars, third_order.NOTIFY.get()
    ctx.save_for_backward(*inputs, *saved, *others)
    if _private.may_have_tangents():
        ctx.save_for_forward(*inputs, *saved, *others)
    ctx.set_materialize_grads(False)


def _savable(name: str, tensor: Tensor | None) -> Tensor | None:
    """Autograd saves nothing that was made in inference mode, as a cached mask may have been."""
    if tensor is None or name in REQUIRED or tensor.requires_grad or not tensor.is_inference():
        return tensor
    return snapshot(name, tensor)


@contextlib.contextmanager
def _restored(ctx: Any, tensors: Sequence[Any]) -> Iterator[tuple[_Point, Sequence[Any]]]:
    """Gives the point, and the other tensors that were saved."""
    count = len(INPUTS)
    with third_order.notifying(ctx.notify):
        yield (
            _Point(Inputs._make(tensors[:count]), ctx.scalars, Saved(*tensors[count : count + 3])),
            tensors[count + 3 :],
        )


@contextlib.contextmanager
def _in_forward_mode(ctx: Any) -> Iterator[tuple[_Point, Sequence[Any]]]:
    """A Function's `jvp` runs with forward mode off, so an outer `jvp` would silently get zeros."""
    with _private.set_forward_grad_enabled(True):
        primals = [
            None if x is None else forward_ad.unpack_dual(x, level=0).primal
            for x in ctx.saved_tensors
        ]
        with _restored(ctx, primals) as restored:
            yield restored


class Forward(OneLevel):
    """Autograd spends host time on each argument, so only the float inputs are separate ones."""

    @staticmethod
    def forward(ctx: Any, call: Any, *floats: Any) -> Any:
        compute, ctx.operators, inputs, scalars, ctx.settings = call
        outputs = compute()
        _save(ctx, inputs, scalars, (outputs.out, outputs.row_stats, outputs.out_residue))
        return (outputs.out,) if outputs.lse is None else (outputs.out, outputs.lse)

    @staticmethod
    def backward(ctx: Any, d_out: Any, d_lse: Any = None) -> tuple[Tensor | None, ...]:
        _, *needed = ctx.needs_input_grad
        tensors, wanted, operators = ctx.saved_tensors, needed[:_COUNT], ctx.operators
        if not (torch.compiler.is_compiling() or ctx.settings or any(needed[_COUNT:])):
            trained = [
                tensors[at] if on else None for at, on in zip(_TRAINED_AT, wanted, strict=True)
            ]
            results = _shortcut.differentiate(tensors, ctx.scalars, (d_out, d_lse), trained)
            if results is not None:
                return None, *results, *_NO_GRADIENTS
        with _restored(ctx, tensors) as (point, _):
            inputs, scalars, rows = point.inputs, point.scalars, point.rows(d_out, d_lse)
            refuse_gradients(itertools.compress(_FLOATS, needed), form_of_inputs(inputs))
            if is_plain(*rows, *inputs) and not torch.is_grad_enabled():
                kernel = profiled(operators.backward_name, operators.run_backward, inputs)
                gradients: Vector = kernel(
                    inputs, scalars, rows, gradient_names(wanted), *ctx.settings
                ).values()
            else:
                gradients = operators.backward(inputs, scalars, ctx.settings, rows, wanted)
        return None, *_scattered(gradients, needed)

    @staticmethod
    def jvp(ctx: Any, _: None, *floats: Any) -> Vector:
        if ctx.operators.refusal is not None:
            raise NotImplementedError(ctx.operators.refusal)
        with _in_forward_mode(ctx) as (point, _others):
            refuse_gradients(named(_FLOATS, floats), form_of_inputs(point.inputs))
            u = point.direction(floats[:_COUNT])
        return u.t_out, u.t_lse


class _Backward(OneLevel):
    """Of the trained inputs, d_out and d_lse."""

    @staticmethod
    def forward(ctx: Any, call: Any, *_: Any) -> tuple[Tensor, ...]:
        compute, inputs, scalars, rows, wanted = call
        ctx.wanted = _padded(wanted)
        _save(ctx, inputs, scalars, rows[2:], *rows[:2])
        return tuple(compute())

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Vector:
        _, *wanted, by_d_out, by_d_lse = ctx.needs_input_grad
        with _restored(ctx, ctx.saved_tensors) as (point, c):
            u = point.direction(_scattered(cotangents, ctx.wanted))
            of_inputs = point.hessian(c, u, wanted)
        return None, *of_inputs, u.t_out if by_d_out else None, u.t_lse if by_d_lse else None

    @staticmethod
    def jvp(ctx: Any, _: None, *moved: Any) -> Vector:
        with _in_forward_mode(ctx) as (point, c):
            results = point.hessian(c, point.direction(moved[:_COUNT]), ctx.wanted, moved[_COUNT:])
        return tuple(itertools.compress(results, ctx.wanted))


def _padded(wanted: Sequence[bool]) -> list[bool]:
    return [*wanted, *[False] * (_COUNT - len(wanted))]


def record_backward(
    compute: Callable[[], Any],
    inputs: Inputs[Any],
    scalars: Scalars,
    rows: Rows,
    wanted: Sequence[bool],
) -> Sequence[Tensor]:
    call = (compute, inputs, scalars, rows, wanted)
    return _Backward.apply(call, *_pick_trained(inputs), rows.d_out, rows.d_lse)  # type: ignore[no-any-return]


def _with_constant_residue(ctx: Any, results: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """A forward tangent's results. `ctx.residues` has what `jvp` returns for any residue."""
    ctx.mark_non_differentiable(*results[2:])
    ctx.residues = (None,) * len(results[2:])
    return results


class _Tangent(OneLevel):
    """Of the trained inputs and their tangents."""

    @staticmethod
    def forward(ctx: Any, call: Any, *_: Any) -> tuple[Tensor, ...]:
        run, *groups, along = call
        results = tuple(run(*groups, along))
        _save(ctx, *groups, *_with_results(along, results))
        return _with_constant_residue(ctx, results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Vector:
        c, (_, *needed) = cotangents[:2], ctx.needs_input_grad
        with _restored(ctx, ctx.saved_tensors) as (point, u):
            return (
                None,
                *point.hessian(c, Tangents(*u), needed[:_COUNT]),
                *point.pull_back(c, needed[_COUNT:]),
            )

    @staticmethod
    def jvp(ctx: Any, _: None, *moved: Any) -> Vector:
        with _in_forward_mode(ctx) as (point, u):
            w, of_u = point.direction(moved[:_COUNT]), point.direction(moved[_COUNT:])
            return *_added(
                point.curvature(Tangents(*u), w), (of_u.t_out, of_u.t_lse)
            ), *ctx.residues


def _record_tangent(
    run: Operator, inputs: Inputs[Any], scalars: Scalars, saved: Saved, along: Tangents[Any]
) -> Sequence[Tensor]:
    call = (run, inputs, scalars, saved, along)
    return _Tangent.apply(call, *_pick_trained(inputs), *_pick_tangents(along))  # type: ignore[no-any-return]


class _BackwardTangent(OneLevel):
    """Of the inputs' tangents, t_d_out, t_d_lse, and the links of `third_order`."""

    @staticmethod
    def forward(ctx: Any, call: Any, *_: Any) -> tuple[Tensor, ...]:
        run, inputs, scalars, rows, along, ctx.wanted = call
        _save(ctx, inputs, scalars, rows[2:], *rows[:2])
        return tuple(run(inputs, scalars, rows, along, ctx.wanted))

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Vector:
        _, *needed = ctx.needs_input_grad
        with _restored(ctx, ctx.saved_tensors) as (point, c):
            w = point.direction(_scattered(cotangents, ctx.wanted))
            others = zip((w.t_out, w.t_lse, *cotangents), needed[_COUNT:], strict=False)
            return (
                None,
                *point.hessian(c, w, needed[:_COUNT]),
                *[x if on else None for x, on in others],
            )

    @staticmethod
    def jvp(ctx: Any, _: None, *moved: Any) -> Vector:
        with _in_forward_mode(ctx) as (point, c):
            results = point.hessian(
                c, point.direction(moved[:_COUNT]), ctx.wanted, moved[_COUNT : _COUNT + 2]
            )
        return tuple(itertools.compress(results, ctx.wanted))


def _record_backward_tangent(
    run: Operator,
    inputs: Inputs[Any],
    scalars: Scalars,
    rows: Rows,
    along: Tangents[Any],
    wanted: Sequence[bool],
) -> Sequence[Tensor]:
    u, trained = _pick_tangents(along), _pick_trained(inputs)

    def pull_back(cotangents: Vector) -> Vector:
        return third_order.gradients(
            inputs, scalars, rows.d_out, u, _scattered(cotangents, wanted), along.t_d_out
        )

    links = third_order.links(
        [*trained, rows.d_out, rows.d_lse], list(itertools.compress(trained, wanted)), pull_back
    )
    call = (run, inputs, scalars, rows, along, wanted)
    return _BackwardTangent.apply(call, *u, along.t_d_out, along.t_d_lse, *links)  # type: ignore[no-any-return]


class _SecondTangent(OneLevel):
    """Of the inputs' tangents along each direction, and the links of `third_order`."""

    @staticmethod
    def forward(ctx: Any, call: Any, *_: Any) -> tuple[Tensor, ...]:
        run, inputs, scalars, saved, u, w = call
        _save(ctx, inputs, scalars, saved, *u, *w)
        results = tuple(run(inputs, scalars, saved, u, w))
        return _with_constant_residue(ctx, results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Vector:
        c, (_, *needed) = cotangents[:2], ctx.needs_input_grad
        with _restored(ctx, ctx.saved_tensors) as (point, both):
            u, w = _directions(both)
            of_links = [x if on else None for x, on in zip(c, needed[2 * _COUNT :], strict=False)]
            return (
                None,
                *point.hessian(c, w, needed[:_COUNT]),
                *point.hessian(c, u, needed[_COUNT : 2 * _COUNT]),
                *of_links,
            )

    @staticmethod
    def jvp(ctx: Any, _: None, *moved: Any) -> Vector:
        with _in_forward_mode(ctx) as (point, both):
            u, w = _directions(both)
            t_u, t_w = point.direction(moved[:_COUNT]), point.direction(moved[_COUNT : 2 * _COUNT])
            return *_added(point.curvature(t_u, w), point.curvature(u, t_w)), *ctx.residues


def _directions(both: Sequence[Any]) -> tuple[Tangents[Any], Tangents[Any]]:
    return Tangents(*both[: len(both) // 2]), Tangents(*both[len(both) // 2 :])


def _record_second_tangent(
    run: Operator,
    inputs: Inputs[Any],
    scalars: Scalars,
    saved: Saved,
    first: Tangents[Any],
    second: Any,
) -> Sequence[Tensor]:
    u, w = _pick_tangents(first), _pick_tangents(Tangents(*second))

    def pull_back(cotangents: Vector) -> Vector:
        return third_order.gradients(inputs, scalars, cotangents[0], u, w)[:_COUNT]

    like: Vector = (first.t_out, first.t_lse)
    links = third_order.links(_pick_trained(inputs), like, pull_back)
    return _SecondTangent.apply((run, inputs, scalars, saved, first, second), *u, *w, *links)  # type: ignore[no-any-return]


_tangent = tangents.define_forward("attention_tangent", [Tangents], _record_tangent)
_second_tangent = tangents.define_forward(
    "attention_second_tangent", [Tangents, SecondTangents], _record_second_tangent
)
_backward_tangent = tangents.define_backward("attention_backward_tangent", _record_backward_tangent)
