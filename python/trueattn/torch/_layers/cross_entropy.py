"""Cross-entropy against class indices or dense targets."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from trueattn import _native
from trueattn.torch._conventions import score_dtype
from trueattn.torch._layers.base import (
    Cotangent,
    Fields,
    Layer,
    Sharding,
    new_row_stats,
    row_axes,
    selected_axes,
)

# In the order of the constants of trueattn/layers.h.
REDUCTIONS = ("mean", "sum", "none")
MEAN, SUM, NONE = range(len(REDUCTIONS))


class Call(NamedTuple):
    input: Tensor
    target: Tensor
    weight: Tensor | None
    axes: int
    reduction: int
    ignore_index: int
    label_smoothing: float
    wide_loss: bool


def loss_type(call: Call) -> torch.dtype:
    return score_dtype(call.input) if call.wide_loss else call.input.dtype


class _CrossEntropy(Layer[Call]):
    name = "cross_entropy"
    native = staticmethod(_native.cross_entropy)
    tensors = ("input", "target", "weight")
    options: ClassVar = {
        "axes": "int",
        "reduction": "int",
        "ignore_index": "int",
        "label_smoothing": "float",
        "wide_loss": "bool",
    }
    trainable = 3
    user_names: ClassVar = {
        "logits": "input",
        "indices": "target",
        "targets": "target",
        "class_weights": "weight",
    }

    def new_outputs(self, call: Call) -> list[Tensor]:
        row_stats = new_row_stats(call.input, call.axes)
        shape = row_stats.shape[:-1] if call.reduction == NONE else ()
        return [call.input.new_empty(shape, dtype=loss_type(call)), row_stats]

    def input_fields(self, call: Call) -> Fields:
        dense = call.target.is_floating_point()
        return {
            "logits": call.input,
            "targets" if dense else "indices": call.target,
            "class_weights": call.weight,
            "axes": call.axes,
            "reduction": call.reduction,
            "flags": int(not dense),
            "ignore_index": call.ignore_index,
            "label_smoothing": call.label_smoothing,
        }

    def forward_fields(self, call: Call, outputs: Sequence[Tensor]) -> Fields:
        loss, row_stats = outputs
        return {"loss": loss, "row_stats": row_stats}

    def backward_fields(self, cotangent: Cotangent, gradients: Sequence[Tensor | None]) -> Fields:
        d_logits, d_targets, d_weight = gradients
        if d_weight is not None:
            raise NotImplementedError("weight has no gradient in cross_entropy; detach it")
        return {
            "d_loss": cotangent.d_result,
            "row_stats": cotangent.note,
            "d_logits": d_logits,
            "d_targets": d_targets,
        }

    def sharding(self, call: Call) -> Sharding:
        """That of the losses before they are reduced."""
        axes, rows = list(range(call.input.ndim)), row_axes(call.input, call.axes)
        target = axes if call.target.is_floating_point() else rows
        classes = selected_axes(call.input, call.axes)
        return Sharding(independent=rows, tensors=[axes, target, classes], outputs=[rows, None])

    def on_dtensors(self, call: Call) -> Sequence[Tensor]:
        from trueattn.torch._layers import dtensors

        return dtensors.run_cross_entropy(self, call)

    def formula(self, call: Call) -> list[Tensor]:
        # The exporter mistranslates PyTorch's loss for dense targets and for label smoothing.
        (axis,) = selected_axes(call.input, call.axes)
        log_shares = call.input.to(score_dtype(call.input)).movedim(axis, -1).log_softmax(-1)
        classes, dtype = log_shares.shape[-1], log_shares.dtype
        weight = 1.0 if call.weight is None else call.weight.to(dtype)
        if call.target.is_floating_point():
            target = call.target.to(dtype).movedim(axis, -1)
            counts = torch.ones_like(target[..., :1])
            total_weight = counts.sum()
        else:
            index = call.target.long()[..., None]
            target = (index == torch.arange(classes, device=index.device)).to(dtype)
            counts = (index != call.ignore_index).to(dtype)
            total_weight = (target * weight * counts).sum()
        target = target * (1 - call.label_smoothing) + call.label_smoothing / classes
        factors = target * weight * counts
        loss = torch.where(factors == 0, factors, -factors * log_shares).sum(-1)
        if call.reduction != NONE:
            loss = loss.sum() / total_weight if call.reduction == MEAN else loss.sum()
        return [loss.to(loss_type(call)), new_row_stats(call.input, call.axes)]


run = _CrossEntropy(Call)
