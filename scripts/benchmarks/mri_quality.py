"""Default settings on measured scans, against BART at the best weight for each scan and mask.

BART runs `ecalib` and `pics -S -i 100` with l1-wavelet and with TV, and the better counts. It gets
two sets of maps for the scan that is folded over, and also a smaller kernel for a small centre.
Needs `bart` and DDL_DATA.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean, median

import torch
from harness import print_table
from mri_protocol import (
    TEST_SCANS,
    VALIDATION_SCANS,
    Bart,
    compute_masked_psnr,
    load_measured_kspace,
    search_best_weight,
    undersample_kspace,
)
from torch import Tensor

import ddl_torch
from ddl_torch.tasks import MriMeasurement
from ddl_torch.tasks.mri.calibration import find_acs_size

MASKS = [
    *(("regular", rate) for rate in (2, 4, 6, 8)),
    ("random", 4),
    ("poisson", 4),
    ("poisson", 8),
]


def compute_best_bart_psnr(kspace: Tensor, full_kspace: Tensor, set_count: int) -> float:
    bart = Bart(kspace)
    # Its default kernel needs a centre of more than 12 x 12.
    kernel_sizes = (6,) if min(find_acs_size((kspace != 0).any(0))) > 16 else (6, 4)

    def tune_weight(kernel_size: int, prior: str) -> float:
        bart.run_command(f"ecalib -m{set_count} -k{kernel_size} k maps")
        command = "pics -S -i 100 -R " + prior + ":3:0:{} k maps"
        return search_best_weight(
            lambda weight: compute_masked_psnr(
                bart.reconstruct_magnitude(command.format(weight)), full_kspace
            ),
            0.002,
        )[0]

    return max(tune_weight(size, prior) for size in kernel_sizes for prior in "WT")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["l1_espirit", "mri-lista", "mri-modl"])
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--masks", nargs="+", help="such as regular:4; by default seven")
    parser.add_argument("--cache", type=Path, help="a JSON file that keeps BART's scores")
    options = parser.parse_args()
    masks = [(m.split(":")[0], int(m.split(":")[1])) for m in options.masks or []] or MASKS
    bart_scores = (
        json.loads(options.cache.read_text()) if options.cache and options.cache.exists() else {}
    )
    models = {name: ddl_torch.load(name) for name in options.models}
    rows, gains = [], {name: [] for name in models}
    for scan in TEST_SCANS if options.split == "test" else VALIDATION_SCANS:
        for pattern, acceleration in masks:
            full_kspace, mask = load_measured_kspace(scan), f"{pattern} {acceleration}"
            kspace = undersample_kspace(full_kspace, pattern, acceleration)
            if (case := f"{scan} {mask}") not in bart_scores:
                bart_scores[case] = compute_best_bart_psnr(
                    kspace, full_kspace, set_count=2 if "alias" in scan else 1
                )
                if options.cache:
                    options.cache.write_text(json.dumps(bart_scores))
            measurement = MriMeasurement.from_kspace(kspace[None])
            for name, model in models.items():
                gains[name].append(
                    compute_masked_psnr(model(measurement), full_kspace) - bart_scores[case]
                )
            row = {"scan": scan, "mask": mask, "BART": f"{bart_scores[case]:.2f}"}
            rows.append(
                row | {name: f"{model_gains[-1]:+.2f}" for name, model_gains in gains.items()}
            )
    for label, summary in (("mean", fmean), ("median", median), ("worst", min)):
        rows.append(
            {"scan": label}
            | {n: f"{summary(model_gains):+.2f}" for n, model_gains in gains.items()}
        )
    print_table(rows)


if __name__ == "__main__":
    main()
