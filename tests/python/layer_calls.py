"""Calls of each layer, which run on our functions and on PyTorch's."""

import torch

import trueattn.torch.functional as ours

CLASSES = torch.tensor([[1, 4, -100], [0, 2, 2], [3, -100, 1], [4, 4, 0]])
ROWS, VOLUMES = (4, 5, 3), (2, 3, 5, 6, 7)


def cross_entropy(**options):
    return lambda f, x: f.cross_entropy(x, CLASSES.to(x.device), **options)


def weighted_cross_entropy(f, x):
    weight = torch.linspace(0.5, 2, 5).to(x)
    return f.cross_entropy(x, CLASSES.to(x.device), weight, label_smoothing=0.2)


def batch_norm_in_evaluation(f, x, weight):
    mean, variance = torch.linspace(0.5, 2, 10).to(x).view(2, 5)
    return f.batch_norm(x, mean, variance, weight)


# A call on either module, and the shapes of its trainable arguments.
CALLS = {
    "relu": (lambda f, x: f.relu(x), ROWS),
    "sigmoid": (lambda f, x: f.sigmoid(x), ROWS),
    "tanh": (lambda f, x: f.tanh(x), ()),
    "elu": (lambda f, x: f.elu(x, alpha=0.7), ROWS),
    "silu": (lambda f, x: f.silu(x.transpose(0, 2)), ROWS),
    "gelu": (lambda f, x: f.gelu(x), ROWS),
    "gelu_tanh": (lambda f, x: f.gelu(x, approximate="tanh"), ROWS),
    "relu_in_place": (lambda f, x: f.relu(x * 2, inplace=True), ROWS),
    "silu_in_place": (lambda f, x: f.silu(x * 2, inplace=True), ROWS),
    "softmax": (lambda f, x: f.softmax(x, dim=-2), ROWS),
    "softmax_of_scalar": (lambda f, x: f.softmax(x, dim=0), ()),
    "log_softmax": (lambda f, x: f.log_softmax(x.transpose(0, 1), 2), ROWS),
    "cross_entropy": (cross_entropy(), ROWS),
    "cross_entropy_sum": (cross_entropy(reduction="sum"), ROWS),
    "cross_entropy_none": (cross_entropy(reduction="none", label_smoothing=0.1), ROWS),
    "cross_entropy_weighted": (weighted_cross_entropy, ROWS),
    "cross_entropy_one_row": (lambda f, x: f.cross_entropy(x, CLASSES[0, 0].to(x.device)), (5,)),
    "cross_entropy_dense": (lambda f, x, t: f.cross_entropy(x, t, label_smoothing=0.1), ROWS, ROWS),
    "max_pool1d": (lambda f, x: f.max_pool1d(x, 2, 1, 1), ROWS),
    "max_pool2d": (lambda f, x: f.max_pool2d(x, (3, 2), 2, (1, 0), (1, 2), True), VOLUMES[1:]),
    "max_pool3d": (lambda f, x: f.max_pool3d(x, 2, ceil_mode=True), VOLUMES),
    "avg_pool1d": (lambda f, x: f.avg_pool1d(x, 2, 2, 1, True, False), (3, 7)),
    "avg_pool2d": (lambda f, x: f.avg_pool2d(x, 3, 2, 1, ceil_mode=True), VOLUMES[1:]),
    "avg_pool3d": (lambda f, x: f.avg_pool3d(x, (2,), divisor_override=3), VOLUMES),
    "layer_norm": (lambda f, x, w, b: f.layer_norm(x, (5, 3), w, b), ROWS, (5, 3), (5, 3)),
    "layer_norm_bare": (lambda f, x: f.layer_norm(x, [3], eps=0.1), ROWS),
    "rms_norm": (lambda f, x, w: f.rms_norm(x, (3,), w), ROWS, (3,)),
    "batch_norm": (lambda f, x, w, b: f.batch_norm(x, None, None, w, b, True), ROWS, (5,), (5,)),
    "batch_norm_in_evaluation": (batch_norm_in_evaluation, ROWS, (5,)),
    "linear": (lambda f, x, w, b: f.linear(x, w, b), ROWS, (6, 3), (6,)),
    "linear_transposed": (lambda f, x, w: f.linear(x.transpose(1, 2), w.T), ROWS, (5, 6)),
}
ONE_OF_EACH = ["gelu", "softmax", "cross_entropy", "max_pool2d", "avg_pool1d", "layer_norm"]
ONE_OF_EACH += ["linear"]


def random(*shapes, dtype=torch.float64, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    values = [torch.randn(shape, generator=generator).bfloat16() for shape in shapes]
    return [value.to(device, dtype).requires_grad_() for value in values]


def step(call, inputs):
    result = call(*inputs)
    (d_result,) = random(result.shape, dtype=result.dtype, device=result.device)
    return result, *torch.autograd.grad(result, inputs, d_result.detach())


def on(module, name):
    return lambda *inputs: CALLS[name][0](module, *inputs)


def network(x, weight, mean, variance, classes):
    x = ours.batch_norm(x, mean, variance, weight, training=True)
    x = ours.max_pool2d(ours.silu(x, inplace=True), 2, ceil_mode=True)
    x = ours.softmax(ours.relu(x), -1).square()
    x = ours.avg_pool2d(x, x.shape[2:]).flatten(1)
    x = ours.linear(x, weight.expand(5, 5), weight)
    return ours.cross_entropy(ours.layer_norm(x, x.shape[1:], weight), classes)
