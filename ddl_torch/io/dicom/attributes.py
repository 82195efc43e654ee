"""Lookup of DICOM attributes in a data set and in a frame's functional groups."""

from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from pydicom import DataElement, Dataset
from pydicom.tag import Tag

_get_tag = cache(Tag)  # resolving a keyword takes longer than looking up its element


def get_element_values(dataset: Dataset, keyword: str) -> list[Any]:
    """Return the values of an element as a list, for any value multiplicity.

    Args:
        dataset: The data set or sequence item to search.
        keyword: The element's DICOM keyword.

    Returns:
        The values. Empty if the element is absent or empty.
    """
    tag = _get_tag(keyword)
    if tag not in dataset or (element := dataset[tag]).is_empty:
        return []
    return list(element.value) if element.VM > 1 else [element.value]


class FrameAttributes:
    """The attributes that apply to one frame.

    Per-frame functional groups take precedence over shared groups, and these over the data set.

    Args:
        dataset: The file's header.
        index: Zero-based frame index.
    """

    def __init__(self, dataset: Dataset, index: int) -> None:
        self.dataset, self.index = dataset, index
        groups = [
            *dataset.get("PerFrameFunctionalGroupsSequence", [])[index : index + 1],
            *dataset.get("SharedFunctionalGroupsSequence", []),
        ]
        self.macros = [
            item
            for group in groups
            for macro in group
            if macro.VR == "SQ" and not macro.is_private
            for item in macro.value[:1]
        ]
        self._scopes = [*self.macros, dataset]
        if self.is_nm_reconstruction:  # its position and orientation are the detector module's
            self._scopes += dataset.get("DetectorInformationSequence", [])[:1]

    @property
    def is_nm_reconstruction(self) -> bool:
        """Whether the frames are the slices of a nuclear medicine (SPECT) volume."""
        return not {"RECON TOMO", "RECON GATED TOMO"}.isdisjoint(
            get_element_values(self.dataset, "ImageType")
        )

    def get_element(self, keyword: str) -> DataElement | None:
        """Look up a non-empty element.

        Args:
            keyword: The element's DICOM keyword.

        Returns:
            The element, or None if it is absent or empty.
        """
        tag = _get_tag(keyword)
        elements = (scope[tag] for scope in self._scopes if tag in scope)
        return next((element for element in elements if not element.is_empty), None)

    def get_values(self, *keywords: str) -> list[Any]:
        """Look up the values of the first non-empty element.

        Args:
            *keywords: DICOM keywords, in order of preference.

        Returns:
            The values. Empty if no element has any.
        """
        values = (
            get_element_values(scope, keyword) for keyword in keywords for scope in self._scopes
        )
        return next(filter(None, values), [])

    def get_numbers(self, count: int, *keywords: str) -> tuple[float, ...]:
        """Look up the first non-empty element, and convert its values to floats.

        Args:
            count: The expected number of values.
            *keywords: DICOM keywords, in order of preference.

        Returns:
            The values if they are `count` finite numbers, otherwise ().
        """
        numbers = tuple(map(float, self.get_values(*keywords)))
        return numbers if len(numbers) == count and np.isfinite(numbers).all() else ()

    def get_positive_number(self, *keywords: str) -> float | None:
        """Look up an optional positive number, tolerating a malformed value.

        Args:
            *keywords: DICOM keywords, in order of preference.

        Returns:
            The value, or None if it is absent, malformed or not above 0.
        """
        with suppress(ValueError, TypeError):
            return next((number for number in self.get_numbers(1, *keywords) if number > 0), None)
        return None
