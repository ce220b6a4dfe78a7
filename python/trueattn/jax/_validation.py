"""Puts a traced call to the core's validator, which knows only sizes that are numbers."""

import itertools
from typing import Any

import jax
import numpy as np

from trueattn import _native
from trueattn._arrays import Arrays
from trueattn._distributed.layout import Ring
from trueattn._operands import COUNTS, INPUTS, LAYOUT, PADDED, Inputs, Scalars, form_of
from trueattn.jax._call import layout_of


def validate(arrays: Arrays, scalars: Scalars, ring: Ring | None = None) -> None:
    """With `ring`, the arrays are one device's shards."""
    inputs = {name: arrays[name] for name in INPUTS if name in arrays}
    numbers = _stand_ins(inputs, ring)
    layouts = {
        name: layout_of(x)._replace(shape=[numbers.get(size, size) for size in x.shape])
        for name, x in inputs.items()
    }
    try:
        if ring is None:
            _native.attention_check(Inputs(**layouts), scalars)
        else:
            ring.check(layouts, scalars)
    except ValueError as error:
        if not numbers:
            raise
        legend = ", ".join(f"{number} for {size}" for size, number in numbers.items())
        raise ValueError(f"{error} (symbolic sizes are written as numbers: {legend})") from None


def check_indices(arrays: Arrays, scalars: Scalars) -> None:
    """Checks the values of the starts and the page table, if reading them costs nothing."""
    if form_of(arrays) == PADDED:
        return
    layouts = {name: layout_of(x) for name, x in arrays.items() if name in INPUTS}
    indices = {name: arrays[name] for name in (*LAYOUT, *COUNTS) if name in arrays}
    is_symbolic = any(jax.export.is_symbolic_dim(n) for x in layouts.values() for n in x.shape)
    if is_symbolic or not all(map(_is_on_host, indices.values())):
        return
    indices = {name: np.array(x, order="C") for name, x in indices.items()}
    for name, x in layouts.items():
        # JAX narrows NumPy's 64-bit floats when the call begins.
        layouts[name] = x._replace(dtype=jax.dtypes.canonicalize_dtype(x.dtype).name)
    layouts |= {name: layout_of(x)._replace(address=x.ctypes.data) for name, x in indices.items()}
    _native.attention_check_indices(Inputs(**layouts), scalars)


def _is_on_host(array: Any) -> bool:
    if isinstance(array, jax.core.Tracer):
        return False
    if not isinstance(array, jax.Array):
        return True
    return array.is_fully_addressable and all(x.platform == "cpu" for x in array.devices())


def _stand_ins(inputs: Arrays, ring: Ring | None) -> dict[Any, int]:
    """A number of its own for each symbolic size, so that sizes that may differ do."""
    sizes = dict.fromkeys(size for array in inputs.values() for size in array.shape)
    symbolic = list(filter(jax.export.is_symbolic_dim, sizes))
    for name, array in inputs.items() if symbolic else ():
        whole = (
            array.shape
            if ring is not None or form_of(inputs) != PADDED
            else array.shape[-2:]
            if name in ("q", "k", "v")
            else ()
        )
        if any(map(jax.export.is_symbolic_dim, whole)):
            allowed = (
                "none in a ring's shards"
                if ring
                else "none in a packed or paged call"
                if form_of(inputs) != PADDED
                else "only batch axes and lengths to be so"
            )
            raise TypeError(
                f"{name} has shape {array.shape}, which is symbolic; expected {allowed}"
            )
    unused = (number for number in itertools.count(11) if number not in sizes)
    return dict(zip(symbolic, unused, strict=False))
