"""Learned ISTA (Gregor and LeCun 2010), in the coupled form of Chen et al. 2018."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ddl_torch.errors import InputError
from ddl_torch.sparse import lasso, soft_threshold
from ddl_torch.sparse.codes import SparseCodes
from ddl_torch.sparse.validation import cast_to_common_dtype, compute_squared_magnitude

_BATCH_SIZE = 256
_ENCODER_LEARNING_RATE, _LOG_PARAMETER_LEARNING_RATE = 0.1, 0.1


class Lista(nn.Module):
    """A sparse coder that iterates z ← soft(z + (x - zD) Wₖ, θₖ) from z = 0, with learned Wₖ, θₖ.

    The dictionary D belongs to the caller, and is passed with each call. After
    `initialise_as_ista`,
    every variant equals ISTA.

    Args:
        atoms: Number of atoms K.
        length: Signal length n.
        steps: Number of unrolled iterations.
        learn_steps: Whether each Wₖ is a free matrix. Otherwise Wₖ is Dᴴ times a learned step size,
            which is unrolled ISTA with learned thresholds.
        tied: Whether all iterations share one W and one θ.
        dtype: The dtype of the matrices Wₖ, which must be complex for complex atoms.
    """

    def __init__(
        self,
        atoms: int,
        length: int,
        steps: int,
        *,
        learn_steps: bool = True,
        tied: bool = False,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        self.steps, parameter_set_count = steps, 1 if tied else steps
        self.log_step = nn.Parameter(torch.zeros(parameter_set_count, dtype=dtype.to_real()))
        # Logarithms keep the thresholds positive.
        self.log_thresholds = nn.Parameter(
            torch.zeros(parameter_set_count, atoms, dtype=dtype.to_real())
        )
        self.encoders = nn.ParameterList(
            torch.zeros(atoms, length, dtype=dtype)
            for _ in range(parameter_set_count if learn_steps else 0)
        )

    @torch.no_grad()
    def initialise_as_ista(self, atoms: Tensor, weight: float) -> None:
        """Set the parameters so that `forward` equals ISTA with step size 1 / ||D||².

        Args:
            atoms: Dictionary D, (K, n).
            weight: Positive weight of the l1 term.
        """
        lipschitz = torch.linalg.matrix_norm(atoms, 2) ** 2
        step_size = 1 / torch.where(lipschitz > 0, lipschitz, 1)
        self.log_step.fill_(step_size.log())
        self.log_thresholds.fill_((weight * step_size).log())
        for encoder in self.encoders:
            encoder.copy_(atoms)

    def forward(
        self, signals: Tensor, atoms: Tensor, reconcile: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """Compute the codes of signals.

        Args:
            signals: Signals, (N, n).
            atoms: Dictionary D, (K, n).
            reconcile: Optional function applied to each iteration's residuals, (N, n). If the
                signals are overlapping patches and it makes their overlaps consistent, the atoms
                act as a filter bank and the coder is convolutional.

        Returns:
            Dense codes, (N, K).
        """
        encoders = list(self.encoders) or [atoms] * len(self.log_step)
        layers = list(zip(encoders, self.log_step.exp(), self.log_thresholds.exp(), strict=True))
        codes = None
        for encoder, step_size, thresholds in layers * (self.steps // len(layers)):
            residual = signals if codes is None else torch.addmm(signals, codes, atoms, alpha=-1)
            residual, analysis = (
                reconcile(residual) if reconcile else residual,
                (step_size * encoder).mH,
            )
            gradient_step = (
                residual @ analysis if codes is None else torch.addmm(codes, residual, analysis)
            )
            codes = soft_threshold(gradient_step, thresholds)
        assert codes is not None
        return codes

    @torch.inference_mode(False)
    @torch.enable_grad()
    def fit(
        self,
        signals: Tensor,
        atoms: Tensor,
        weight: float,
        *,
        updates: int = 500,
        generator: torch.Generator,
    ) -> None:
        """Initialise as ISTA, then train to reproduce the codes of `lasso(signals, atoms, weight)`.

        Args:
            signals: Training signals, (N, n).
            atoms: Dictionary D, (K, n). It is not trained.
            weight: Positive weight of the l1 term.
            updates: Number of Adam steps, each on 256 random signals.
            generator: Source of randomness for the batches.

        Raises:
            InputError: If `weight` is not positive, or there are no signals.
            ValueError: If the module's dtype does not match that of the signals and atoms.
        """
        if not weight > 0 or len(signals) == 0:
            raise InputError(
                f"LISTA needs a positive weight and at least one signal, "
                f"got weight={weight} and {len(signals)} signals."
            )
        signals, atoms = cast_to_common_dtype(signals, atoms)
        dtype = self.encoders[0].dtype if self.encoders else self.log_step.dtype
        if atoms.dtype != dtype and (self.encoders or atoms.dtype.to_real() != dtype):
            raise ValueError(f"these signals need Lista(..., dtype={atoms.dtype})")
        # Codes scale with the signals and thresholds, so learn where squares cannot overflow.
        peak = float(signals.detach().abs().max()) or 1.0
        self._fit_to_lasso_codes(
            signals.detach() / peak, atoms.detach().clone(), weight / peak, updates, generator
        )
        with torch.no_grad():
            self.log_thresholds.add_(math.log(peak))

    def _fit_to_lasso_codes(
        self,
        signals: Tensor,
        atoms: Tensor,
        weight: float,
        updates: int,
        generator: torch.Generator,
    ) -> None:
        lasso_codes = lasso(signals, atoms, weight)
        mean_code_energy = compute_squared_magnitude(lasso_codes.values).sum() / len(signals)
        self.initialise_as_ista(atoms, weight)
        if mean_code_energy == 0:
            return
        rms_atom_entry = float(compute_squared_magnitude(atoms).mean().sqrt())
        learning_rates = [_ENCODER_LEARNING_RATE * rms_atom_entry, _LOG_PARAMETER_LEARNING_RATE]
        parameter_groups = [self.encoders.parameters(), [self.log_step, self.log_thresholds]]
        optimiser = torch.optim.Adam(
            [{"params": group} for group in parameter_groups], betas=(0.9, 0.99)
        )
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimiser, learning_rates, updates, pct_start=0.15, cycle_momentum=False
        )
        for rows in torch.randint(len(signals), (updates, _BATCH_SIZE), generator=generator):
            target_codes = SparseCodes(lasso_codes.indices[rows], lasso_codes.values[rows]).dense(
                len(atoms)
            )
            error = self(signals[rows], atoms) - target_codes
            (compute_squared_magnitude(error).sum(1).mean() / mean_code_energy).backward()
            nn.utils.clip_grad_norm_(self.parameters(), 1.0)
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
