"""The names of JAX that this front end needs and that have no public or stable form."""

from collections.abc import Callable
from typing import Any

from jax._src import dispatch, mesh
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


def hlo_sharding(sharding: Any, rank: int) -> Any:
    return sharding._to_xla_hlo_sharding(rank)


def legacy_meshes() -> list[Any]:
    """The mesh of `with mesh:`, as long as JAX keeps that form."""
    resources = getattr(mesh, "thread_resources", None)
    return [] if resources is None else [resources.env.physical_mesh]
