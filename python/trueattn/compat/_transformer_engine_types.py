"""TransformerEngine's enums and `SequenceDescriptor`."""

import dataclasses
import enum
from typing import Any

import jax
import jax.numpy as jnp

Pair = tuple[jax.Array, jax.Array]


class AttnBiasType(enum.Enum):
    """Whether the bias is added before the scores are scaled, or after."""

    NO_BIAS = enum.auto()
    PRE_SCALE_BIAS = enum.auto()
    POST_SCALE_BIAS = enum.auto()


class AttnMaskType(enum.Enum):
    """Causality starts at the top left, unless the name says otherwise."""

    NO_MASK = enum.auto()
    PADDING_MASK = enum.auto()
    CAUSAL_MASK = enum.auto()
    PADDING_CAUSAL_MASK = enum.auto()
    CAUSAL_BOTTOM_RIGHT_MASK = enum.auto()
    PADDING_CAUSAL_BOTTOM_RIGHT_MASK = enum.auto()

    def is_causal(self) -> bool:
        return "CAUSAL" in self.name

    def is_padding(self) -> bool:
        return "PADDING" in self.name

    def is_bottom_right(self) -> bool:
        return "BOTTOM_RIGHT" in self.name


class AttnSoftmaxType(enum.Enum):
    """No sink, a sink of logit 0, or the trainable sink `softmax_offset`."""

    VANILLA_SOFTMAX = enum.auto()
    OFF_BY_ONE_SOFTMAX = enum.auto()
    LEARNABLE_SOFTMAX = enum.auto()


class QKVLayout(enum.Enum):
    """How q, k and v are stacked. In the T layouts a batch entry holds several sequences."""

    BS3HD = enum.auto()
    BSHD_BS2HD = enum.auto()
    BSHD_BSHD_BSHD = enum.auto()
    T3HD = enum.auto()
    THD_T2HD = enum.auto()
    THD_THD_THD = enum.auto()

    def is_qkvpacked(self) -> bool:
        return "3" in self.name

    def is_kvpacked(self) -> bool:
        return "2" in self.name

    def is_separate(self) -> bool:
        return not (self.is_qkvpacked() or self.is_kvpacked())

    def is_thd(self) -> bool:
        return self.name.startswith("T")


class CPStrategy(enum.Enum):
    """The original's ways to do context parallelism. All give one result, and run as a ring."""

    DEFAULT = 0
    ALL_GATHER = 1
    RING = 2


def _pair(name: str, value: Any) -> Pair:
    if value is None:
        raise ValueError(f"{name} is None; expected an array, or a (query, key) pair of arrays")
    arrays = value if isinstance(value, tuple) else (value, value)
    if len(arrays) != 2:
        raise ValueError(f"{name} has {len(arrays)} items; expected a (query, key) pair of arrays")
    return jnp.asarray(arrays[0]), jnp.asarray(arrays[1])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SequenceDescriptor:
    """Where the sequences of a batch lie. Each field is a (query, key) pair.

    The constructors also take one array for both.
    """

    seqlens: Pair | None = None
    seq_offsets: Pair | None = None
    segment_ids: Pair | None = None
    segment_pos: Pair | None = None

    @classmethod
    def from_seqlens(cls, seqlens: jax.Array | Pair) -> "SequenceDescriptor":
        """One sequence for each batch entry: lengths of shape (B)."""
        return cls(seqlens=_pair("seqlens", seqlens))

    @classmethod
    def from_seqlens_and_offsets(
        cls, seqlens: jax.Array | Pair, seq_offsets: jax.Array | Pair
    ) -> "SequenceDescriptor":
        """Packed sequences: lengths, (B, n), and starts, (B, n + 1). Unused entries are -1."""
        return cls(seqlens=_pair("seqlens", seqlens), seq_offsets=_pair("seq_offsets", seq_offsets))

    @classmethod
    def from_segment_ids_and_pos(
        cls, segment_ids: jax.Array | Pair, segment_pos: jax.Array | Pair | None = None
    ) -> "SequenceDescriptor":
        """Each token's sequence, where 0 is padding, and its position in it: both (B, length)."""
        ids, positions = _pair("segment_ids", segment_ids), _pair("segment_pos", segment_pos)
        return cls(segment_ids=ids, segment_pos=positions)
