"""The choice of how each file is stored."""

from collections import defaultdict
from dataclasses import dataclass, field

from ddl_torch._utils.console import track_progress
from ddl_torch.archive.dicom import dicomdir
from ddl_torch.archive.dicom.derived_headers import LossyDerivation
from ddl_torch.archive.images import SliceStack, find_stacks, is_dicom_or_nifti
from ddl_torch.archive.listing import Listing, ListingEntry
from ddl_torch.archive.quality import StackStatistics, compute_stack_statistics
from ddl_torch.errors import InputError
from ddl_torch.io.files.opening import get_suffix, join_truncated
from ddl_torch.messages import WarningMessage

# Atlases have a few hundred labels; a scan of more than 8 bits has more values than this.
_MAX_LABEL_COUNT, _MAX_8_BIT_LABEL_COUNT = 512, 128
_LABEL_REPEATED_FRACTION = 0.6  # a scan that is enlarged twofold by repeating voxels has 0.5
_UNSUPPORTED_IMAGE_NOTE = (
    "stored losslessly (not integer-valued greyscale scans; their UIDs refer to the originals)"
)


@dataclass
class PackingPlan:
    """How each file of a source is stored.

    Attributes:
        stacks: The stacks to encode as slabs, each with its statistics if lossy, or None if
            lossless.
        other_files: The files to store as plain bytes.
        replacements: New contents by file name, for updated DICOMDIR files.
        notes: Messages for the user.
    """

    stacks: list[tuple[SliceStack, StackStatistics | None]] = field(default_factory=list)
    other_files: list[ListingEntry] = field(default_factory=list)
    replacements: dict[str, bytes] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def lossy_stacks(self) -> list[tuple[SliceStack, StackStatistics]]:
        """The stacks to encode with loss, with their statistics."""
        return [(stack, statistics) for stack, statistics in self.stacks if statistics]


def build_packing_plan(listing: Listing, derivation: LossyDerivation) -> PackingPlan:
    """Decide whether each file is encoded with loss, encoded losslessly or stored as bytes.

    Args:
        listing: The files to pack.
        derivation: The requested quality, and the generator of new UIDs.

    Returns:
        The plan, with notes on the files that cannot be stored as requested.
    """
    plan, is_lossy = PackingPlan(), derivation.quality.is_lossy
    names_by_note: dict[str, list[str]] = defaultdict(list)
    compressed_names = [entry.name for entry in listing.files if get_suffix(entry.path) == ".zip"]
    stacks = find_stacks(listing.files)
    for stack in track_progress(stacks, "surveying scans"):
        statistics = assess_lossy_eligibility(stack, derivation) if is_lossy else None
        if isinstance(statistics, StackStatistics):
            plan.stacks.append((stack, statistics))
            continue
        if statistics:
            names_by_note[f"stored losslessly ({statistics})"].append(stack.label)
        else:
            compressed_names += [image.entry.name for image in stack.images if image.compressed]
        if images := [i for i in stack.images if not (i.compressed or i.has_negative_zeros)]:
            plan.stacks.append((SliceStack(images), None))
    names_by_note["already compressed, so stored unchanged; uncompressed scans pack smaller"] = (
        compressed_names
    )

    encoded_names = {image.entry.name for stack, _ in plan.stacks for image in stack.images}
    plan.other_files = [entry for entry in listing.files if entry.name not in encoded_names]
    lossy_stacks = [stack for stack, _ in plan.lossy_stacks]
    parsed_names = {image.entry.name for stack in stacks for image in stack.images}
    for entry in plan.other_files if is_lossy else ():
        if entry.path.name.upper() != "DICOMDIR":
            if entry.name not in parsed_names and is_dicom_or_nifti(entry):
                names_by_note[_UNSUPPORTED_IMAGE_NOTE].append(entry.name)
        elif lossy_stacks:
            try:
                if contents := dicomdir.update_dicomdir(entry, lossy_stacks, derivation):
                    plan.replacements[entry.name] = contents
            except InputError:
                names_by_note["unreadable, so not updated with the new UIDs"].append(entry.name)
    plan.notes = [
        f"{note}: {join_truncated(names, 3)}" for note, names in names_by_note.items() if names
    ]
    if listing.skipped:
        names = join_truncated(listing.skipped, 3)
        plan.notes.append(WarningMessage(f"skipped broken links, link cycles or devices: {names}"))
    if is_lossy and not lossy_stacks:
        plan.notes.append("no scan here can be packed with loss, so the archive is lossless")
    return plan


def assess_lossy_eligibility(
    stack: SliceStack, derivation: LossyDerivation
) -> StackStatistics | str:
    """Check whether a stack can be encoded with loss.

    Args:
        stack: The stack, which is read in full.
        derivation: Used to test that its headers can be rewritten.

    Returns:
        The stack's statistics if it can, otherwise the reason why it must stay lossless.
    """
    if reason := next(filter(None, (image.lossless_reason for image in stack.images)), None):
        return reason
    try:
        if any(image.has_undeclared_data() for image in stack.images):
            return "files with more frames or bits than their headers declare"
        statistics = compute_stack_statistics(stack)
        for image in stack.images:
            derivation.build_head_and_tail(image, stack.copy_id, 1.0)
    except InputError:
        return "scans that cannot be decoded or rewritten"
    if statistics.padding_overlaps_tissue:
        return "scans whose padding value lies among their grey values"
    first = stack.images[0]
    max_label_count = _MAX_LABEL_COUNT if first.dtype.itemsize > 1 else _MAX_8_BIT_LABEL_COUNT
    if not first.frames and statistics.distinct_value_count <= max_label_count:
        return "masks or label maps, by their few values"
    if not first.frames and statistics.repeated_fraction > _LABEL_REPEATED_FRACTION:
        return "label maps, by their uniform regions"
    return statistics
