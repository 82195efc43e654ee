"""Rate-distortion analysis of downscaling as storage, against standard codecs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ddl_torch.evaluation.report.charts import Line, Panel
from ddl_torch.evaluation.report.curves import Curves
from ddl_torch.evaluation.results import Result
from ddl_torch.experiments.compression.reference_codecs import (
    JPEG_2000,
    JPEG_LS,
    Encoding,
    interpolate_psnr,
)

# Published PSNR in dB: Hwang et al., Imaging Sci Dent 2020;50:331.
PAPER_SCALES = 2, 2.1, 2.2, 2.3, 2.4, 2.5, 2.6, 2.7, 2.8, 2.9, 3, 4
PAPER_PSNR_DB = {
    name: dict(zip(PAPER_SCALES, decibels, strict=True))
    for name, decibels in {
        "bicubic": (38.5, 36.7, 35.3, 33.4, 30.2, 35.2, 35.9, 32.6, 34.8, 31.2, 32.3, 32.3),
        "VDSR": (40.4, 36.7, 35.1, 33.1, 29.8, 35.7, 37.4, 32.6, 36.0, 31.2, 32.6, 33.9),
    }.items()
}
_KILOBYTE = 1000


class SliceCost(NamedTuple):
    """The storage size of one test slice at each scale, where scale 1 is the full size.

    Attributes:
        subject: The subject's pseudonym.
        scan: The scan's index within the subject.
        slice: The slice's index within the scan.
        origin: The kind of scan, such as real or virtual CBCT.
        raw: Bytes at 16 bits a pixel, by scale.
        packed: Bytes as lossless JPEG-LS, by scale.
        encodings: The lossy encodings of the full-size slice.
        niqe: The NIQE of the full-size slice, if it has one.
    """

    subject: str
    scan: int
    slice: int
    origin: str
    raw: dict[float, int]
    packed: dict[float, int]
    encodings: list[Encoding]
    niqe: float | None = None

    def to_rows(self) -> list[dict[str, Any]]:
        """Return the rows of `bytes.csv`: one for each stored size and each lossy encoding."""
        key = {name: getattr(self, name) for name in ("subject", "scan", "slice", "origin")}
        return [
            key | {"codec": codec, "scale": scale, "bytes": count}
            for codec, sizes in (("raw", self.raw), (f"lossless {JPEG_LS}", self.packed))
            for scale, count in sizes.items()
        ] + [key | {"scale": 1} | encoding._asdict() for encoding in self.encodings]


def find_largest_scale(psnr_by_scale: dict[float, float], threshold_db: float) -> float | None:
    """Find the largest scale at which it and every smaller scale reach a PSNR.

    Args:
        psnr_by_scale: The PSNR in dB at each scale.
        threshold_db: The minimum PSNR in dB.

    Returns:
        The scale, or None if the smallest scale is below the threshold.
    """
    largest = None
    for scale in sorted(psnr_by_scale):
        if psnr_by_scale[scale] < threshold_db:
            break
        largest = scale
    return largest


@dataclass(frozen=True)
class RateDistortionAnalysis:
    """Storage size against quality, for the test slices of one origin.

    All means are over each subject's slices and then over subjects.

    Attributes:
        curves: The scores of each method at each scale.
        costs: The storage sizes of each slice.
        threshold_db: The PSNR in dB that a scale must reach.
    """

    curves: Curves
    costs: list[SliceCost]
    threshold_db: float

    def find_scale_limits(self, label: str) -> tuple[float | None, float | None]:
        """Find the largest scale at which a method reaches `threshold_db`.

        Args:
            label: The method's label.

        Returns:
            The scale for the mean PSNR, and that for the worst slice. None where no scale reaches
            it.
        """
        results = self.curves.get_results(label).items()
        minima = {scale: min(row["psnr"] for row in result.rows) for scale, result in results}
        means = self.curves.compute_means(label, "psnr")
        return find_largest_scale(means, self.threshold_db), find_largest_scale(
            minima, self.threshold_db
        )

    def compute_mean_kilobytes(self, form: str, scale: float) -> float:
        """Return the mean size of a slice in kB.

        Args:
            form: `raw` or `packed`, as in `SliceCost`.
            scale: The downscaling factor.
        """
        return (
            self._average_over_subjects([getattr(cost, form)[scale] for cost in self.costs])
            / _KILOBYTE
        )

    def compute_original_niqe(self) -> float | None:
        """Return the mean NIQE of the original slices, or None if none has one."""
        scores = [cost.niqe for cost in self.costs]
        return None if set(scores) == {None} else self._average_over_subjects(scores)

    def select_best_results(self) -> dict[float, Result]:
        """Return the result of the best method at each scale."""
        ranked = {
            scale: section.significance.ranked for scale, section in self.curves.sections.items()
        }
        return {scale: results[0] for scale, results in ranked.items() if results}

    def compute_codec_gains(self, codec: str, form: str) -> dict[float, float]:
        """Compute a codec's gain over the best method, at the size of each downscaled slice.

        Args:
            codec: `JPEG_2000` or `JPEG_LS`.
            form: `raw` or `packed`, as in `SliceCost`.

        Returns:
            The PSNR gain in dB, at the scales whose size the codec can reach on every slice.
        """
        gains = {}
        for scale, result in self.select_best_results().items():
            codec_psnrs: list[Any] = [
                interpolate_psnr(
                    [e for e in c.encodings if e.codec == codec], getattr(c, form)[scale]
                )
                for c in self.costs
            ]
            if None not in codec_psnrs:
                gains[scale] = self._average_over_subjects(codec_psnrs) - result.mean("psnr")
        return gains

    def build_scale_panels(self) -> list[Panel]:
        """Return a panel of each metric against scale, with the published PSNR for reference."""
        panels = self.curves.build_panels()
        published = [
            Line(f"paper's {name}", list(PAPER_PSNR_DB[name].items()), style)
            for name, style in zip(PAPER_PSNR_DB, (":", "--"), strict=True)
        ]
        psnr = panels["psnr"]
        panels["psnr"] = psnr._replace(lines=psnr.lines + published, level=self.threshold_db)
        if "niqe" in panels and (niqe := self.compute_original_niqe()) is not None:
            points = [(scale, niqe) for scale in self.curves.sections]
            panels["niqe"].lines.append(Line("original slices", points, "-."))
        return list(panels.values())

    def build_size_panel(self) -> Panel:
        """Return the panel of PSNR against kB per slice, for the codecs and every method."""
        lines = [self._build_codec_line(JPEG_2000, "s-"), self._build_codec_line(JPEG_LS, "^--")]
        for form, style in (("packed", "o-"), ("raw", "x:")):
            for label in self.curves.list_labels():
                means = self.curves.compute_means(label, "psnr").items()
                points = [(self.compute_mean_kilobytes(form, scale), psnr) for scale, psnr in means]
                lines.append(Line(label, points, style, f", {form}"))
        return Panel("kB a slice", "PSNR (dB)", lines, self.threshold_db)

    def _build_codec_line(self, codec: str, style: str) -> Line:
        by_setting = defaultdict(list)
        for encoding in (e for cost in self.costs for e in cost.encodings if e.codec == codec):
            by_setting[encoding.setting].append(encoding)
        points = [
            (
                self._average_over_subjects([e.bytes for e in encodings]) / _KILOBYTE,
                self._average_over_subjects([e.psnr for e in encodings]),
            )
            for encodings in by_setting.values()
            if len(encodings) == len(self.costs)
        ]
        # Far below the smallest shrunk slice there is nothing to compare with.
        min_kilobytes = self.compute_mean_kilobytes("packed", max(self.curves.sections)) / 8
        return Line(codec, sorted(point for point in points if point[0] >= min_kilobytes), style)

    def _average_over_subjects(self, values: Sequence[float | None]) -> float:
        rows = [{"subject": c.subject, "value": v} for c, v in zip(self.costs, values, strict=True)]
        return Result("", rows=rows).mean("value")
