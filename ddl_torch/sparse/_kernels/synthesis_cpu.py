"""Numba kernel that synthesises signals from real sparse codes, skipping unused slots."""

import numpy as np
from torch import Tensor

from ddl_torch._jit.compilation import kernel, run_in_parallel


def synthesise_on_cpu(indices: Tensor, values: Tensor, atoms: Tensor, out: Tensor) -> None:
    """Add the product of real sparse codes and atoms to `out`.

    Args:
        indices: Atom indices, (N, slots).
        values: Coefficients, (N, slots).
        atoms: Dictionary, (K, m).
        out: Contiguous accumulator, (N, m), updated in place.

    Raises:
        ValueError: If a non-zero coefficient has an index outside [0, K).
    """
    per_signal_arrays = [
        x.detach().resolve_neg().contiguous().numpy() for x in (indices, values, out)
    ]
    atom_array = atoms.detach().resolve_neg().numpy()
    run_in_parallel(
        lambda start, stop: _synthesis_kernel(
            *(x[start:stop] for x in per_signal_arrays), atom_array
        ),
        len(out),
    )


@kernel(fastmath={"contract"})
def _synthesis_kernel(
    indices: np.ndarray, values: np.ndarray, out: np.ndarray, atoms: np.ndarray
) -> None:
    for signal in range(len(out)):
        for slot in range(values.shape[1]):
            value = values[signal, slot]
            if value != 0:
                atom = indices[signal, slot]
                if not 0 <= atom < len(atoms):
                    raise ValueError("the codes index more atoms than the dictionary has")
                for i in range(out.shape[1]):
                    out[signal, i] += value * atoms[atom, i]
