"""The pairs of `dual_dictionary` under learned ISTA, trained end to end."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from ddl_torch.methods.dictionary.dual_dictionary import DualDictionary
from ddl_torch.methods.dictionary.ista import IstaSettings
from ddl_torch.networks import Lista
from ddl_torch.tasks import Example, Task


@dataclass(frozen=True)
class ListaSettings(IstaSettings):
    """The settings of `lista`. Thresholds and step sizes are always trained.

    Attributes:
        learn_steps: Whether each step has a trainable matrix, as in LISTA. False is unrolled ISTA.
        learn_atoms: Whether training updates the fitted dictionary pairs.
        tied: Whether all steps share their matrix and thresholds.
        convolutional: Whether atoms act as filters, so that overlapping patches share one residual.
    """

    atoms: int = 128
    threshold: float = 0.1
    ista_steps: int = 3
    learn_steps: bool = True
    learn_atoms: bool = True
    tied: bool = False
    convolutional: bool = False


class ListaDictionary(DualDictionary):
    """Dictionary pairs under LISTA, trained end to end from K-SVD."""

    name = "lista"
    Settings = ListaSettings
    constructor_settings = (
        *DualDictionary.constructor_settings,
        *("ista_steps", "learn_steps", "learn_atoms", "tied"),
    )
    recipe = "lista"

    def __init__(
        self, settings: ListaSettings | None = None, task: Task | None = None, **values: Any
    ) -> None:
        super().__init__(settings, task, **values)
        settings = self.settings
        self.pairs.requires_grad_(settings.learn_atoms)
        self.coders: Any = nn.ModuleList(
            Lista(
                settings.atoms,
                pair.low.shape[1],
                settings.ista_steps,
                learn_steps=settings.learn_steps,
                tied=settings.tied,
            )
            for pair in self.pairs
        )

    def fit(self, examples: Sequence[Example], seed: int) -> None:
        super().fit(examples, seed)
        for coder, pair in zip(self.coders, self.pairs, strict=True):
            coder.initialise_as_ista(pair.low, self.settings.threshold)

    def apply_pair(self, planes: Tensor, sigma: Tensor, index: int) -> Tensor:
        coder = replace(self.build_coder(index), name="lista", network=self.coders[index])
        return self.pairs[index](planes, sigma, coder, convolutional=self.settings.convolutional)

    def search_space(self) -> dict[str, list[Any]]:
        return {}
