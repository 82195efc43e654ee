import pytest

from ddl_torch.sparse import lasso_coder, omp_coder
from ddl_torch.sparse._kernels import atom_tables


@pytest.fixture
def coder_backend(request, monkeypatch):
    """Force `omp` and `lasso` to use one of their three backends, whatever the problem size."""
    if request.param == "residual":
        monkeypatch.setattr(atom_tables, "_MAX_GRAM_ROWS", 0)
    if request.param == "torch":
        monkeypatch.setattr(lasso_coder, "has_cpu_kernels", lambda _: False)
        monkeypatch.setattr(omp_coder, "has_cpu_kernels", lambda _: False)
