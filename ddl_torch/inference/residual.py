"""The data residual of a reconstruction over the whole volume, compared with the noise."""

import math
from dataclasses import dataclass

from ddl_torch.messages import WarningMessage


@dataclass(kw_only=True)
class ResidualMonitor:
    """Sums squared norms over slices, and warns if the images do not explain the data.

    Attributes:
        max_noise_ratio: The residual norm may be this multiple of the noise norm.
        max_relative_residual: The residual norm may also be this fraction of the data norm,
            which allows for discretisation and regularisation error in nearly noiseless data.
        likely_causes: What the user should check, for the end of the warning.
    """

    max_noise_ratio: float
    max_relative_residual: float
    likely_causes: str
    residual_energy: float = 0.0
    data_energy: float = 0.0
    noise_energy: float = 0.0

    def add_energies(self, *, residual: float, data: float, noise: float) -> None:
        """Add one batch. All batches must use the same units.

        Args:
            residual: ||Ax - y||², over the measured samples.
            data: ||y||², over the same samples.
            noise: The expected squared norm of the noise in those samples.
        """
        self.residual_energy += residual
        self.data_energy += data
        self.noise_energy += noise

    def create_messages(self) -> list[str]:
        """Return the relative residual as a note, or as a warning if it exceeds both limits."""
        if not self.data_energy:
            return []
        residual = math.sqrt(self.residual_energy / self.data_energy)
        noise = math.sqrt(self.noise_energy / self.data_energy)
        text = f"the data residual ||Ax - y|| / ||y|| is {residual:.4f}"
        if residual <= max(self.max_noise_ratio * noise, self.max_relative_residual):
            return [text]
        return [
            WarningMessage(
                f"{text}, far above the noise at {noise:.4f}, so the image does not explain the "
                f"data; {self.likely_causes}"
            )
        ]
