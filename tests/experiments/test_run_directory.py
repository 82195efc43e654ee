import pytest

from ddl_torch.errors import InputError
from ddl_torch.experiments.run_directory import RunDirectory


def test_second_seed_may_start_before_first(tmp_path):
    run = RunDirectory.from_path(tmp_path)
    run.get_method_directory("tv/seed-2").record_identity({"seed": 1})
    run.get_method_directory("tv/seed-2").public.mkdir(parents=True)
    run.get_method_directory("tv").record_identity({"seed": 0})


def test_rejects_foreign_output_directory(tmp_path):
    run = RunDirectory.from_path(tmp_path)
    run.get_method_directory("tv/seed-2").record_identity({"seed": 1})
    run.get_method_directory("fbp/seed-2").public.mkdir(parents=True)
    with pytest.raises(InputError, match="not this run's folder"):
        run.get_method_directory("fbp").record_identity({"seed": 0})
