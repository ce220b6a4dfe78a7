"""Sends unchanged PyTorch code to trueattn: the blocks, and what they tell the user."""

import contextlib
import dataclasses
import sys
import threading
import warnings
from collections.abc import Iterator
from types import FrameType

import torch

import trueattn
from trueattn._arguments import read_flag
from trueattn.torch import _private
from trueattn.torch._operators.third_order import Notify
from trueattn.torch._patch import takeover, varlen
from trueattn.torch._patch.support import Reason

_NO_CALL = (
    "trueattn.torch.patch() served no call: nothing in the block reached "
    "scaled_dot_product_attention. Some models must be told to use it, such as "
    "nn.MultiheadAttention (need_weights=False) and timm's Swin (TIMM_FUSED_ATTN=2)"
)
_NESTED_IN_A_LAYER = (
    "nn.MultiheadAttention and nn.Transformer's layers take nested tensors only on their fast "
    "path, which trueattn.torch.patch() turns off. Pad the input and pass a key padding mask, or "
    "call the layer outside the block"
)


@dataclasses.dataclass(eq=False)
class _Block:
    strict: bool
    thread: int
    # Compiled code runs the kernels without passing through the patch.
    kernel_calls_before: int
    saw_call: bool = False
    warned_of: set[str] = dataclasses.field(default_factory=set)


class _Blocks:
    """The blocks that are open, in all threads."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._open: tuple[_Block, ...] = ()
        self._undo = contextlib.ExitStack()
        self._may_replay_graphs = False

    def enter(self, strict: bool) -> _Block:
        block = _Block(strict, threading.get_ident(), _kernel_calls())
        with self._lock:
            if not self._open:
                with contextlib.ExitStack() as undo:
                    takeover.install(self, undo)
                    varlen.install(undo)
                    self._undo = undo.pop_all()
            self._set_open((*self._open, block))
        return block

    def leave(self, block: _Block) -> None:
        with self._lock:
            self._set_open(tuple(other for other in self._open if other is not block))
            if not self._open:
                self._undo.close()

    def _set_open(self, blocks: tuple[_Block, ...]) -> None:
        # Compiled code holds the kernels or the fallback that were chosen when it was traced.
        before = self._strictness()
        self._open = blocks
        if self._strictness() != before:
            _private.guard_compiled_code(
                lambda: self._strictness() == before, "trueattn.torch.patch() is as it was"
            )

    def _strictness(self) -> bool | None:
        """That of this thread's innermost block, else of the newest; None outside all blocks."""
        blocks, thread = self._open, threading.get_ident()
        own = [block for block in blocks if block.thread == thread]
        return (own or blocks)[-1].strict if blocks else None

    def note_call(self, query: torch.Tensor) -> None:
        for block in self._open:
            block.saw_call = True
        if query.is_cuda and not self._may_replay_graphs:
            self._may_replay_graphs = (
                torch.compiler.is_compiling() or torch.cuda.is_current_stream_capturing()
            )

    def note_fallback(self, reason: Reason) -> None:
        """Raises or warns, before PyTorch computes what trueattn cannot."""
        self._fall_back(reason, bool(self._strictness()), self._open)

    def fallback_notifier(self) -> Notify:
        """`note_fallback` for a backward pass, which may run after the blocks have ended."""
        strict, blocks = bool(self._strictness()), self._open
        return lambda text: self._fall_back(Reason(text, text), strict, blocks)

    def _fall_back(self, reason: Reason, strict: bool, blocks: tuple[_Block, ...]) -> None:
        is_new = not any(reason.kind in block.warned_of for block in blocks)
        for block in blocks:
            block.saw_call = True
        message = f"trueattn cannot serve a call of PyTorch's attention: {reason.text}"
        if strict:
            raise NotImplementedError(f"{message}. Without strict=True, PyTorch would compute it")
        for block in blocks:
            block.warned_of.add(reason.kind)
        if is_new:
            _warn(f"{message}. PyTorch computes it; patch(strict=True) would raise")

    def warn_if_unused(self, block: _Block) -> None:
        # The replay of a CUDA graph leaves no trace on the host.
        if block.saw_call or self._may_replay_graphs or _NO_CALL in block.warned_of:
            return
        if _kernel_calls() == block.kernel_calls_before:
            for outer in self._open:
                outer.warned_of.add(_NO_CALL)
            _warn(_NO_CALL)


def _kernel_calls() -> int:
    counts = trueattn.call_counts()
    return sum(count for family, count in counts.items() if not family.endswith("/layers"))


def _warn(message: str) -> None:
    """Points at the innermost line that is the user's."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("trueattn", "torch", "contextlib"):
            break
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


_BLOCKS = _Blocks()


@contextlib.contextmanager
def patch(*, strict: bool = False) -> Iterator[None]:
    """Within this context, trueattn computes PyTorch's `scaled_dot_product_attention`.

    That covers diffusers, `nn.Transformer`, and `nn.MultiheadAttention` with `need_weights=False`.
    It computes `torch.nn.attention.varlen.varlen_attn` too.
    The patch holds for all threads until the last such context ends. With activation
    checkpointing, keep the backward pass inside it, since that runs the forward code again.
    A block in which trueattn computes no attention, and none goes to PyTorch, warns when it ends.

    Args:
        strict: Whether a call that trueattn cannot serve raises `NotImplementedError`. Otherwise
            PyTorch computes it, with one warning for each reason.
    """
    block = _BLOCKS.enter(read_flag("strict", strict))
    try:
        yield
    except AssertionError as error:
        # Caught here, since a wrapper around the layers would be in every tracer's way.
        if "NestedTensor" in str(error) and "get_fastpath_enabled" in str(error):
            raise NotImplementedError(_NESTED_IN_A_LAYER) from error
        raise
    finally:
        _BLOCKS.leave(block)
    _BLOCKS.warn_if_unused(block)
