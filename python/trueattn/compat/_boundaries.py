"""What the values of cumulative lengths say. They are read only where that costs no wait."""

from torch import Tensor

from trueattn.compat._packing import sequence_of_each_token
from trueattn.torch._private import assert_on_device
from trueattn.torch._runtime import is_plain


def _is_free_to_read(starts: Tensor) -> bool:
    return starts.is_cpu and is_plain(starts)


def check_order(name: str, starts: Tensor, total: int) -> None:
    """Raises ValueError. On a GPU or in compiled code, an assertion fails when it is reached."""
    is_ordered = (starts[0] >= 0) & (starts[-1] <= total) & (starts[1:] >= starts[:-1]).all()
    expected = "expected numbers that never fall, from 0 up to at most the number of tokens"
    if not _is_free_to_read(starts):
        assert_on_device(is_ordered, f"{name} is impossible; {expected}")
    elif not is_ordered:
        raise ValueError(f"{name} is {starts}; {expected}, {total}")


def may_have_gaps(q_starts: Tensor, kv_starts: Tensor) -> bool:
    """Whether a token before the last sequence's end may be in none, or in one with no partner."""
    if not (_is_free_to_read(q_starts) and _is_free_to_read(kv_starts)):
        return True
    is_one_sided = (q_starts.diff() == 0) != (kv_starts.diff() == 0)
    return bool(q_starts[0] > 0 or kv_starts[0] > 0 or is_one_sided.any())


def used_tokens(starts: Tensor, other_starts: Tensor, total: int) -> Tensor:
    """Whether each token is in a sequence that has tokens on the other side too."""
    # The last entry serves the tokens that are in no sequence.
    has_partner = other_starts.diff(append=other_starts[-1:]) > 0
    return has_partner[sequence_of_each_token(starts, total, len(starts) - 1)]
