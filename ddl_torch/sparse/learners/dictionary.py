"""The result type of the dictionary learners."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Dictionary:
    """A learned dictionary.

    Attributes:
        atoms: Unit atoms, (K, n).
        dual: Optional linear encoder, (K, n): `signals @ dual.mH` are linear codes.
        high: Optional paired atoms, (K, m): for codes over `atoms`, `codes @ high` predicts the
            paired signals.
    """

    atoms: Tensor
    dual: Tensor | None = None
    high: Tensor | None = None
