"""Which devices a process group serves."""

import contextlib
from typing import Any

import torch
import torch.distributed as dist


def _backends(group: "dist.ProcessGroup") -> dict[str, str]:
    """The back end of each device type, from a text like "cpu:gloo,cuda:nccl"."""
    pairs = (pair.partition(":") for pair in dist.get_backend_config(group).split(","))
    return {device_type: backend for device_type, _, backend in pairs}


def check_can_send(group: "dist.ProcessGroup", device: torch.device) -> None:
    backends = _backends(group)
    if device.type == "meta":
        return
    if device.type not in backends:
        raise ValueError(f"q is on {device}, but group serves only {' and '.join(backends)}")
    if device.type == "cuda" and backends["cuda"] == "gloo":
        raise ValueError("group uses gloo, which cannot send CUDA tensors; expected an NCCL group")
    if device.type == "cuda" and group.bound_device_id not in (None, device):
        raise ValueError(f"q is on {device}; expected the group's {group.bound_device_id}")


def device_for_messages(group: "dist.ProcessGroup", q_device: torch.device | None) -> torch.device:
    """The CPU if the group serves it, since reading from a GPU waits for its work. Else q's GPU.

    The current GPU is the last resort: where nobody has set it, all ranks have the same one.
    """
    if "cpu" in _backends(group):
        return torch.device("cpu")
    if group.bound_device_id is not None:
        return group.bound_device_id
    if q_device is not None and q_device.type == "cuda":
        return q_device
    return torch.device("cuda", torch.cuda.current_device())


def made_current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """NCCL's batched sends, its object collectives and stream capture go by the current GPU."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
