"""The comparison of the ranks' calls as an operator, so that compiled code makes it too.

A rank that runs compiled code and one that has fallen back to eager then still meet.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from trueattn._operands import INPUTS, Inputs, Scalars, pick
from trueattn.torch import _private
from trueattn.torch._distributed import agreement
from trueattn.torch._operators import dropout_words, kernels, schemas
from trueattn.torch._registration import Schema, define

Groups = Sequence["dist.ProcessGroup"]


class Dropout(NamedTuple):
    """A checked seed, which is None if it is to be drawn, and a checked origin."""

    seed: int | Tensor | None
    origin: tuple[int, ...] | Tensor


def read_dropout(
    scalars: Scalars, seed: Any, origin: Any, device: torch.device, q_starts: Tensor | None = None
) -> Dropout | None:
    if not scalars.dropout > 0:
        return None
    checked = None if seed is None else dropout_words.check_seed(seed, device)
    return Dropout(checked, dropout_words.check_origin(origin, device, q_starts))


def compare(
    groups: Groups,
    device: torch.device,
    scalars: Scalars,
    dropout: Dropout | None,
    problem: Mapping[str, Tensor] | None = None,
    values: Mapping[str, Tensor] | None = None,
    notes: Mapping[str, str] | None = None,
    complaint: str = "",
) -> Tensor:
    """Raises ValueError on all ranks if any has a `complaint`, or they differ in an argument.

    Of the tensors in `problem`, which is also validated, only shapes and types count. The result is
    a 0-d True: a compiler keeps the comparison only if something depends on it.
    """
    problem, values, notes = problem or {}, dict(values or {}), notes or {}
    seed: Sequence[int] = ()
    origin: Sequence[int] = ()
    if dropout is not None:
        if isinstance(dropout.seed, Tensor):
            values["seed"] = dropout.seed
        elif dropout.seed is not None:
            # An operator's integers are signed.
            seed = dropout.seed // 2**32, dropout.seed % 2**32
        if isinstance(dropout.origin, Tensor):
            values["dropout_origin"] = dropout.origin
        else:
            origin = dropout.origin
    # A first axis of size 0 lets a tensor carry a shape and a type, and no memory.
    outlines = [torch.empty(0, *x.shape, dtype=x.dtype, device=device) for x in problem.values()]
    tensors = [*outlines, *[value.detach() for value in values.values()]]
    call = _Arguments(
        tensors, list(problem), list(values), list(notes), list(notes.values()), seed, origin,
        complaint, [group.group_name for group in groups], device,
    )  # fmt: skip
    return _operator(call, scalars)[0]


def fail(error: Exception, groups: Groups, q: Any, v: Any) -> list[Tensor]:
    """Raises `error`, which only this rank may have met, and a ValueError on the other ranks.

    While a compiler traces, the others are not yet waiting. The compiled code then raises, and the
    results only let the tracing go on.
    """
    if not torch.compiler.is_compiling():
        agreement.share_error(error, groups, q.device if isinstance(q, Tensor) else None)
        raise error
    if torch.compiler.is_exporting() or not isinstance(q, Tensor) or q.ndim < 3:
        raise error
    rows = (q * compare(groups, q.device, Scalars(), None, complaint=str(error))).sum(-1)
    width = v.shape[-1] if isinstance(v, Tensor) and v.ndim else q.shape[-1]
    return [rows[..., None].expand(*rows.shape, width).contiguous(), rows.transpose(-1, -2)]


class _Arguments(NamedTuple):
    """The operator's, before the scalars. `tensors` holds the outlines, then the values."""

    tensors: list[Tensor]
    outline_names: list[str]
    value_names: list[str]
    note_names: list[str]
    notes: list[str]
    seed: Sequence[int]
    origin: Sequence[int]
    complaint: str
    group_names: list[str]
    device: torch.device


def _validated_problem(call: _Arguments, scalars: Scalars) -> Inputs[Any]:
    """Meta tensors. A part can be right where the whole is wrong."""
    problem = {
        name: torch.empty(outline.shape[1:], dtype=outline.dtype, device="meta")
        for name, outline in zip(call.outline_names, call.tensors, strict=False)
    }
    inputs: Inputs[Any] = Inputs(*pick(INPUTS, problem))
    if problem:
        # The dropout words are made later, and only a valid probability needs them.
        wordless = scalars._replace(dropout=0.0) if 0 < scalars.dropout < 1 else scalars
        kernels.check(inputs, wordless)
    return inputs


def _kernel(call: _Arguments, scalars: Scalars) -> list[Tensor]:
    groups = [_private.process_group_named(name) for name in call.group_names]
    try:
        if call.complaint:
            raise ValueError(call.complaint)
        description = agreement.describe_call(_validated_problem(call, scalars), scalars)
    except Exception as error:
        agreement.share_error(error, groups, call.device)
        raise
    description |= dict(zip(call.note_names, call.notes, strict=True))
    values = dict(zip(call.value_names, call.tensors[len(call.outline_names) :], strict=True))
    if call.seed:
        values["seed"] = torch.tensor(call.seed[0] << 32 | call.seed[1], dtype=torch.uint64)
    elif "seed" in values:
        values["seed"] = values["seed"].view(torch.uint64)
    if call.origin:
        values["dropout_origin"] = torch.tensor(call.origin)
    agreement.check_ranks_agree(groups, call.device, description, dict(sorted(values.items())))
    return [torch.ones((), dtype=torch.bool, device=call.device)]


def _fake(call: _Arguments, scalars: Scalars) -> list[Tensor]:
    if call.device.type == "meta":
        _validated_problem(call, scalars)
    return [torch.empty((), dtype=torch.bool, device=call.device)]


def _kernel_or_fake(call: _Arguments, scalars: Scalars) -> list[Tensor]:
    """Without a tensor among the arguments, the dispatcher cannot tell a meta call."""
    return (_fake if call.device.type == "meta" else _kernel)(call, scalars)


def _vmap(size: int, dims: Any, call: _Arguments, scalars: Scalars) -> list[Tensor]:
    mapped, _ = dims
    pairs = zip(call.tensors, mapped.tensors, strict=True)
    whole = [x if dim is None else x.movedim(dim, 0) for x, dim in pairs]
    return [_operator(call._replace(tensors=whole), scalars)[0].expand(size)]


_PARAMETERS = {
    "tensors": "Tensor[]",
    **dict.fromkeys(("outline_names", "value_names", "note_names", "notes"), "str[]"),
    **dict.fromkeys(("seed", "origin"), "SymInt[]"),
    "complaint": "str",
    "group_names": "str[]",
    "device": "Device",
}
_operator = define(
    "compare_ranks",
    Schema((_Arguments, Scalars), _PARAMETERS | schemas.SCALARS, schemas.ADDED_SCALARS),
    kernel=_kernel_or_fake,
    fake=_fake,
    vmap=_vmap,
    autograd=None,
)
