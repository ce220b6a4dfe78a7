"""The names of JAX that this front end needs and that have no public or stable form."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax._src import config, dispatch, mesh
from jax.extend.core import Primitive
from jax.interpreters import batching, partial_eval


def set_batching_rule(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """The rule is also given the mapped axis, with its size and mesh axis."""
    batching.fancy_primitive_batchers[primitive] = rule


def set_dead_code_rule(
    primitive: Primitive, rule: Callable[[list[bool], Any], tuple[list[bool], Any]]
) -> None:
    """`rule(used_results, equation)`. Without it, unused results are computed all the same."""
    # From JAX 0.12 on, the live inputs stand between the two.
    getattr(partial_eval, "dce_rules", {})[primitive] = lambda used, *rest: rule(used, rest[-1])


def lower_with_devices(primitive: Primitive) -> None:
    """`custom_partitioning` needs the devices, which JAX otherwise withholds from a lowering."""
    dispatch.prim_requires_devices_during_lowering.add(primitive)


def count_devices(lowering_context: Any) -> int:
    axes = lowering_context.module_context.axis_context
    return int(axes.num_devices if hasattr(axes, "num_devices") else axes.mesh.size)


def is_exported(lowering_context: Any) -> bool:
    return bool(lowering_context.module_context.lowering_parameters.for_export)


@contextlib.contextmanager
def without_varying_axes(lowering_context: Any) -> Iterator[Any]:
    """Gives a context whose types do not say over which manual mesh axes they vary.

    A lowering is never differentiated, so it has no use for that, and Pallas cannot track it.
    """
    alike = jax.sharding.ManualAxisType()
    avals = [aval.update(manual_axis_type=alike) for aval in lowering_context.avals_in]
    with config._check_vma(False):
        yield lowering_context.replace(avals_in=avals)


def hlo_sharding(sharding: Any, rank: int) -> Any:
    return sharding._to_xla_hlo_sharding(rank)


def legacy_meshes() -> list[Any]:
    """The mesh of `with mesh:`, as long as JAX keeps that form."""
    resources = getattr(mesh, "thread_resources", None)
    return [] if resources is None else [resources.env.physical_mesh]
