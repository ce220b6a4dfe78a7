"""What the primitives ask of a back end."""

from collections.abc import Mapping
from typing import Any, Protocol

from trueattn._arrays import Arrays
from trueattn._operands import Scalars


class Backend(Protocol):
    """Computes one device's share of a validated call, while a primitive is lowered.

    Every array has all of q's batch axes, of size 1 where it is shared. `results` holds the type of
    each array to return. A gradient is summed over the axes on which its type has size 1.
    """

    def forward(self, inputs: Arrays, scalars: Scalars, results: Mapping[str, Any]) -> Arrays: ...

    def backward(self, arrays: Arrays, scalars: Scalars, results: Mapping[str, Any]) -> Arrays:
        """`arrays` holds the inputs, the saved outputs, `d_out` and perhaps `d_lse`."""

    def tangent(self, arrays: Arrays, scalars: Scalars, results: Mapping[str, Any]) -> Arrays:
        """That of the backward pass if `arrays` holds `d_out`, else that of the forward pass.

        It also holds the inputs, the saved outputs, and tangents with their inputs' shapes.
        """

    def dropout_words(
        self, seeds: Any, origins: Any, heads: int, q_len: int, kv_len: int, starts: Arrays
    ) -> Arrays:
        """The inputs `q_dropout_words` and `kv_dropout_words`, given any starts."""
