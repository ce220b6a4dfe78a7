"""`torch.onnx.export` of attention and the layers, run by ONNX's reference evaluator."""

import contextlib
import io

import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator

import problems
import trueattn.torch.functional as ours
from layer_calls import CALLS, random
from torch_support import to_torch
from trueattn.torch import attention, patch, scaled_dot_product_attention

OPTIONS = [option for option in problems.OPTIONS if option != "dropout"]


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, inputs):
        return self.function(*inputs)


def export(function, inputs, **options):
    return torch.onnx.export(Module(function), (inputs,), verbose=False, **options).model_proto


def evaluate(model, inputs):
    assert {node.domain for node in model.graph.node} == {""}
    feeds = {given.name: x.numpy() for given, x in zip(model.graph.input, inputs, strict=True)}
    return [torch.tensor(x) for x in ReferenceEvaluator(model).run(None, feeds)]


def attention_problem(options, **sizes):
    arguments = to_torch(problems.problem(options, **sizes))
    names = [name for name, x in arguments.items() if isinstance(x, torch.Tensor)]

    def run(*tensors):
        return attention(**arguments | dict(zip(names, tensors, strict=True)), return_lse=True)

    return run, [arguments[name] for name in names]


@pytest.mark.parametrize(
    ("without", "sizes", "opset"),
    [
        (["q_positions"], {"batch": (2, 3), "kv_len": 23}, 18),
        (["q_offset", "scale", "softcap", "sinks"], {}, 23),
        (["q_positions", "softcap", "sinks", "causal", "scale"], {"v_dim": 5}, 20),
    ],
)
def test_attention_with_its_options(without, sizes, opset):
    run, inputs = attention_problem([name for name in OPTIONS if name not in without], **sizes)
    model = export(run, inputs, opset_version=opset)
    assert ("Attention" in {node.op_type for node in model.graph.node}) == (opset == 23)
    torch.testing.assert_close(evaluate(model, inputs), list(run(*inputs)))


@pytest.mark.parametrize("route", ["drop_in", "patch", "exported_program"])
def test_causal_attention_becomes_one_node_for_any_length(route):
    function = scaled_dot_product_attention
    if route == "patch":
        function = torch.nn.functional.scaled_dot_product_attention
    module = Module(lambda x: function(x, x, x, is_causal=True))
    example, shapes = ([torch.randn(2, 3, 5, 8)],), ([{2: torch.export.Dim.DYNAMIC}],)
    if route == "exported_program":
        module = torch.export.export(module, example, dynamic_shapes=shapes)
    with patch(strict=True) if route == "patch" else contextlib.nullcontext():
        model = torch.onnx.export(
            module, example, dynamic_shapes=shapes, opset_version=23, verbose=False
        ).model_proto
    kinds = [node.op_type for node in model.graph.node]
    assert kinds.count("Attention") == 1 and not {"MatMul", "Where"} & set(kinds)
    x = torch.randn(2, 3, 11, 8)
    torch.testing.assert_close(evaluate(model, [x]), [function(x, x, x, is_causal=True)])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("way", ["inference_mode", "torchscript"])
def test_other_ways_to_export(way):
    def block(x):
        return ours.layer_norm(ours.gelu(attention(x, x, x, window=(2, 0))), (8,))

    x = torch.randn(2, 5, 3, 8)
    if way == "torchscript":
        torch.onnx.export(Module(block), ([x],), file := io.BytesIO(), dynamo=False)
        model = onnx.load_from_string(file.getvalue())
    else:
        with torch.inference_mode():
            model = export(block, [x.clone()])
    torch.testing.assert_close(evaluate(model, [x]), [block(x)])


def test_dropout_is_refused():
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"dropout is 0\.5; expected 0"):
        export(lambda x: attention(x, x, x, dropout=0.5), [torch.ones(3, 2, 4)])


def test_every_layer():
    # ONNX's reference evaluator mishandles a maximum's padding on one axis, and its indices on
    # several planes.
    calls = CALLS | {
        "max_pool1d": (lambda f, x: f.max_pool1d(x, 2), (4, 5, 6)),
        "indices": (lambda f, x: f.max_pool2d(x, 2, return_indices=True)[1], (1, 1, 4, 4)),
    }
    inputs = {name: random(*shapes, dtype=torch.float32) for name, (_, *shapes) in calls.items()}

    def run(*flat):
        given = iter(flat)
        return [call(ours, *[next(given) for _ in shapes]) for call, *shapes in calls.values()]

    flat = [x.detach() for tensors in inputs.values() for x in tensors]
    results, expected = evaluate(export(run, flat), flat), run(*flat)
    torch.testing.assert_close(*(dict(zip(calls, x, strict=True)) for x in (results, expected)))
