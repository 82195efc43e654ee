import numpy as np
import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from ddl_torch.sparse import PreparedAtoms, lasso, omp, prepared_atoms
from ddl_torch.sparse._kernels import atom_tables
from tests.helpers.sparse_problems import create_random_problem, parametrize_backends

parametrize_coders = pytest.mark.parametrize(("coder", "setting"), [(omp, 4), (lasso, 1.0)])


@parametrize_coders
def test_prepared_atoms_build_tables_once_for_streamed_chunks(coder, setting, monkeypatch):
    signals, atoms = create_random_problem()
    expected = coder(signals, atoms, setting).dense(45)
    calls, tabulate = [], atom_tables.build_tables
    monkeypatch.setattr(atom_tables, "build_tables", lambda *x: calls.append(x) or tabulate(*x))
    prepared_atoms = PreparedAtoms(atoms)
    atoms.zero_()
    stream = (coder(chunk, prepared_atoms, setting) for chunk in signals.split(7))
    assert torch.equal(torch.cat([codes.dense(45) for codes in stream]), expected)
    assert len(calls) == 1


@parametrize_backends
def test_chunking_keeps_masks_and_tolerances_aligned(monkeypatch):
    signals, atoms = create_random_problem(count=13)
    options = {"mask": signals.flip(0) > -0.5, "tolerance": torch.linspace(0, 4, 13)}

    def run_both_coders():
        return omp(signals, atoms, 5, **options).dense(45), lasso(signals, atoms, 1).dense(45)

    expected = run_both_coders()
    monkeypatch.setattr(prepared_atoms, "_CPU_CHUNK_SIZE", 100)
    torch.testing.assert_close(run_both_coders(), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.int16])
def test_memory_map_is_not_copied_in_full(tmp_path, dtype, monkeypatch):
    signals, atoms = create_random_problem(count=4000, signal_length=64, dtype=torch.float32)
    np.save(tmp_path / "signals.npy", (100 * signals).numpy().astype(dtype).T.copy())
    mapped = torch.from_numpy(np.load(tmp_path / "signals.npy", mmap_mode="c")).T
    monkeypatch.setattr(prepared_atoms, "_CPU_CHUNK_SIZE", 2**14)
    with profile(
        activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True
    ) as profiler:
        codes = omp(mapped, atoms, 2)
    assert 0 < max(event.cpu_memory_usage for event in profiler.events()) < signals.nbytes / 10
    assert torch.equal(codes.values, omp(mapped.float().contiguous(), atoms, 2).values)


def test_large_dictionary_builds_no_gram_matrix():
    _, atoms = create_random_problem(atom_count=50_000, dtype=torch.float32)
    prepared_atoms, expected_indices = PreparedAtoms(atoms), [0, 31_234, 49_999]
    codes = omp(-3 * atoms[expected_indices], prepared_atoms, 2)
    assert codes.indices[:, 0].tolist() == expected_indices
    torch.testing.assert_close(codes.values, torch.tensor([[-3.0, 0]] * 3))
    assert prepared_atoms.get_unit_atoms(atoms).tables.gram.size == 0
