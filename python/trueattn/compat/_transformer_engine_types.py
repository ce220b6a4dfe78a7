"""TransformerEngine's enums and `SequenceDescriptor`."""

import dataclasses
import enum
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

Pair = tuple[jax.Array, jax.Array]
Member = TypeVar("Member", bound=enum.Enum)


def check_member(name: str, value: object, kind: type[enum.Enum]) -> None:
    if not isinstance(value, kind):
        module = "trueattn.compat.transformer_engine"
        raise TypeError(f"{name} is {value!r}; expected a member of {module}.{kind.__name__}")


def _look_up(name: str, text: object, members: dict[str, Member]) -> Member:
    if not isinstance(text, str) or text not in members:
        raise ValueError(f"{name} is {text!r}; expected one of {list(members)}")
    return members[text]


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


def canonicalize_attn_mask_type(attn_mask_type: str) -> AttnMaskType:
    """The member for a name such as "padding_causal"."""
    names = {member.name.lower().removesuffix("_mask"): member for member in AttnMaskType}
    names["no_mask"] = names.pop("no")
    names["causal_padding"] = AttnMaskType.PADDING_CAUSAL_MASK
    names["bottom_right_causal"] = AttnMaskType.CAUSAL_BOTTOM_RIGHT_MASK
    for name in (
        "causal_padding_bottom_right",
        "bottom_right_causal_padding",
        "bottom_right_padding_causal",
    ):
        names[name] = AttnMaskType.PADDING_CAUSAL_BOTTOM_RIGHT_MASK
    return _look_up("attn_mask_type", attn_mask_type, names)


class AttnSoftmaxType(enum.Enum):
    """No sink, a sink of logit 0, or the trainable sink `softmax_offset`."""

    VANILLA_SOFTMAX = enum.auto()
    OFF_BY_ONE_SOFTMAX = enum.auto()
    LEARNABLE_SOFTMAX = enum.auto()

    @classmethod
    def from_str(cls, softmax_type: str) -> "AttnSoftmaxType":
        """The member for "vanilla", "off_by_one" or "learnable"."""
        names = {member.name.lower().removesuffix("_softmax"): member for member in cls}
        return _look_up("softmax_type", softmax_type, names)


class QKVFormat(enum.Enum):
    """The order of the axes. No layout has SBHD, as in the original."""

    SBHD = enum.auto()
    BSHD = enum.auto()
    THD = enum.auto()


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

    def get_qkv_format(self) -> QKVFormat:
        return QKVFormat.THD if self.is_thd() else QKVFormat.BSHD

    def to_qkvpacked(self) -> "QKVLayout":
        return QKVLayout.T3HD if self.is_thd() else QKVLayout.BS3HD

    def to_kvpacked(self) -> "QKVLayout":
        return QKVLayout.THD_T2HD if self.is_thd() else QKVLayout.BSHD_BS2HD

    def to_separate(self) -> "QKVLayout":
        return QKVLayout.THD_THD_THD if self.is_thd() else QKVLayout.BSHD_BSHD_BSHD


class CPStrategy(enum.Enum):
    """The original's ways to do context parallelism. All give one result, and run as a ring."""

    DEFAULT = 0
    ALL_GATHER = 1
    RING = 2


class ReorderStrategy(enum.Enum):
    """The balanced orders: trueattn's zigzag, and stripes that are dealt to the devices in turn."""

    DualChunkSwap = 0
    Striped = 1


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
