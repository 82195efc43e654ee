"""The images that a report embeds, within a size limit."""

from collections.abc import Sequence
from typing import NamedTuple

from ddl_torch.evaluation import figures
from ddl_torch.evaluation.results import Result, Row

MAX_GALLERY_BYTES = 15_000_000


class Tile(NamedTuple):
    """One method's reconstruction of a slice.

    Attributes:
        label: The method's label.
        decibels: The primary metric of the slice.
        image: The data URL of the reconstruction.
        error: The data URL of its error map.
    """

    label: str
    decibels: float
    image: str
    error: str


class View(NamedTuple):
    """One slice under several methods.

    Attributes:
        subject: The subject's pseudonym.
        slice: The index of the slice.
        reference: The data URL of the target.
        tiles: One tile for each method.
    """

    subject: str
    slice: int
    reference: str
    tiles: list[Tile]

    @property
    def size(self) -> int:
        """The total length of its data URLs, in bytes."""
        return len(self.reference) + sum(len(tile.image) + len(tile.error) for tile in self.tiles)


def build_views(
    results: Sequence[Result], family: str, max_bytes: int
) -> tuple[list[View], list[View]]:
    """Encode the displayed slices and each method's worst slice.

    Args:
        results: Successful results with previews of the same slices.
        family: The task family, which selects the display window.
        max_bytes: The limit on the total size. Views that exceed it are omitted.

    Returns:
        The views of the typical slices, and those of the worst slices.
    """

    def build_view(result_rows: list[tuple[Result, Row]]) -> View:
        first_row = result_rows[0][1]
        tiles = [
            Tile(
                result.label,
                row[result.primary_metric],
                figures.encode_image_url(figures.render_greyscale(row["image"], family)[:1]),
                figures.encode_error_map_url(row["image"], row["target"], family),
            )
            for result, row in result_rows
        ]
        reference = figures.encode_image_url(
            figures.render_greyscale(first_row["target"], family)[:1]
        )
        return View(first_row["subject"], first_row["slice"], reference, tiles)

    rows_by_slice = zip(*(result.pictures for result in results), strict=True)
    typical = [list(zip(results, rows, strict=True)) for rows in rows_by_slice]
    worst: dict[tuple[object, ...], list[tuple[Result, Row]]] = {}
    for result in results:
        if row := result.get_worst_preview():
            worst.setdefault((row["subject"], row["scan"], row["slice"]), []).append((result, row))

    selected_views: tuple[list[View], list[View]] = [], []
    for group_index, candidates in ((0, typical[:1]), (1, worst.values()), (0, typical[1:])):
        for candidate_view in map(build_view, candidates):
            if candidate_view.size <= max_bytes:
                selected_views[group_index].append(candidate_view)
                max_bytes -= candidate_view.size
    return selected_views
