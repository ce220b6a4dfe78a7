"""Has T5, Swin and BEiT hand their attention a table in place of the expanded position bias.

A module gets a subclass of its class, as under `torch.nn.utils.parametrize`. Unlike a method set on
the instance, that survives `DataParallel`. Under another attention it does what its base does.
"""

import functools
import inspect
import sys
from collections.abc import Iterator
from typing import Any, TypeVar, cast

import torch
import transformers
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedConfig, PreTrainedModel

from trueattn.compat._transformers.internals import IMPLEMENTATION
from trueattn.compat._transformers.tables import Diagonals, Grid, grid_codes
from trueattn.compat._transformers.watch import NAME
from trueattn.torch import _private

Model = TypeVar("Model", bound=PreTrainedModel)

_CONFIG = "_trueattn_config"


class _Fused:
    def _is_fusing(self) -> bool:
        return bool(getattr(getattr(self, _CONFIG), IMPLEMENTATION) == NAME)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle could not find the subclass by its name."""
        return _new, type(self).__bases__, self.__getstate__()


class _T5(_Fused):
    """The bias goes from layer to layer through checkpoints, so it stays one plain tensor.

    That is (1, H, 1, T + S - 1), the diagonals, or has no elements where the model would use zeros.
    """

    def compute_bias(
        self: Any, query_length: int, key_length: int, device: Any = None, past_seen_tokens: Any = 0
    ) -> Any:
        base: Any = super()
        if not self._is_fusing() or query_length <= 1:
            return base.compute_bias(query_length, key_length, device, past_seen_tokens)
        # The last query's row, if there were so many more keys.
        more = query_length - 1
        return base.compute_bias(1, key_length + more, device, past_seen_tokens + more).contiguous()

    def forward(self: Any, *args: Any, **keywords: Any) -> Any:
        lacks_bias = "position_bias" in keywords and keywords["position_bias"] is None
        if lacks_bias and not self.has_relative_attention_bias and self._is_fusing():
            states = args[0] if args else keywords["hidden_states"]
            keywords["position_bias"] = states.new_empty(1, 1, 1, 0)
        base: Any = super()
        return base.forward(*args, **keywords)


class _WithNoBias:
    """Shows a layer to its own `forward` as one whose `compute_bias` gives None."""

    has_relative_attention_bias = True

    def __init__(self, layer: Module) -> None:
        self.layer = layer

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layer, name)

    def compute_bias(self, *_: Any, **__: Any) -> None:
        return None


class _UMT5(_T5):
    """Its layers take no bias from outside."""

    def forward(self: Any, *args: Any, **keywords: Any) -> Any:
        layer = self
        if not self.has_relative_attention_bias and self._is_fusing():
            layer = _WithNoBias(self)
        return self._trueattn_base.forward(layer, *args, **keywords)


class _Swin(_Fused):
    def forward(self: Any) -> Any:
        base: Any = super()
        if not self._is_fusing():
            return base.forward()
        table = self.relative_position_bias_table
        height, width = self.window_size
        codes, center = grid_codes(height, width, table.device)
        return Grid(table.T.contiguous(), codes + center, codes)


class _Beit(_Fused):
    def forward(
        self: Any, window_size: Any, interpolate_pos_encoding: bool = False, dim_size: Any = None
    ) -> Any:
        height, width = window_size
        # Only then is the expanded bias itself resized.
        is_resized = interpolate_pos_encoding and dim_size != height * width + 1
        if not self._is_fusing() or is_resized or _private.is_jit_tracing():
            base: Any = super()
            return base.forward(window_size, interpolate_pos_encoding, dim_size)
        table = self.relative_position_bias_table.T
        # BEiT reads its stored distances with the width first.
        stored = table[None, :, :-3].unflatten(2, [2 * side - 1 for side in self.window_size[::-1]])
        size = (2 * height - 1, 2 * width - 1)
        patches = torch.nn.functional.interpolate(stored, size, mode="bilinear")[0].flatten(1)
        # The class token has one entry as a query, one as a key and one as both. Repeated after the
        # patches' entries, these too lie at a difference of two codes.
        codes, center = grid_codes(height, width, table.device)
        count = patches.shape[1]
        repeated = [table[:, at, None].expand(-1, center + 1) for at in (-3, -2, -1)]
        rows = torch.nn.functional.pad(codes + center, (1, 0), value=count + center)
        columns = torch.nn.functional.pad(codes, (1, 0), value=-count - 1)
        return Grid(torch.cat([patches, *repeated], 1), rows, columns)


_KINDS: dict[str, type] = {
    "T5Attention": _T5,
    "MT5Attention": _T5,
    "LongT5Attention": _T5,
    "Pix2StructTextAttention": _T5,
    "Pop2PianoAttention": _T5,
    "SwitchTransformersAttention": _T5,
    "UdopAttention": _T5,
    "UMT5Attention": _UMT5,
    "SwinRelativePositionBias": _Swin,
    "BeitRelativePositionBias": _Beit,
}


@functools.cache
def _subclass(kind: type, base: type) -> type:
    """transformers finds layers by the names of their classes and files."""
    members = {"__module__": base.__module__, "_trueattn_base": base}
    return type(base.__name__, (kind, base), members)


def _new(kind: type, base: type) -> Any:
    return object.__new__(_subclass(kind, base))


def _modules(module: Module, config: Any) -> Iterator[tuple[Module, Any]]:
    """Each with the config that chooses its attention."""
    own = vars(module).get("config")
    config = own if isinstance(own, PreTrainedConfig) else config
    yield module, config
    for child in module.children():
        yield from _modules(child, config)


def _parameters(cls: type, method: str) -> list[str] | None:
    found = getattr(cls, method, None)
    return None if found is None else list(inspect.signature(found).parameters)


def _kind_of(module: Module) -> type | None:
    cls = type(module)
    known = [x for x in cls.__mro__ if x.__module__.startswith("transformers.models.")]
    stock = next((x for x in known[::-1] if x.__name__ in _KINDS), None)
    if stock is None:
        return None
    kind = _KINDS[stock.__name__]
    if isinstance(module, _Fused):
        return kind
    hook = "compute_bias" if issubclass(kind, _T5) else "forward"
    has_interface = hasattr(sys.modules[stock.__module__], "ALL_ATTENTION_FUNCTIONS")
    if not has_interface or _parameters(stock, hook) != _parameters(kind, hook):
        raise NotImplementedError(
            f"{stock.__name__} of transformers {transformers.__version__} cannot hand its position "
            "bias to trueattn; expected the form that it has in transformers 5.27"
        )
    for name in (hook, "forward"):
        if getattr(cls, name) is not getattr(stock, name):
            raise NotImplementedError(
                f"{cls.__name__} has its own {name}; expected that of {stock.__name__}"
            )
    return kind


def fuse_position_bias(model: Model) -> Model:
    """Switches `model`, in place, to trueattn with its position bias as a table, and returns it.

    The bias of the T5 family, Swin or BEiT is then looked up inside the kernels, and never expanded
    to queries x keys. Parameters, `state_dict` and results stay as they are.

    Raises:
        ValueError: The model has no such bias.
        NotImplementedError: Its layers, or this release of transformers, compute it otherwise.
    """
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model is of type {type(model).__name__}; expected a PreTrainedModel")
    kinds = [(x, config, _kind_of(x)) for x, config in _modules(model, model.config)]
    found = [(module, config, kind) for module, config, kind in kinds if kind is not None]
    if not found:
        raise ValueError(
            f"{type(model).__name__} has no position bias to fuse in transformers "
            f"{transformers.__version__}; expected that of the T5 family, Swin or BEiT, as in 5.27"
        )
    if any(getattr(config, IMPLEMENTATION) != NAME for _, config, _ in found):
        model.set_attn_implementation(NAME)
    for module, config, kind in found:
        # transformers may leave out the copies of the config that T5's stacks hold.
        setattr(config, IMPLEMENTATION, NAME)
        setattr(module, _CONFIG, config)
        if not isinstance(module, _Fused):
            module.__class__ = _subclass(kind, cast(type, type(module)))
    return model


def as_diagonals(
    module: Module, bias: Tensor, q_len: int, kv_len: int
) -> Diagonals | Tensor | None:
    """What a layer's `position_bias` stands for."""
    if not isinstance(module, _T5) or bias.ndim != 4 or bias.shape[2] != 1:
        return bias
    if bias.shape[3] == 0:
        return None
    is_table = q_len > 1 and bias.shape[0] == 1 and bias.shape[3] == q_len + kv_len - 1
    return Diagonals(bias[0, :, 0], q_len) if is_table else bias
