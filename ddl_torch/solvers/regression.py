"""Linear regression over more rows than fit in memory."""

import torch
from torch import Tensor


class RidgeRegression:
    """Minimise ||XM - Y||² + λ||M||² from blocks of real or complex rows, in double precision.

    Attributes:
        gram: The accumulated XᴴX, (n, n).
        moments: The accumulated XᴴY, (n, m).
    """

    def __init__(self) -> None:
        self.gram = self.moments = torch.zeros(())
        self._dtype = torch.float32

    def add(self, inputs: Tensor, outputs: Tensor) -> None:
        """Accumulate a block of rows.

        Args:
            inputs: Rows of X, (N, n).
            outputs: Rows of Y, (N, m).
        """
        inputs, outputs = self._promote_to_double(inputs, outputs)
        self.gram = self.gram + inputs.mH @ inputs
        self.moments = self.moments + inputs.mH @ outputs

    def add_sparse(
        self, columns: Tensor, values: Tensor, column_count: int, outputs: Tensor
    ) -> None:
        """Accumulate a block of rows whose inputs are sparse.

        Args:
            columns: The column indices of each row's non-zero inputs, (N, T).
            values: The values of those inputs, (N, T).
            column_count: The number of columns n of X.
            outputs: Rows of Y, (N, m).
        """
        values, outputs = self._promote_to_double(values, outputs)
        gram, moments = (
            values.new_zeros(column_count**2),
            values.new_zeros(column_count, outputs.shape[1]),
        )
        for column, value in zip(columns.T, values.mH[..., None], strict=True):
            flat_indices = column[:, None] * column_count + columns
            gram.index_add_(0, flat_indices.flatten(), (value * values).flatten())
            moments.index_add_(0, column, value * outputs)
        self.gram = self.gram + gram.view(column_count, column_count)
        self.moments = self.moments + moments

    def solve(self, ridge: float) -> Tensor:
        """Solve the regularised normal equations.

        Args:
            ridge: λ divided by the mean squared norm of a column of X.

        Returns:
            M, (n, m), in the dtype of the rows and at least float32.
        """
        mean_squared_norm = self.gram.diagonal().real.mean()
        shift = torch.where(mean_squared_norm > 0, ridge * mean_squared_norm, 1).expand(
            len(self.gram)
        )
        return torch.linalg.solve(self.gram + shift.diag(), self.moments).to(self._dtype)

    def _promote_to_double(self, inputs: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
        input_dtype = torch.promote_types(inputs.dtype, outputs.dtype)
        self._dtype = torch.promote_types(self._dtype, input_dtype)
        double_dtype = torch.promote_types(self._dtype, torch.float64)
        return inputs.to(double_dtype), outputs.to(double_dtype)
