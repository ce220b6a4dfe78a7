"""The C ABI. Tuples follow the order of the operand table; failures become exceptions."""

from collections.abc import Callable
from typing import Any, TypeAlias

from trueattn._operands import Scalars

# Each item is None, a PyTorch tensor or a Layout.
_Arrays: TypeAlias = tuple[object, ...]
# With one, the backward pass is its tangent. With two, the forward tangent is of second order.
_Directions: TypeAlias = tuple[_Arrays, ...]
# The CUDA stream, the CPU's thread count (0 for the default), and the allocator of the workspace.
# The context's flags may follow.
_Allocate: TypeAlias = Callable[[int], object]
_Context: TypeAlias = tuple[int, int, _Allocate] | tuple[int, int, _Allocate, int]

def version() -> str: ...
def library_path() -> str: ...
def describe_device(type: int, id: int, /) -> str: ...
def call_counts() -> dict[str, int]: ...
def cpu_instruction_sets() -> list[str]: ...
def select_cpu_instruction_set(name: str | None) -> None: ...
def check_storage(name: str, tensor: object, /) -> None: ...
def attention_check(inputs: _Arrays, scalars: Scalars, /) -> None: ...
def attention_check_indices(inputs: _Arrays, scalars: Scalars, /) -> None: ...
def attention_forward(
    inputs: _Arrays, scalars: Scalars, outputs: _Arrays, context: _Context, /
) -> None: ...
def attention_shortcut(
    members: tuple[object, ...], inputs: _Arrays, numbers: tuple[object, ...], heads_first: bool, /
) -> Any: ...
def attention_backward_shortcut(
    members: tuple[object, ...],
    saved: _Arrays,
    scalars: Scalars,
    cotangents: _Arrays,
    trained: list[Any],
    /,
) -> Any: ...
def attention_backward(
    inputs: _Arrays,
    scalars: Scalars,
    outputs: _Arrays,
    gradients: _Arrays,
    directions: _Directions,
    context: _Context,
    /,
) -> None: ...
def attention_tangent(
    inputs: _Arrays,
    scalars: Scalars,
    outputs: _Arrays,
    directions: _Directions,
    results: _Arrays,
    context: _Context,
    /,
) -> None: ...
def attention_tangent_workspace(
    inputs: _Arrays,
    scalars: Scalars,
    outputs: _Arrays,
    directions: _Directions,
    results: _Arrays,
    threads: int,
    /,
) -> int: ...
def attention_forward_workspace(
    inputs: _Arrays, scalars: Scalars, outputs: _Arrays, threads: int, /
) -> int: ...
def attention_backward_workspace(
    inputs: _Arrays,
    scalars: Scalars,
    outputs: _Arrays,
    gradients: _Arrays,
    directions: _Directions,
    threads: int,
    /,
) -> int: ...
def dropout_words(
    arrays: _Arrays, seed: int, origin: tuple[int, ...], mapped_axes: int, context: _Context, /
) -> None: ...

# The layers take the fields of their structs by name. Without a context they only check them.
def softmax(backward: bool, context: _Context | None, /, **fields: object) -> None: ...
def cross_entropy(backward: bool, context: _Context | None, /, **fields: object) -> None: ...
def activation(backward: bool, context: _Context | None, /, **fields: object) -> None: ...
def pool(backward: bool, context: _Context | None, /, **fields: object) -> None: ...
def norm(backward: bool, context: _Context | None, /, **fields: object) -> None: ...
def linear(backward: bool, context: _Context | None, /, **fields: object) -> None: ...

# The forward pass on PyTorch's tensors, into a new one.
def linear_shortcut(members: tuple[object, ...], x_weight_and_bias: _Arrays, /) -> Any: ...
