"""The wall time of one `ddl compare`, beside the time that its methods take themselves.

python scripts/benchmarks/harness_share.py task=ct_few_view data.path=DIR budget=quick
"""

import csv
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import print_table

from ddl_torch.methods import load_checkpoint


def main(overrides: list[str]) -> None:
    with tempfile.TemporaryDirectory() as directory:
        start = time.perf_counter()
        subprocess.run(["ddl", "compare", *overrides, f"out={directory}/run"], check=True)
        wall_seconds = time.perf_counter() - start
        run_directory = Path(directory, "run")
        fitting_seconds = sum(
            load_checkpoint(path).provenance.seconds for path in run_directory.rglob("model.ckpt")
        )
        rows = csv.DictReader(
            (run_directory / "results.csv").read_text(encoding="utf-8").splitlines()
        )
        testing_seconds = sum(float(row["seconds"]) for row in rows)
    overhead_percent = 100 * (wall_seconds / (fitting_seconds + testing_seconds) - 1)
    print_table(
        [
            {
                "wall s": wall_seconds,
                "fitting s": fitting_seconds,
                "testing s": testing_seconds,
                "harness %": overhead_percent,
            }
        ]
    )


if __name__ == "__main__":
    main(sys.argv[1:])
