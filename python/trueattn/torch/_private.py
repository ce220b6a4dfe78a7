"""The private names of PyTorch that this front end needs, none of which has a public form.

Nothing works without those that come before `_find`. The others have a fallback where one can be.
"""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.utils import _pytree

# Operators that serve one level of `torch.func` at a time; `_registration` says why.

SingleLevelFunction = torch.autograd.function._SingleLevelFunction
allow_single_level_functions = enable_single_level_autograd_function
compiled_autograd_key = torch.autograd.Function._compiled_autograd_key
below_autograd = torch._C._AutoDispatchBelowAutograd
outside_transforms = torch._C._DisableFuncTorch
is_forward_grad_enabled = torch._C._is_fwd_grad_enabled
set_forward_grad_enabled = forward_ad._set_fwd_grad_enabled
autograd_nodes_made: Callable[[], int] = torch._C._autograd._get_sequence_nr
# Unlike `torch.compiler.disable`, this does not import the compiler.
disable_compiler = _disable_dynamo

# A tensor subclass that has no memory of its own.

make_wrapper = Tensor._make_wrapper_subclass
no_torch_function: Any = torch._C._disabled_torch_function_impl
to_copy = torch.ops.aten._to_copy.default
tree_map_only = _pytree.tree_map_only


def runs_while_compiling(function: Callable[[], None]) -> Callable[[], None]:
    """`torch.compiler.assume_constant_result`, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def with_side_effects(function: Callable[..., Any], *arguments: Any) -> Any:
    """Within a compiled checkpoint, even entering and leaving a mode counts as an unsafe effect."""
    unchecked = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
    return unchecked(function, *arguments)


@functools.cache
def compile_operators_of(cls: type, refusal: Callable[[str], Exception]) -> None:
    """Makes `torch.compile` call the operators of an instance x where it would not.

    With a symbolic n it fails at `x < n`, and takes `x == n` to be False. Version 2.10 also fails
    at `~x` and `n & x`. An autograd.Function on x would lose its backward, and gets the `refusal`.
    """
    variables: Any = sys.modules["torch._dynamo.variables"]

    def is_instance(x: Any) -> bool:
        return isinstance(x, kinds[0]) and issubclass(x.python_type(), cls)

    def ask(method: str, step: int, translator: Any, *operands: Any) -> Any:
        own, *others = operands[::step]
        if is_instance(own):
            return own.call_method(translator, f"__{method}__", others, {})
        return None

    kinds = (variables.UserDefinedObjectVariable, variables.SymNodeVariable)
    builtin = variables.BuiltinVariable
    mirrors = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
    for name, mirror in {**mirrors, "and": "rand", "or": "ror", "xor": "rxor"}.items():
        rules = builtin._binop_handlers().setdefault(getattr(operator, f"__{name}__"), [])
        for method, step in ((name, 1), (mirror, -1)):
            rules.insert(0, (kinds[::step], functools.partial(ask, method, step)))
    if not hasattr(builtin, "call_invert"):
        builtin.call_invert = lambda _, translator, x: ask("invert", 1, translator, x)
    builtin.call_function_handler_cache.clear()

    call_apply = variables.AutogradFunctionVariable.call_apply

    def checked_apply(function: Any, translator: Any, args: Any, kwargs: Any) -> Any:
        if torch.is_grad_enabled() and any(map(is_instance, (*args, *kwargs.values()))):
            raise refusal("an autograd.Function")
        return call_apply(function, translator, args, kwargs)

    variables.AutogradFunctionVariable.call_apply = checked_apply


def redistributes_twice() -> bool:
    """Whether the backward pass of a DTensor's `redistribute` has one too."""
    module = sys.modules["torch.distributed.tensor._redistribute"]
    return hasattr(module, "NestedRedistribute") or torch.__version__ > "2.16"


def process_group_named(name: Any) -> Any:
    """An operator cannot take a process group, so it takes the group's name."""
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[attr-defined, unused-ignore]


def assert_on_device(holds: Tensor, message: str) -> None:
    """Fails when the device reaches it, so the host does not wait."""
    torch._assert_async(holds, message)


def ragged_axis(jagged: Any) -> int:
    return jagged._ragged_idx  # type: ignore[no-any-return]


def with_values(jagged: Any, values: Tensor) -> Tensor:
    """The same sequences, along axis 1. The public constructor warns whenever it is traced."""
    from torch.nested._internal.nested_tensor import nested_view_from_values_offsets_lengths

    return nested_view_from_values_offsets_lengths(  # type: ignore[no-any-return]
        values,
        jagged.offsets(),
        jagged.lengths(),
        min_seqlen=jagged._maybe_min_seqlen,
        max_seqlen=jagged._maybe_max_seqlen,
    )


def draw_seed_on_host() -> int:
    """From the CPU's generator, also where torchax's mode would serve the draw."""
    with torch._C._DisableTorchDispatch():  # type: ignore[attr-defined, unused-ignore]
        return int(torch.randint(2**63 - 1, (), device="cpu"))


def _find(path: str, fallback: Any) -> Any:
    """`torch.<path>`, in modules that are loaded already."""
    found: Any = torch
    for name in path.split("."):
        found = vars(found).get(name) if found is torch else getattr(found, name, None)
    return fallback if found is None else found


# The eager fast path. Where a name is missing, the answer is the one that takes the slow route.


def _yes(*_: object) -> bool:
    return True


# Also true under a dispatch mode, and for sparse and meta tensors.
is_subclass_like: Callable[[Tensor], bool] = _find("_C._dispatch_isTensorSubclassLike", _yes)
is_zero_tensor: Callable[[Tensor], bool] = _find("Tensor._is_zerotensor", _yes)
transforms_are_active: Callable[[], bool] = _find("_C._are_functorch_transforms_active", _yes)
is_jit_tracing: Callable[[], bool] = _find("_C._is_tracing", _yes)
has_function_mode: Callable[[], bool] = _find("_C._is_torch_function_mode_enabled", _yes)
autocasts: Callable[[], bool] = _find("_C._is_any_autocast_enabled", _yes)
current_cuda_stream: Callable[[int], int] = _find(
    "_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)


_is_in_autograd_kernel = _find("_C._functorch.get_single_level_autograd_function_allowed", _yes)


def is_in_dual_level() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


def may_have_tangents() -> bool:
    """A compiled program enters its dual level without telling Python, but calls our operators."""
    return is_in_dual_level() or _is_in_autograd_kernel() or transforms_are_active()


def has_tangent(*tensors: Tensor | None) -> bool:
    return may_have_tangents() and any(
        forward_ad.unpack_dual(x, level=0).tangent is not None
        for x in tensors
        if x is not None and x.layout is torch.strided
    )


def version_of(tensor: Tensor) -> int:
    """It grows with each change in place."""
    return tensor._version


def is_profiling() -> bool:
    return getattr(torch.autograd.profiler, "_is_profiler_enabled", True)


# Unlike `record_function`, this makes an operator's entry in a profile, with the inputs' shapes.
record_operator: Callable[[str, list[Any]], contextlib.AbstractContextManager[Any]] = _find(
    "_C._profiler._RecordFunctionFast", lambda name, _: torch.profiler.record_function(name)
)


# Questions about a call.

# Whether this is a cotangent under `is_grads_batched`, which predates `torch.vmap`.
is_legacy_batched: Callable[[Tensor], bool] = _find(
    "_C._functorch.is_legacy_batchedtensor", lambda tensor: False
)
_interpreters = _find("_C._functorch.get_interpreter_stack", list)


def map_legacy_batch(rule: Callable[..., Any], arguments: Sequence[Any]) -> list[Tensor]:
    """Applies rule(size, dims, *arguments), a vmap rule, to the innermost level of such tensors."""
    level = torch._C._vmapmode_increment_nesting() - 1
    torch._C._vmapmode_decrement_nesting()
    for level in range(level, -1, -1):  # noqa: B020
        # A tensor without that level would get an axis of the size that is passed.
        plain = {
            at: own
            for at, x in enumerate(arguments)
            if isinstance(x, Tensor)
            and is_legacy_batched(x)
            and len(own := torch._remove_batch_dim(x, level, 0, 0))
        }
        if plain:
            dims = [0 if at in plain else None for at in range(len(arguments))]
            results = rule(
                len(plain[min(plain)]), dims, *[plain.get(at, x) for at, x in enumerate(arguments)]
            )
            return [torch._add_batch_dim(x, 0, level) for x in results]
    raise NotImplementedError("the batch of gradients is empty; expected at least one")


def active_transforms() -> list[str]:
    """The kind of each `torch.func` transform around this call: "Vmap", "Grad", "Jvp", ..."""
    return [interpreter.key().name for interpreter in _interpreters() or ()]


def example_value(size: Any) -> Any:
    """What a symbolic size was when it was traced; None if that depends on data."""
    if isinstance(size, Tensor):  # As under `torch.jit.trace`.
        return int(size)
    return getattr(size.node, "hint", None) if isinstance(size, torch.SymInt) else size


def has_autocast_rule(operator: str, device_type: str) -> bool:
    has_kernel = _find("_C._dispatch_has_kernel_for_dispatch_key", lambda *_: False)
    return bool(has_kernel(f"aten::{operator}", f"Autocast{device_type.upper()}"))


def context_parallel_balances_load() -> bool | None:
    """Whether PyTorch's context parallelism has reordered the tokens; None if it is off."""
    from torch.distributed.tensor import DTensor

    handlers: Any = DTensor._op_dispatcher._custom_op_handlers
    handler = handlers.get(torch.ops.aten._scaled_dot_product_flash_attention.default)
    return None if handler is None else handler.__globals__["_cp_options"].enable_load_balance


# What `patch` takes over.

# The function itself, whatever has been put in its place in `torch.nn.functional`.
pytorch_attention: Callable[..., Tensor] = _find(
    "_C._nn.scaled_dot_product_attention", torch.nn.functional.scaled_dot_product_attention
)
# The module, class and name of what serves a subclass's call without reaching the operator.
CAUSAL_BIAS_ATTENTION = ("torch.nn.attention.bias", "CausalBias", "_dispatch")
JAGGED_ATTENTION = ("torch.nested._internal.ops", None, "jagged_scaled_dot_product_attention")
# The module of `varlen_attn`, and its operators in `torch.ops.torch_attn`. 2.10 lacks the second.
VARLEN_MODULE = "torch.nn.attention.varlen"
VARLEN_OPERATORS = ("_varlen_attn", "_varlen_attn_out")


def parameters_of(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def hide_from_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `disable_compiler`, but no call imports the compiler or passes through a wrapper."""
    try:
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        return disable_compiler(function)
    return function


def scoped_library(namespace: str) -> contextlib.AbstractContextManager[torch.library.Library]:
    """A library whose kernels go at the end of the block, and not when it is collected."""
    return torch.library._scoped_library(namespace, "IMPL")


@contextlib.contextmanager
def export_kernel(operator: Any, kernel: Callable[..., Any]) -> Iterator[None]:
    """Has `torch.export` trace `kernel(record, ...)`, where `record(...)` records the operator."""
    resolve = getattr(operator, "_get_dispatch", None)

    def resolve_with_kernel(key: Any) -> Any:
        found = resolve(key)  # type: ignore[misc]
        is_recorded = key == torch.DispatchKey.PreDispatch and callable(found)
        return functools.partial(kernel, found) if is_recorded else found

    operator._get_dispatch = resolve_with_kernel
    try:
        yield
    finally:
        del operator._get_dispatch


@contextlib.contextmanager
def compile_cache_suffix(suffix: str) -> Iterator[None]:
    """Sets what is compiled meanwhile apart in the caches on disk."""
    config: Any = torch.compiler.config
    tag = config.cache_key_tag + suffix
    entry = getattr(config, "_config", {}).get("cache_key_tag")
    if entry is None or not hasattr(entry, "env_value_force"):
        with config.patch(cache_key_tag=tag):  # The public setting holds for one thread only.
            yield
        return
    before, entry.env_value_force = entry.env_value_force, tag
    try:
        yield
    finally:
        entry.env_value_force = before


def guard_compiled_code(holds: Callable[[], bool], reason: str) -> None:
    """What was compiled since the last call runs only while `holds()`, and else compiles anew."""
    dynamo = sys.modules.get("torch._dynamo")
    if dynamo is None:
        return
    try:
        entries_of = dynamo.eval_frame._debug_get_cache_entry_list
        codes = [reference() for reference in dynamo.convert_frame.input_codes.seen]
        for entry in [entry for code in codes if code is not None for entry in entries_of(code)]:
            guards = entry.guard_manager
            if guards.root is not None and not hasattr(guards, "guarded_by_trueattn"):
                guards.guarded_by_trueattn = True
                try:
                    guards.root.add_epilogue_lambda_guard(lambda _: holds(), [reason], None)
                except TypeError:  # Older releases take no stack.
                    guards.root.add_epilogue_lambda_guard(lambda _: holds(), [reason])
    except (AttributeError, TypeError):
        torch.compiler.reset()
