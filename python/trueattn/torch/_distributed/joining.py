"""Makes DTensors of local tensors so that their second derivatives are right."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate

from trueattn.torch import _private


def from_local(
    local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], **layout: Any
) -> DTensor:
    """`DTensor.from_local`, which silently cuts the graph of a gradient that it has to move."""
    tensor = DTensor.from_local(local, mesh, placements, **layout)
    if tensor.requires_grad and not torch.compiler.is_compiling():
        of_gradient = [Replicate() if x.is_partial() else x for x in placements]
        tensor.register_hook(functools.partial(_move_with_graph, of_gradient))
    return tensor


def replicated(tensor: Tensor, mesh: DeviceMesh) -> DTensor:
    """The tensor itself, if it is a DTensor."""
    if isinstance(tensor, DTensor):
        return tensor
    return from_local(tensor, mesh, [Replicate()] * mesh.ndim)


def _move_with_graph(placements: Sequence[Placement], gradient: DTensor | None) -> DTensor | None:
    if gradient is None or not torch.is_grad_enabled():
        return gradient
    if not _private.redistributes_twice():
        raise NotImplementedError(
            f"create_graph is True, but the DTensors of PyTorch {torch.__version__} lose a "
            "gradient's graph between ranks; expected a later version"
        )
    return gradient.redistribute(placements=placements)
