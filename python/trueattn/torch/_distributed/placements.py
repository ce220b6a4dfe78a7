"""How q's placements cut an attention problem, and what each rank needs of the other inputs."""

import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.fx.experimental.symbolic_shapes import has_static_value

from trueattn._operands import Form, axes_of, axis_from_end, may_broadcast
from trueattn.torch._distributed.joining import from_local, replicated

# Axes are named by the letters of the operand table, and batch axes by these.
_BATCH = "abcd"


def _split_axis(placement: Placement, names: str) -> str:
    """The axis that a placement cuts into contiguous parts. Any other, such as a sum, is undone."""
    for dim, name in enumerate(names):
        if type(placement) is Shard and placement.dim == dim:
            return name
    return ""


def describe_placements(tensor: DTensor) -> str:
    """Like `str(tensor.placements)`, which a compiler cannot trace."""
    axes = "0123456789"[: tensor.ndim]
    words = []
    for placement in tensor.placements:
        axis = _split_axis(placement, axes)
        words.append(f"Shard({axis})" if axis else type(placement).__name__)
    return ", ".join(words)


def fix_sizes_of_static_shards(tensor: DTensor) -> None:
    """Makes a whole size static for the compiler wherever it takes the shard's size as static.

    AOTAutograd would fix such a size only after counting it among the symbolic results, and fail.
    """
    for whole, own in zip(tensor.shape, tensor.to_local().shape, strict=True):
        if has_static_value(own):
            operator.index(whole)


class Partition:
    """Which axis of the problem each dimension of the mesh splits, if any.

    In a ring, a dimension that splits the queries splits the keys too. Packed tokens stay whole.
    """

    def __init__(self, q: DTensor, k: Tensor, ring: bool, form: Form) -> None:
        self.mesh, self._ring, self._form = q.device_mesh, ring, form
        coordinate = self.mesh.get_coordinate()
        if coordinate is None:
            raise ValueError("q's mesh does not hold this rank; expected a call on its ranks alone")
        self.coordinate = list(coordinate)
        self.batch = _BATCH[: q.ndim - 3]
        names = self.batch + axes_of("q")
        self.sizes = dict(zip(names, q.shape, strict=True))
        self.sizes["G"] = kv_heads = max(k.shape[-2], 1)
        self.splits = [_split_axis(placement, names[:-1]) for placement in q.placements]
        if form.packed:
            self.splits = ["" if axis == "T" else axis for axis in self.splits]
        heads, ranks = self.sizes["H"], self.ranks("H")
        last = [self.mesh.size(dim) - 1 for dim in range(self.mesh.ndim)]
        self.splits_kv_heads = kv_heads % ranks == 0 or (
            kv_heads == heads and self.span("H", last)[1] > 0
        )
        if not self.splits_kv_heads and (ranks % kv_heads or heads % ranks):
            # Some rank would get no head, or parts of two groups.
            self.splits = ["" if axis == "H" else axis for axis in self.splits]

    def ranks(self, axis: str) -> int:
        return math.prod(
            [self.mesh.size(dim) for dim, name in enumerate(self.splits) if name == axis]
        )

    def span(self, axis: str, coordinate: list[int]) -> tuple[int, int]:
        """The start and length of a rank's part of an axis, by the rule of `torch.chunk`."""
        start, length = 0, self.sizes[axis]
        for dim, name in enumerate(self.splits):
            if name == axis:
                step = (length + self.mesh.size(dim) - 1) // self.mesh.size(dim)
                skipped = min(step * coordinate[dim], length)
                start, length = start + skipped, min(step, length - skipped)
        return start, length

    def start(self, axis: str) -> int:
        return self.span(axis, self.coordinate)[0]

    def placements(self, name: str, shape: Sequence[int]) -> list[Placement]:
        """Those that give each rank what it needs of this operand."""
        axes = axes_of(name, self._form)
        if self.splits_kv_heads:
            axes = axes.replace("G", "H")
        if self._ring and "T" not in axes:
            axes = axes.replace("S", "T")
        names = (self.batch + axes)[len(self.batch + axes) - len(shape) :]

        def place(axis: str) -> Placement:
            if not axis or axis not in names:
                return Replicate()
            dim = names.index(axis)
            is_single = shape[dim] == 1 and self.sizes[axis] != 1
            broadcasts = is_single and (axis != "T" or may_broadcast(name, "T"))
            return Replicate() if broadcasts else Shard(dim)

        return [place(axis) for axis in self.splits]

    def local(self, name: str, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            tensor = replicated(tensor, self.mesh)
        elif torch.compiler.is_compiling():
            fix_sizes_of_static_shards(tensor)
        placements = self.placements(name, tensor.shape)
        # Ranks that share an array but split the work each hold a part of its gradient.
        of_gradient = [
            Partial() if axis and placement.is_replicate() else placement
            for axis, placement in zip(self.splits, placements, strict=True)
        ]
        local = tensor.redistribute(self.mesh, placements).to_local(grad_placements=of_gradient)
        if "G" in axes_of(name) and "H" in self.splits and not self.splits_kv_heads:
            key_head = self.start("H") * self.sizes["G"] // self.sizes["H"]
            local = local.narrow(axis_from_end(name, "G"), key_head, 1)
        return local

    def first_ranks(self, value: Tensor) -> Tensor:
        """The integer `value` that the mesh's first rank holds."""
        share = value * int(sum(self.coordinate) == 0)
        return DTensor.from_local(share, self.mesh, [Partial()] * self.mesh.ndim).full_tensor()

    def join(self, name: str, local: Tensor) -> DTensor:
        axes = self.batch + axes_of(name)
        shape = [self.sizes.get(axis, size) for axis, size in zip(axes, local.shape, strict=True)]
        strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
        placements = self.placements(name, shape)
        return from_local(
            local, self.mesh, placements, shape=torch.Size(shape), stride=tuple(strides)
        )
