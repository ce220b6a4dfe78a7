"""What follows from the operand table. Arrays go by the C ABI's field names."""

from collections.abc import Collection, Container, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from trueattn._arrays import Arrays
from trueattn._operand_table import FIELDS as FIELDS
from trueattn._operand_table import INPUTS as INPUTS
from trueattn._operand_table import OUTPUTS as OUTPUTS
from trueattn._operand_table import Inputs as Inputs
from trueattn._operand_table import Op as Op
from trueattn._operand_table import Outputs as Outputs
from trueattn._operand_table import Scalars as Scalars
from trueattn._operand_table import Tangents as Tangents

Group = TypeVar("Group", bound=tuple[Any, ...])


def inputs_where(column: str, *values: str) -> tuple[str, ...]:
    return tuple(name for name, spec in INPUTS.items() if getattr(spec, column) in values)


# Those that a caller gives, as opposed to the dropout words and what functions capture.
ARGUMENTS = inputs_where("presence", "required", "optional")
REQUIRED = inputs_where("presence", "required")
LAYOUT = inputs_where("role", "layout")
TABLES = ("real_tables", "integer_tables", "bool_tables")
COUNTS = inputs_where("ring", "query_count", "key_count")
TRAINED = inputs_where("derivative", "trained")
REFUSED = inputs_where("derivative", "refused")
COTANGENTS = tuple(f"d_{name}" for name, spec in OUTPUTS.items() if spec.derivative == "trained")
GRADIENTS = tuple(f"d_{name}" for name in TRAINED)
TANGENTS = tuple(f"t_{name}" for name in TRAINED)
# A second derivative in forward mode has two directions. This stands before the second's names.
SECOND = "second_"

_AXES = {name: spec.axes for name, spec in INPUTS.items()}
_AXES |= {name: spec.axes for name, spec in OUTPUTS.items()}


def primal(name: str) -> str:
    """The array of which this is a gradient or a tangent, or else the array itself."""
    return name.removeprefix(SECOND).removeprefix("t_").removeprefix("d_")


def directions_of(names: Collection[str]) -> list[str]:
    """The prefix of each direction of which these names hold a tangent."""
    return [x for x in ("", SECOND) if any(name.startswith(f"{x}t_") for name in names)]


class Form(NamedTuple):
    """How a call's tokens are laid out."""

    packed: bool = False
    paged: bool = False

    @property
    def packs_keys(self) -> bool:
        return self.packed and not self.paged


PADDED = Form()


def form_of(given: Container[str]) -> Form:
    return Form("q_starts" in given, "page_table" in given)


def form_of_inputs(inputs: Inputs[Any]) -> Form:
    return Form(inputs.q_starts is not None, inputs.page_table is not None)


def refuse_gradients(wanted: Iterable[str], form: Form, remedy: str = "detach it") -> None:
    for name in wanted:
        if name in REFUSED:
            raise NotImplementedError(f"{name} has no gradient; {remedy}")
        if form.paged and name in ("k", "v"):
            raise NotImplementedError(f"{name} is paged, so it has no gradient; {remedy}")


def is_packed(name: str, form: Form) -> bool:
    """Whether the array holds the tokens of all sequences on one axis."""
    axes = _AXES[primal(name)]
    return (form.packed and "T" in axes) or (form.packs_keys and "S" in axes)


def axes_of(name: str, form: Form = PADDED) -> str:
    """A letter for each axis after q's batch axes.

    T: queries, S: keys, H: heads, G: key heads, N: sequences, Y and Z: pages and their slots,
    R, I and F: the elements of the functions' tables.
    """
    axes = _AXES[primal(name)].upper()
    if form.paged and primal(name) in ("k", "v"):
        return axes.replace("S", "YZ")
    return "N" + axes if form.packed and axes != "M" and not is_packed(name, form) else axes


def key_count(k: Sequence[Any], page_table: Any) -> Any:
    """S, given k's shape."""
    return k[-3] if page_table is None else k[-3] * page_table.shape[-1]


def may_broadcast(name: str, axis: str) -> bool:
    return axis.lower() in _AXES[primal(name)]


def axis_from_end(name: str, axis: str) -> int:
    """A negative index."""
    return axes_of(name).index(axis) - len(axes_of(name))


def named(names: Iterable[str], values: Iterable[Any]) -> Arrays:
    """Leaves out those that are None."""
    return {name: value for name, value in zip(names, values, strict=True) if value is not None}


def pick(names: Iterable[str], arrays: Arrays) -> tuple[Any, ...]:
    """The reverse of `named`."""
    return tuple([arrays.get(name) for name in names])


def replaced(group: Group, **changes: Any) -> Group:
    """`_replace` for traced code, whose result PyTorch 2.10 cannot carry over a graph break."""
    return type(group)(**dict(zip(group._fields, group, strict=True)) | changes)  # type: ignore[attr-defined]


def output_shape(name: str, q: Sequence[Any], v: Sequence[Any]) -> tuple[Any, ...]:
    """Given the shapes of q and v."""
    sizes = {"T": q[-3], "H": q[-2], "E": v[-1], "2": 2}
    return (*q[:-3], *[sizes[axis] for axis in axes_of(name)])


def saved_outputs(q: Any) -> tuple[str, ...]:
    """What the backward pass needs from the forward pass."""
    return ("out", "out_residue", "row_stats") if q.dtype.itemsize == 2 else ("out", "row_stats")
