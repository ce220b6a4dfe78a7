"""Runs the problems of `problems` through a JAX function, forward and backward."""

import math
import re

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import problems
import reference

# The axes of each array after the batch axes, with K for the keys of a bias or mask.
AXES = {
    "q": "TH_",
    "k": "SG_",
    "v": "SG_",
    "bias": "HTK",
    "mask": "HTK",
    "q_offset": "",
    "q_positions": "T",
    "q_lengths": "",
    "kv_lengths": "",
    "q_segment_ids": "T",
    "kv_segment_ids": "S",
    "alibi_slopes": "H",
    "sinks": "H",
    "out": "TH_",
    "lse": "HT",
}
EVERY_OPTION = tuple(option for option in problems.OPTIONS if option != "q_positions")
# Optimising the machine code would take longer than running it.
QUICK_COMPILE = {"xla_backend_optimization_level": 0}


def separate(arguments):
    """The arrays and the static options."""
    arrays = {name: x for name, x in arguments.items() if isinstance(x, np.ndarray)}
    return arrays, {name: x for name, x in arguments.items() if name not in arrays}


def step_of(attention, options):
    """From (arrays, cotangents of "out" and "lse") to the outputs and all gradients."""

    def step(arrays, cotangents):
        def call(trainable):
            out, lse = attention(**arrays | trainable | options, return_lse=True)
            return {"out": out, "lse": lse}

        trainable = {name: arrays[name] for name in reference.TRAINABLE if name in arrays}
        outputs, pull = jax.vjp(call, trainable)
        return outputs | pull(cotangents)[0]

    return step


def cotangents(arguments):
    return dict(zip(("out", "lse"), problems.cotangents(arguments), strict=True))


def run(attention, arguments, place=lambda arrays: arrays):
    """The results as NumPy arrays, and the compiled program's text."""
    arrays, options = separate(arguments)
    with jax.enable_x64(arguments["q"].dtype == np.float64):
        inputs = place(arrays), place(cotangents(arguments))
        lowered = jax.jit(step_of(attention, options)).lower(*inputs)
        compiled = lowered.compile(QUICK_COMPILE)
        return jax.device_get(compiled(*inputs)), compiled.as_text()


def count_passes(traced):
    """How many forward and backward passes of trueattn a traced program holds, in any back end."""
    return len(re.findall(r"trueattn_(?:forward|backward)\[", str(traced.jaxpr)))


def assert_right(results, arguments):
    problems.assert_matches_reference(results, arguments, *problems.cotangents(arguments))


def assert_same_bits(results, expected, names):
    for name in names:
        assert np.asarray(results[name]).tobytes() == np.asarray(expected[name]).tobytes(), name


class Meshes:
    """Makes a mesh with axes of the given sizes, as far as its devices reach."""

    def __init__(self, devices, last_axis_first=False):
        self.devices, self._step = devices, -1 if last_axis_first else 1

    def __call__(self, kind="auto", **sizes):
        left = len(self.devices)
        for axis in list(sizes)[:: self._step]:
            sizes[axis] = min(sizes[axis], left)
            left //= sizes[axis]
        types = (AxisType.Auto if kind == "auto" else AxisType.Explicit,) * len(sizes)
        shape = tuple(sizes.values())
        return jax.make_mesh(shape, tuple(sizes), types, devices=self.devices[: math.prod(shape)])


def axis_letters(name, ndim):
    """B is the last batch axis, and A the one before it."""
    return ("__AB" + AXES[name])[::-1][:ndim][::-1]


def specs_of(arrays, mesh, **splits):
    """`splits` maps the letters of `AXES` to mesh axes. What they do not divide stays whole."""

    def entry(letter, size):
        axes = splits.get(letter, ())
        axes = (axes,) if isinstance(axes, str) else axes
        return axes if axes and size % np.prod([mesh.shape[axis] for axis in axes]) == 0 else None

    return {
        name: PartitionSpec(*map(entry, axis_letters(name, x.ndim), x.shape))
        for name, x in arrays.items()
    }


def sharder(mesh, **splits):
    def place(arrays):
        specs = specs_of(arrays, mesh, **splits)
        return {x: jax.device_put(arrays[x], NamedSharding(mesh, specs[x])) for x in arrays}

    return place


def collectives(program):
    """For each kind of collective in a compiled program, the shapes that it produces."""
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    found = {}
    for types, kind in re.findall(rf" = (.*?) ({kinds})(?:-start)?\(", program):
        for sizes in re.findall(r"\w+\[([\d,]*)\]", types):
            shape = tuple(int(size) for size in sizes.split(",") if size not in ("", "1"))
            found.setdefault(kind, []).append(shape)
    return {kind: sorted(shapes) for kind, shapes in found.items()}


def assert_collectives(found, mesh, expected):
    """`expected` is what four CPUs need: for each kind of collective its shapes, or None for any.

    Two devices need less, and XLA reshapes and splits sums on GPUs. No other kind may appear there.
    """
    if mesh.size == 4 and mesh.devices.flat[0].platform == "cpu":
        assert found.keys() == expected.keys()
        assert all(shapes in (None, found[kind]) for kind, shapes in expected.items()), found
    else:
        kinds = {kind.replace("reduce-scatter", "all-reduce") for kind in found}
        assert kinds <= expected.keys(), found
