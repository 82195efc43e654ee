"""The CBCT compression study: a sweep of the scale, with the bytes that each scale costs."""

from collections.abc import Iterator

from ddl_torch._utils.console import print_status, track_progress
from ddl_torch.errors import InputError
from ddl_torch.evaluation.metrics import Scoring
from ddl_torch.evaluation.report.curves import group_sweep_curves
from ddl_torch.evaluation.report.tables import write_csv
from ddl_torch.evaluation.report.writing import Section, write_report
from ddl_torch.experiments.comparison.candidates import ComparisonContext
from ddl_torch.experiments.comparison.sweep import Sweep
from ddl_torch.experiments.compression import reference_codecs
from ddl_torch.experiments.compression.rate_distortion import (
    PAPER_PSNR_DB,
    RateDistortionAnalysis,
    SliceCost,
)
from ddl_torch.tasks import CbctSuperResolution


def run_compression_study(
    sweep: Sweep, threshold_db: object, context: ComparisonContext
) -> list[Section]:
    """Score a sweep of the scale, and write the compression report and `bytes.csv`.

    Args:
        sweep: A sweep of `scale` on the task `cbct_sr`.
        threshold_db: The PSNR in dB that a scale must reach, as the config gives it.
        context: The settings that all runs share.

    Returns:
        One section for each scale and origin.

    Raises:
        InputError: If the sweep is of another kind, or `threshold_db` is not a number.
    """
    if not isinstance(sweep.data.task, CbctSuperResolution) or sweep.setting != "scale":
        raise InputError(
            "threshold_db needs task=cbct_sr and sweep.scale=[...]; or set it to null."
        )
    if not isinstance(threshold_db, int | float):
        raise InputError(f"threshold_db={threshold_db} must be a number.")
    sections = sweep.score_methods(context)
    print_status("encoding the test slices")
    costs = list(_measure_slice_costs(sweep, context.scoring))
    write_csv(
        context.output_directory / "bytes.csv", [row for cost in costs for row in cost.to_rows()]
    )
    groups = group_sweep_curves(sections, sweep.setting)
    analyses = {
        curves.origin: RateDistortionAnalysis(
            curves, [c for c in costs if c.origin == curves.origin], threshold_db
        )
        for curves in groups
    }
    write_report(
        context.output_directory,
        "Shrinking CBCT for storage, and restoring it",
        sections,
        "compression",
        groups,
        context.command,
        remarks=sweep.list_notes(),
        storages=analyses,
        threshold_db=threshold_db,
        paper=PAPER_PSNR_DB,
        codecs=reference_codecs,
    )
    return sections


def _measure_slice_costs(sweep: Sweep, scoring: Scoring) -> Iterator[SliceCost]:
    """Yield each test slice's sizes, from the same measurements that the methods restored."""
    by_scale = {
        scale: test_set.data.select_test_slices() for scale, test_set in sweep.test_sets.items()
    }
    full_size = sweep.data.select_test_slices()
    for index, (subject, slice_record) in enumerate(track_progress(full_size.items, "encoding")):
        assert slice_record.levels is not None
        images = {1.0: full_size[index].images} | {
            scale: slices[index].measure().measurement.data for scale, slices in by_scale.items()
        }
        yield SliceCost(
            subject.pseudonym,
            slice_record.scan,
            slice_record.index,
            slice_record.origin,
            {scale: reference_codecs.count_raw_bytes(image) for scale, image in images.items()},
            {
                scale: reference_codecs.count_lossless_bytes(image, slice_record.levels)
                for scale, image in images.items()
            },
            list(reference_codecs.generate_encodings(images[1], slice_record.levels, scoring)),
            scoring.compute_no_reference_metrics(images[1]).get("niqe"),
        )
