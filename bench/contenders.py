"""trueattn and its peers, each set up for a problem in the way that suits it best.

A peer gets contiguous tensors in its own layout unless the workload names one. Masks are built
before the clock starts. Only joining a trainable bias with a mask is timed, because its gradient
passes through that.
"""

import contextlib
import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench import measure
from bench.problem import Problem

OURS = "trueattn"


@dataclass(frozen=True)
class Contender:
    """`run` is what is timed, inside `setting`.

    `convert` turns what it returns into the output and the gradients in trueattn's layout.
    """

    run: Callable[[], Any]
    convert: Callable[[Any], Sequence[Tensor]] = list
    setting: measure.Setting = contextlib.nullcontext

    def results(self) -> Sequence[Tensor]:
        with self.setting():
            return self.convert(self.run())


def _torch_contender(
    problem: Problem,
    attend: Callable[..., Tensor],
    heads_first: bool = False,
    setting: measure.Setting = contextlib.nullcontext,
) -> Contender:
    def swap(tensors: Sequence[Tensor], count: int) -> list[Tensor]:
        swapped = [x.transpose(1, 2) if heads_first else x for x in tensors[:count]]
        return [*swapped, *tensors[count:]]

    layout = problem.workload.layout or ("heads" if heads_first else "tokens")
    given = [problem.d_out, *problem.inputs]
    if layout == "heads":
        given[:4] = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in given[:4])
    d_out, *inputs = swap(given, 4)
    leaves = [x.detach().requires_grad_(problem.is_step) for x in inputs]

    def run() -> list[Tensor]:
        out = attend(*leaves)
        return [out, *torch.autograd.grad(out, leaves, d_out)] if problem.is_step else [out]

    return Contender(run, lambda results: swap(results, 4), setting)


def our_options(problem: Problem) -> dict[str, Any]:
    w = problem.workload
    options: dict[str, Any] = {}
    if w.causal:
        options["causal"] = True
    if w.window is not None:
        options["window"] = (w.window, None)
    if w.is_banded and w.q_offset:
        options["q_offset"] = w.q_offset
    if problem.segment_ids is not None:
        options["q_segment_ids"] = options["kv_segment_ids"] = problem.segment_ids[None]
    if problem.key_mask is not None:
        options["mask"] = problem.key_mask[:, None, None]
    if w.dropout:
        options["dropout"] = w.dropout
    return options


def ours(problem: Problem) -> Contender:
    from trueattn.torch import attention

    options = our_options(problem)
    return _torch_contender(
        problem, lambda q, k, v, bias=None: attention(q, k, v, bias=bias, **options)
    )


@contextlib.contextmanager
def _sdpa_setting(backend: SDPBackend | None, deterministic: bool) -> Iterator[None]:
    memory: Any = torch.utils.deterministic
    before = torch.are_deterministic_algorithms_enabled(), memory.fill_uninitialized_memory
    # Filling new tensors is a debugging aid that would only slow the peer down.
    torch.use_deterministic_algorithms(deterministic)
    memory.fill_uninitialized_memory = False
    try:
        with contextlib.nullcontext() if backend is None else sdpa_kernel(backend):
            yield
    finally:
        torch.use_deterministic_algorithms(before[0])
        memory.fill_uninitialized_memory = before[1]


def sdpa(
    problem: Problem, backend: SDPBackend | None = None, deterministic: bool = False
) -> Contender:
    w = problem.workload
    has_other_masks = w.window is not None or w.documents or w.key_mask or w.bias
    is_causal = w.causal and not has_other_masks and not w.q_offset
    mask = problem.mask() if problem.hides_pairs and not is_causal else None
    if mask is not None and mask.all():
        mask = None
    if mask is not None:
        mask = torch.where(mask, 0.0, -torch.inf).to(problem.q.dtype)

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        if mask is not None:
            bias = mask if bias is None else bias + mask
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, bias, w.dropout, is_causal, enable_gqa=w.kv_heads != w.heads
        )

    return _torch_contender(problem, attend, True, lambda: _sdpa_setting(backend, deterministic))


def flex(problem: Problem, backend: str = "inductor") -> Contender:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    w = problem.workload
    if w.dropout:
        raise NotImplementedError("no dropout")

    def sees(b: Tensor, _h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return problem.sees(b, i, j)

    blocks = None
    if problem.hides_pairs:
        batch = w.batch if w.key_mask else None
        blocks = create_block_mask(sees, batch, None, w.q_len, w.kv_len, problem.device)

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Any:
        def add_bias(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return score + table[tuple((b, h, i, j)[axis] for axis in own_axes)]

        own_axes = [axis for axis, letter in enumerate(w.bias or "") if letter != "1"]
        if bias is not None:
            table = bias.view([bias.shape[axis] for axis in own_axes])
        score_mod = None if bias is None else add_bias
        return flex_attention(q, k, v, score_mod, blocks, enable_gqa=w.kv_heads != w.heads)

    # Past its limit of recompilations Dynamo would run the slow eager form.
    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=False, backend=backend)
    return _torch_contender(problem, compiled, True)


def flash_attention_3(problem: Problem, deterministic: bool = False) -> Contender:
    flash = importlib.import_module("flash_attn_interface")
    w = problem.workload
    if w.bias or w.dropout or w.key_mask:
        raise NotImplementedError("no bias, mask or dropout")
    window = (-1 if w.window is None else w.window, -1)
    options = {"causal": w.causal, "window_size": window, "deterministic": deterministic}
    starts = torch.tensor([0, *w.documents * w.batch]).cumsum(0).int().to(problem.device)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
        if w.documents:
            packed, longest = (x.flatten(0, 1) for x in (q, k, v)), max(w.documents)
            out = flash.flash_attn_varlen_func(*packed, starts, starts, longest, longest, **options)
        else:
            out = flash.flash_attn_func(q, k, v, **options)
        # Older releases also return the LSE.
        return (out[0] if isinstance(out, tuple) else out).view(q.shape)

    return _torch_contender(problem, attend)


def _from_module(module: str, name: str) -> Callable[[Problem], Contender]:
    """A contender whose module is imported only if it runs."""
    return lambda problem: getattr(importlib.import_module(f"bench.{module}"), name)(problem)


@dataclass(frozen=True)
class Entry:
    """How to set a contender up, where it runs, and the package that it needs."""

    prepare: Callable[[Problem], Contender]
    devices: tuple[str, ...]
    package: str = "torch"


def _cuda_entries(name: str, package: str, prepare: Callable[..., Contender]) -> dict[str, Entry]:
    repeatable = functools.partial(prepare, deterministic=True)
    return {
        name: Entry(prepare, ("cuda",), package),
        f"{name}-det": Entry(repeatable, ("cuda",), package),
    }


def _sdpa_entries(name: str, backend: SDPBackend) -> dict[str, Entry]:
    return _cuda_entries(name, "torch", functools.partial(sdpa, backend=backend))


ENTRIES = {
    OURS: Entry(ours, ("cpu", "cuda")),
    f"{OURS}-jax": Entry(_from_module("jax_contenders", "ours"), ("cpu",), "jax"),
    "sdpa": Entry(sdpa, ("cpu",)),
    "jax": Entry(_from_module("jax_contenders", "stock"), ("cpu",), "jax"),
    "ort": Entry(_from_module("ort_contender", "group_query_attention"), ("cpu",), "onnxruntime"),
    **_sdpa_entries("cudnn", SDPBackend.CUDNN_ATTENTION),
    **_sdpa_entries("flash2", SDPBackend.FLASH_ATTENTION),
    **_sdpa_entries("efficient", SDPBackend.EFFICIENT_ATTENTION),
    "flex": Entry(flex, ("cuda",)),
    **_cuda_entries("flash3", "flash_attn_interface", flash_attention_3),
}


def importable_peers(device: str) -> list[str]:
    return [
        name
        for name, entry in ENTRIES.items()
        if name != OURS and device in entry.devices and importlib.util.find_spec(entry.package)
    ]
