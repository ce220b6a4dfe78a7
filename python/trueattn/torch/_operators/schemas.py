"""The attention operators' parameters. Exported programs hold them, so the released ones stay."""

import collections
from collections.abc import Mapping
from typing import Any, cast

from trueattn._operands import FIELDS, INPUTS, SECOND, Inputs, Scalars, Tangents
from trueattn.torch._operators.kernels import Rows, Saved
from trueattn.torch._registration import Schema

_OPTIONAL = (
    "bias mask q_offsets q_positions q_lengths kv_lengths q_segment_ids kv_segment_ids "
    "alibi_slopes sinks q_dropout_words kv_dropout_words"
)
_INPUTS = dict.fromkeys("qkv", "Tensor") | dict.fromkeys(_OPTIONAL.split(), "Tensor?")
SCALARS = {
    "flags": "int",
    **dict.fromkeys(("q_offset", "window_left", "window_right"), "SymInt"),
    **dict.fromkeys(("scale", "softcap", "dropout"), "float"),
}
_SAVED = {"out": "Tensor", "row_stats": "Tensor", "out_residue": "Tensor?"}
_ROWS = {"d_out": "Tensor", "d_lse": "Tensor?", **_SAVED}

_SECOND_FIELDS = [SECOND + name for name in Tangents._fields]
SecondTangents = cast("Any", collections.namedtuple("SecondTangents", _SECOND_FIELDS))


def _added(name: str) -> tuple[str, Any]:
    default = Scalars._field_defaults.get(name)
    if default == ():
        return "SymInt[]" if name == "expressions" else "float[]", []
    return {type(None): "Tensor?", int: "SymInt", float: "float"}[type(default)], default


_ADDED = {name: _added(name) for name in FIELDS if name not in _INPUTS | SCALARS}
ADDED_SCALARS = {name: parameter for name, parameter in _ADDED.items() if name not in INPUTS}


def forward(settings: Any, settings_types: Mapping[str, str]) -> Schema:
    released = {**_INPUTS, **SCALARS, **settings_types, "save_for_backward": "bool"}
    return Schema((Inputs, Scalars, settings, "save_for_backward"), released, _ADDED)


def backward(settings: Any, settings_types: Mapping[str, str]) -> Schema:
    """`wanted` follows the order of GRADIENTS, and is shorter in a program that knows fewer."""
    released = {**_INPUTS, **SCALARS, **settings_types, **_ROWS, "wanted": "bool[]"}
    return Schema((Inputs, Scalars, settings, Rows, "wanted"), released, _ADDED)


def _optional(*groups: Any) -> dict[str, str]:
    return {name: "Tensor?" for group in groups for name in group._fields}


def tangent(*directions: Any) -> Schema:
    """`directions` are `Tangents`, and for a second derivative `SecondTangents`."""
    released = {**_INPUTS, **SCALARS, **_SAVED, **_optional(*directions)}
    return Schema((Inputs, Scalars, Saved, *directions), released, _ADDED)


def backward_tangent() -> Schema:
    released = {**_INPUTS, **SCALARS, **_ROWS, **_optional(Tangents), "wanted": "bool[]"}
    return Schema((Inputs, Scalars, Rows, Tangents, "wanted"), released, _ADDED)
