"""The attention operators' parameters. Exported programs hold them, so the released ones stay."""

from collections.abc import Mapping
from typing import Any

from trueattn._operands import INPUTS, Inputs, Scalars
from trueattn.torch._operators.kernels import Rows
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
_ROWS = {
    "d_out": "Tensor",
    "d_lse": "Tensor?",
    "out": "Tensor",
    "row_stats": "Tensor",
    "out_residue": "Tensor?",
}

# The table's later rows.
ADDED_SCALARS = {
    name: ("float" if isinstance(default, float) else "SymInt", default)
    for name, default in Scalars._field_defaults.items()
    if name not in SCALARS
}
_ADDED = {name: ("Tensor?", None) for name in INPUTS if name not in _INPUTS} | ADDED_SCALARS


def forward(settings: Any, settings_types: Mapping[str, str]) -> Schema:
    released = {**_INPUTS, **SCALARS, **settings_types, "save_for_backward": "bool"}
    return Schema((Inputs, Scalars, settings, "save_for_backward"), released, _ADDED)


def backward(settings: Any, settings_types: Mapping[str, str]) -> Schema:
    """`wanted` follows the order of GRADIENTS, and is shorter in a program that knows fewer."""
    released = {**_INPUTS, **SCALARS, **settings_types, **_ROWS, "wanted": "bool[]"}
    return Schema((Inputs, Scalars, settings, Rows, "wanted"), released, _ADDED)
