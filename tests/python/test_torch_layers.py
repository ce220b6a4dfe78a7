"""trueattn.torch.functional against torch.nn.functional. The kernels' own tests are in C++."""

import inspect

import pytest
import torch
import torch.nn.functional as theirs

import trueattn.torch.functional as ours
from layer_calls import CALLS, CLASSES, ONE_OF_EACH, ROWS, VOLUMES, network, on, random, step


@pytest.mark.parametrize("name", ours.__all__)
def test_has_pytorchs_parameters(name):
    function = getattr(theirs, f"{name}_with_indices" if "max" in name[:3] else name)
    mine = inspect.signature(getattr(ours, name)).parameters.values()
    if inspect.isbuiltin(function):
        # These have only the signature at the top of their documentation.
        line = function.__doc__.strip().splitlines()[0].replace(" ", "").replace("*,", "")
        names = [
            item.split("=")[0] for item in line[line.index("(") + 1 : line.index(")")].split(",")
        ]
        assert [p.name for p in mine] == names
    else:
        wanted = inspect.signature(function).parameters.values()
        assert [(p.name, p.default) for p in mine] == [(p.name, p.default) for p in wanted]


@pytest.mark.parametrize("name", CALLS)
def test_matches_pytorch_in_float64(name, device):
    inputs = random(*CALLS[name][1:], device=device)
    expected = step(on(theirs, name), inputs)
    torch.testing.assert_close(step(on(ours, name), inputs), expected, rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize("name", [name for name in CALLS if name != "batch_norm_in_evaluation"])
def test_bfloat16_is_the_float64_result_rounded(name, device):
    exact = step(on(theirs, name), random(*CALLS[name][1:], device=device))
    got = step(on(ours, name), random(*CALLS[name][1:], dtype=torch.bfloat16, device=device))
    assert {tensor.dtype for tensor in got} == {torch.bfloat16}
    torch.testing.assert_close(got, exact, rtol=2**-8, atol=2e-6, check_dtype=False)


@pytest.mark.parametrize("name", [*ONE_OF_EACH, "relu", "batch_norm"])
def test_maps_and_takes_gradients_per_sample(name):
    shapes = CALLS[name][1:]
    first, *shared = random((*shapes[0], 3), *shapes[1:])

    def gradients(module):
        return torch.func.grad(
            lambda *a: on(module, name)(*a).sin().sum(), tuple(range(len(shapes)))
        )

    got = torch.vmap(gradients(ours), (-1, *[None] * len(shared)))(first, *shared)
    looped = [gradients(theirs)(one, *shared) for one in first.unbind(-1)]
    torch.testing.assert_close(got, tuple(map(torch.stack, zip(*looped, strict=True))))


@pytest.mark.parametrize(("backend", "dynamic"), [("aot_eager", True), ("inductor", False)])
def test_compiles_into_one_graph(backend, dynamic, device):
    compiled = torch.compile(network, backend=backend, dynamic=dynamic, fullgraph=True)
    for size in (9, 12)[: 1 + dynamic]:
        results = []
        for call in (network, compiled):
            x, weight = random((4, 5, size, 7), (5,), dtype=torch.float32, device=device)
            running = [torch.ones(5, device=device) for _ in range(2)]
            loss = call(x, weight, *running, CLASSES[:, 0].to(device))
            results.append((loss, *running, *torch.autograd.grad(loss, (x, weight))))
        torch.testing.assert_close(*results)


def test_operators_pass_pytorchs_checks():
    x, weight = random((2, 5, 4, 6), (5,))
    x = x.detach().contiguous(memory_format=torch.channels_last).requires_grad_()
    running = [torch.ones(5), torch.ones(5)]
    operators = torch.ops.trueattn
    for operator, arguments in (
        (operators.activation, (x, 5, 1.0)),
        (operators.softmax, (x, 2, 1)),
        (operators.cross_entropy, (x, x.detach(), None, 2, 2, -100, 0.0, False)),
        (operators.pool, (x, 1, 1, [3, 3], [2, 2], [1, 1], [1, 1], 0, torch.int64)),
        (operators.norm, (x, weight, None, *running, 3, 13, False, 1e-5, 0.1)),
        (operators.linear, (x, x[0, :, 0], weight)),
    ):
        torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))


def test_class_weights_and_running_statistics_have_no_gradient():
    x, weight = random(ROWS, (5,))
    with pytest.raises(NotImplementedError, match="weight has no gradient"):
        ours.cross_entropy(x, CLASSES, weight).backward()
    with pytest.raises(NotImplementedError, match="running_mean has no gradient"):
        ours.batch_norm(x, weight, torch.ones(5)).sum().backward()


@pytest.mark.parametrize("name", [*ONE_OF_EACH, "log_softmax", "rms_norm", "max_pool3d"])
def test_autocast_gives_pytorchs_types(name, device):
    inputs = random(*CALLS[name][1:], dtype=torch.bfloat16, device=device)
    with torch.autocast(device, torch.bfloat16):
        got, expected = (step(on(module, name), inputs) for module in (ours, theirs))
    assert [tensor.dtype for tensor in got] == [tensor.dtype for tensor in expected]


def test_batch_norm_moves_the_running_statistics(device):
    (x,) = random(ROWS, dtype=torch.bfloat16, device=device)
    running = torch.ones(2, 2, 5, device=device)
    ours.batch_norm(x, *running[0], training=True, momentum=0.3)
    theirs.batch_norm(x.float(), *running[1], training=True, momentum=0.3)
    torch.testing.assert_close(running[0], running[1])


def test_results_have_pytorchs_memory_format_and_indices(device):
    x = random(VOLUMES[1:], device=device)[0].round().contiguous(memory_format=torch.channels_last)
    for call in (
        lambda f: f.max_pool2d(x, 3, 2, 1, return_indices=True),
        lambda f: (f.avg_pool2d(x, 2), f.gelu(x), f.batch_norm(x, None, None, training=True)),
        lambda f: (f.softmax(x, 1), f.layer_norm(x, (7,))),
    ):
        torch.testing.assert_close(call(ours), call(theirs), check_stride=True)


def test_types_and_old_arguments_follow_pytorch():
    x, targets = random(ROWS, ROWS, dtype=torch.bfloat16)
    tiny = torch.full((2, 4), 1e-4, dtype=torch.bfloat16)
    for call in (
        lambda f: f.softmax(x, 1, dtype=torch.float32),
        lambda f: f.cross_entropy(x[..., 0].float(), CLASSES[:, 0].byte()),
        lambda f: f.rms_norm(tiny, (4,)),
    ):
        torch.testing.assert_close(call(ours), call(theirs))
    for dtype in (torch.float32, torch.float64):
        exact = theirs.cross_entropy(x.to(dtype), targets.to(dtype))
        torch.testing.assert_close(ours.cross_entropy(x, targets.to(dtype)), exact)
    with pytest.warns(UserWarning, match="deprecated"):
        assert torch.equal(ours.softmax(x), ours.softmax(x, 0))
    with pytest.warns(UserWarning, match="deprecated"):
        assert ours.cross_entropy(x, CLASSES, reduce=False).shape == CLASSES.shape


def test_cross_entropy_keeps_nothing_of_the_logits_size():
    (x,) = random((64, 1000), dtype=torch.bfloat16)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        ours.cross_entropy(x, torch.arange(64))
    assert sum(t.nbytes for t in saved if t.data_ptr() != x.data_ptr()) <= 64 * 24


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ours.relu([1.0]), TypeError, "input is of type list"),
        (lambda x: ours.relu(x.long()), TypeError, "input has type int64"),
        (lambda x: ours.tanh(x.cfloat()), TypeError, "input has type complex64"),
        (lambda x: ours.gelu(x, "fast"), ValueError, "approximate is 'fast'"),
        (lambda x: ours.softmax(x, 3), ValueError, "dim is 3"),
        (lambda x: ours.softmax(x, 0, dtype="float32"), TypeError, "dtype is 'float32'"),
        (
            lambda x: ours.cross_entropy(x, CLASSES.to(x.device) + 1),
            ValueError,
            "target holds 5; expected a",
        ),
        (
            lambda x: ours.cross_entropy(x, CLASSES.to(x.device).T),
            ValueError,
            r"target has shape \(3, 4\)",
        ),
        (
            lambda x: ours.cross_entropy(x, CLASSES.to(x.device), x[0, 0]),
            ValueError,
            "weight has shape",
        ),
        (lambda x: ours.cross_entropy(x, x, ignore_index=0), ValueError, "ignore_index is 0"),
        (lambda x: ours.cross_entropy(x, x, reduction="max"), ValueError, "reduction is 'max'"),
        (lambda x: ours.cross_entropy(x, x, label_smoothing=2), ValueError, "label_smoothing is 2"),
        (lambda x: ours.max_pool1d(x, 4), ValueError, r"kernel_size\[0\] spans 4"),
        (lambda x: ours.max_pool1d(x, 2, 0), ValueError, "stride is 0"),
        (lambda x: ours.max_pool1d(x, 2, padding=2), ValueError, "padding is 2"),
        (lambda x: ours.max_pool2d(x, (1, 1, 1)), ValueError, "kernel_size is"),
        (lambda x: ours.avg_pool3d(x, 1), ValueError, "expected 4 or 5 axes"),
        (lambda x: ours.avg_pool2d(x, 1, divisor_override=0), ValueError, "divisor_override is 0"),
        (lambda x: ours.linear(x, [1.0]), TypeError, "weight is of type list"),
        (lambda x: ours.linear(x, None), TypeError, "weight is None"),
        (lambda x: ours.linear(x, x[0].double()), TypeError, "weight has type float64"),
        (lambda x: ours.linear(x, x[0].T), ValueError, r"\(N, 3\), since input has shape"),
        (lambda x: ours.linear(x, x), ValueError, r"weight has shape \(4, 5, 3\)"),
        (lambda x: ours.linear(x[0, 0, 0], x[0]), ValueError, r"input has shape \(\)"),
        (lambda x: ours.linear(x, x[0], x[0, 0]), ValueError, r"bias has shape \(3,\)"),
        (lambda x: ours.layer_norm(x, (5,)), ValueError, "normalized_shape is"),
        (lambda x: ours.layer_norm(x, (3,), eps=-1), ValueError, "eps is -1"),
        (lambda x: ours.batch_norm(x, None, None), ValueError, "running_mean or running_var"),
        (lambda x: ours.batch_norm(x, x[0, :, 0], x[0, 0]), ValueError, "running_var has shape"),
        (
            lambda x: ours.batch_norm(x[:1, :, 0], None, None, training=True),
            ValueError,
            "one value",
        ),
    ],
)
@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_bad_input_names_the_argument(call, error, message, where):
    x = torch.ones(ROWS, device=where)
    if where == "meta" and "holds" in message:
        assert call(x).is_meta  # A meta tensor holds nothing.
        return
    with pytest.raises(error, match=message):
        call(x)
