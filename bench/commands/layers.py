"""A step of each layer, and the forward pass of `linear`, against torch.nn.functional's."""

import argparse
import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

import trueattn.torch.functional
from bench import measure, targets
from bench.report import Row, Table

MODULES = {"ours": trueattn.torch.functional, "torch": torch.nn.functional}
CROSS_ENTROPY_SPEEDUP = 2.0
CROSS_ENTROPY_MEMORY_SHARE = 0.5
COLUMNS = {
    "layer": "<26",
    "shape": "<18",
    "ours ms": ">8.2f",
    "torch ms": ">8.2f",
    "speedup": ">7.2f",
    "met": "<3",
}

TOKENS = (4096, 1024)
IMAGES = (32, 64, 56, 56)
# Input and output features: those of SmolLM2-135M, and of a larger model.
LINEAR_WEIGHTS = [(576, 192), (576, 576), (576, 1536), (1536, 576), (576, 49152), (4096, 4096)]
LINEAR_ROWS = (1, 4, 16, 512)


@dataclass
class Layer:
    """`call(module, x, *extra(x))` is the forward pass."""

    name: str
    shape: tuple[int, ...]
    call: Callable[..., Tensor]
    extra: Callable[[Tensor], Sequence[Tensor]] = lambda x: ()
    channels_last: bool = False


def _parameters(count: int) -> Callable[[Tensor], list[Tensor]]:
    return lambda x: [x.new_empty(x.shape[1]).normal_().requires_grad_() for _ in range(count)]


def _batch_state(x: Tensor) -> list[Tensor]:
    return [x.new_zeros(x.shape[1]), x.new_ones(x.shape[1]), *_parameters(2)(x)]


def _square_weight(x: Tensor) -> list[Tensor]:
    return [x.new_empty(x.shape[1], x.shape[1]).normal_().requires_grad_(), *_parameters(1)(x)]


def _classes(x: Tensor) -> list[Tensor]:
    return [torch.randint(x.shape[1], x.shape[:1], device=x.device)]


def _plain(name: str, shape: tuple[int, ...], *arguments: object, label: str = "") -> Layer:
    return Layer(label or name, shape, lambda module, x: getattr(module, name)(x, *arguments))


def _gelu_tanh(module: ModuleType, x: Tensor) -> Tensor:
    result: Tensor = module.gelu(x, approximate="tanh")
    return result


def _image_layers(channels_last: bool) -> Iterator[Layer]:
    for layer in (
        _plain("max_pool2d", IMAGES, 3, 2, 1, label="max 3x3/2"),
        _plain("max_pool2d", IMAGES, 2, label="max 2x2"),
        _plain("avg_pool2d", IMAGES, 3, 2, 1, label="mean 3x3/2"),
        _plain("avg_pool2d", IMAGES, 2, label="mean 2x2"),
        Layer("batch_norm", IMAGES, lambda f, *tensors: f.batch_norm(*tensors, True), _batch_state),
    ):
        layer.name += ", channels last" * channels_last
        layer.channels_last = channels_last
        yield layer


VOCABULARY = Layer(
    "cross_entropy", (4096, 50257), lambda f, *pair: f.cross_entropy(*pair), _classes
)
LAYERS = [
    *(_plain(name, TOKENS) for name in ("relu", "sigmoid", "tanh", "elu", "silu", "gelu")),
    Layer("gelu, tanh form", TOKENS, _gelu_tanh),
    _plain("softmax", TOKENS, -1),
    _plain("softmax", (32768, 128), -1, label="softmax, short rows"),
    _plain("softmax", TOKENS, 0, label="softmax, first axis"),
    _plain("log_softmax", TOKENS, -1),
    Layer("layer_norm", TOKENS, lambda f, x, *p: f.layer_norm(x, x.shape[1:], *p), _parameters(2)),
    Layer("rms_norm", TOKENS, lambda f, x, *p: f.rms_norm(x, x.shape[1:], *p), _parameters(1)),
    Layer("linear", (512, 576), lambda f, *tensors: f.linear(*tensors), _square_weight),
    _plain("max_pool1d", (32, 64, 2048), 2, label="max, 1 axis"),
    _plain("avg_pool1d", (32, 64, 2048), 2, label="mean, 1 axis"),
    _plain("max_pool3d", (4, 32, 32, 32, 32), 2, label="max, 3 axes"),
    *_image_layers(False),
    *_image_layers(True),
    Layer("cross_entropy, dense", TOKENS, VOCABULARY.call, lambda x: [torch.rand_like(x)]),
    VOCABULARY,
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("only", nargs="*", help="run the layers whose names start so")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])


def _steps(layer: Layer, dtype: torch.dtype, device: str) -> dict[str, measure.Call]:
    # Repeating a random piece fills a large tensor much sooner than drawing it all.
    x = torch.empty(layer.shape, dtype=dtype, device=device)
    x.unflatten(0, (-1, 4))[:] = torch.randn_like(x[:4])
    if layer.channels_last:
        x = x.contiguous(memory_format=torch.channels_last)
    inputs = [x.requires_grad_(), *layer.extra(x)]
    trained = [tensor for tensor in inputs if tensor.requires_grad]
    d_result = torch.randn_like(layer.call(MODULES["ours"], *inputs))

    def step(module: ModuleType) -> measure.Call:
        return lambda: torch.autograd.grad(layer.call(module, *inputs), trained, d_result)

    return {name: step(module) for name, module in MODULES.items()}


def _memory_table(steps: dict[str, measure.Call], device: str) -> Iterator[Table]:
    ours, theirs = (measure.peak_memory(step, device) for step in steps.values())
    if ours is not None and theirs:
        row = targets.verdict(
            "share of PyTorch's", ours / theirs, CROSS_ENTROPY_MEMORY_SHARE, at_most=True
        )
        note = (
            f"A step holds {ours / measure.MIB:.0f} MiB beyond its inputs, the gradient included; "
            f"PyTorch's holds {theirs / measure.MIB:.0f} MiB."
        )
        yield Table("Memory of cross-entropy", targets.VERDICT_COLUMNS, [row], note)


def _compared(name: str, shape: Sequence[int], seconds: dict[str, float]) -> Row:
    return {
        "layer": name,
        "shape": "x".join(map(str, shape)),
        **{f"{side} ms": 1e3 * time for side, time in seconds.items()},
        "speedup": seconds["torch"] / seconds["ours"],
    }


def _linear_table(args: argparse.Namespace) -> Table:
    # The CPU's target is for float32. Without dot products, PyTorch's 16-bit types take minutes.
    dtype = "float32" if args.device == "cpu" else args.dtype
    draw = functools.partial(torch.randn, dtype=getattr(torch, dtype), device=args.device)
    rows: list[Row] = []
    for inputs, outputs in LINEAR_WEIGHTS:
        weight = draw(outputs, inputs)
        for count in LINEAR_ROWS:
            x = draw(count, inputs)
            calls = {name: functools.partial(f.linear, x, weight) for name, f in MODULES.items()}
            narrow = x.bfloat16(), weight.bfloat16()
            calls["ours bfloat16"] = functools.partial(MODULES["ours"].linear, *narrow)
            seconds = measure.interleaved_times(calls, args.device, args.rounds)
            row = _compared("linear", (count, inputs, outputs), seconds)
            rows.append({**row, "met": targets.linear_is_met(row["speedup"], count, args.device)})
    columns = COLUMNS | dict.fromkeys(("ours ms", "torch ms", "ours bfloat16 ms"), ">8.3f")
    note = "A shape is rows x input features x output features."
    return Table(f"Linear: a {dtype} forward pass", columns, rows, note)


def _keep_freed_memory() -> None:
    """Otherwise chance decides whose results glibc gives back and takes again, page by page."""
    trim_threshold, mmap_threshold = -1, -3
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(trim_threshold, 1024 * measure.MIB)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 * measure.MIB)


def run(args: argparse.Namespace) -> Iterator[Table]:
    _keep_freed_memory()
    prefixes = tuple(args.only or [""])
    rows: list[Row] = []
    memory: list[Table] = []
    for layer in LAYERS:
        if not layer.name.startswith(prefixes):
            continue
        steps = _steps(layer, getattr(torch, args.dtype), args.device)
        seconds = measure.interleaved_times(steps, args.device, args.rounds)
        row = _compared(layer.name, layer.shape, seconds)
        bounds = {VOCABULARY.name: CROSS_ENTROPY_SPEEDUP, "linear": targets.CPU_LINEAR_SPEEDUP}
        rows.append({**row, "met": row["speedup"] >= bounds.get(layer.name, 1)})
        if layer is VOCABULARY:
            memory += _memory_table(steps, args.device)
    yield Table(f"Layers: a {args.dtype} step", COLUMNS, rows)
    yield from memory
    if "linear".startswith(prefixes):
        yield _linear_table(args)
