"""ONNX Runtime's GroupQueryAttention, with bound buffers and a cache that it updates in place."""

import importlib
import os
from typing import Any

import torch
from onnx import TensorProto, helper
from torch import Tensor

from bench.contenders import Contender
from bench.problem import Problem

DOMAIN = "com.microsoft"
IR_VERSION = 10


def _session(problem: Problem, inputs: dict[str, Tensor], outputs: dict[str, Tensor]) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    runtime = importlib.import_module("onnxruntime")
    w = problem.workload
    types = {torch.float32: TensorProto.FLOAT, torch.int32: TensorProto.INT32}
    attributes: dict[str, Any] = {"num_heads": w.heads, "kv_num_heads": w.kv_heads}
    if not w.causal and w.q_len > 1:
        attributes["causal"] = 0
    node = helper.make_node(
        "GroupQueryAttention", [*inputs], [*outputs], domain=DOMAIN, **attributes
    )
    ins, outs = (
        [helper.make_tensor_value_info(name, types[x.dtype], x.shape) for name, x in group.items()]
        for group in (inputs, outputs)
    )
    model = helper.make_model(
        helper.make_graph([node], "attention", ins, outs),
        opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid(DOMAIN, 1)],
        ir_version=IR_VERSION,
    )
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads would otherwise spin through the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def group_query_attention(problem: Problem) -> Contender:
    w = problem.workload
    if problem.is_step or problem.q.dtype != torch.float32:
        raise NotImplementedError("only forward, in float32")
    if w.bias or w.dropout or w.key_mask or w.documents or w.window is not None or w.q_offset < 0:
        raise NotImplementedError("only plain or causal, on a cache")
    k_cache, v_cache = (x.transpose(1, 2).contiguous() for x in (problem.k, problem.v))
    inputs = {
        "q": problem.q.flatten(2),
        "k": problem.k[:, w.q_offset :].flatten(2).contiguous(),
        "v": problem.v[:, w.q_offset :].flatten(2).contiguous(),
        "past_k": k_cache,
        "past_v": v_cache,
        "last_keys": torch.full((w.batch,), w.kv_len - 1, dtype=torch.int32),
        "length": torch.tensor(w.kv_len, dtype=torch.int32),
    }
    outputs = {"out": torch.empty_like(inputs["q"]), "present_k": k_cache, "present_v": v_cache}
    session = _session(problem, inputs, outputs)
    binding = session.io_binding()
    for bind, group in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
        for name, x in group.items():
            bind(name, "cpu", 0, x.numpy().dtype, x.shape, x.data_ptr())

    def run() -> tuple[dict[str, Tensor], ...]:
        session.run_with_iobinding(binding)
        return outputs, inputs  # The binding does not keep them alive.

    return Contender(run, lambda results: [results[0]["out"].view(problem.q.shape).clone()])
