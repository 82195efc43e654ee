"""The unrolled loop and its parts: an initialiser, a prior, a data step and a schedule."""

from ddl_torch.methods.unrolled.base import Unrolled
from ddl_torch.methods.unrolled.settings import UnrolledSettings

__all__ = ["Unrolled", "UnrolledSettings"]
