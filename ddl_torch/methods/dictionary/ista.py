"""The pairs of `dual_dictionary` under a fixed number of ISTA steps."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ddl_torch.errors import InputError
from ddl_torch.methods.dictionary.dual_dictionary import DictionarySettings, DualDictionary


@dataclass(frozen=True)
class IstaSettings(DictionarySettings):
    """The settings of `ista`. `coder` is used only to fit the pairs; ISTA applies them."""

    threshold: float = 0.03

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.coder in ("lista", "linear"):
            raise InputError(f"coder={self.coder} belongs to method=dual_dictionary.")


class IstaDictionary(DualDictionary):
    """The pairs of `dual_dictionary`, coded by unrolled ISTA."""

    name = "ista"
    Settings = IstaSettings

    def apply_pair(self, planes: Tensor, sigma: Tensor, index: int) -> Tensor:
        return self.pairs[index](planes, sigma, replace(self.build_coder(index), name="ista"))

    def search_space(self) -> dict[str, list[Any]]:
        return self.build_local_search_space("threshold")
