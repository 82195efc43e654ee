"""Partitioning of stacks into slabs, which are encoded independently."""

from itertools import pairwise

from ddl_torch.archive.codecs.transform import MAX_GROUP_PLANES

_TARGET_SLAB_VOXELS = 10_000_000
_MAX_SLAB_PLANES = 16 * MAX_GROUP_PLANES


def compute_slab_ranges(plane_count: int, plane_area: int) -> list[slice]:
    """Partition planes into slabs of similar size, aligned to transform groups if one fits.

    Args:
        plane_count: The number of planes in the stack.
        plane_area: The number of voxels in a plane.

    Returns:
        Consecutive ranges that cover all planes.
    """
    max_planes = min(max(_TARGET_SLAB_VOXELS // plane_area, 1), _MAX_SLAB_PLANES)
    group_size = MAX_GROUP_PLANES if max_planes >= MAX_GROUP_PLANES else 1
    group_count = -(-plane_count // group_size)
    slab_count = -(-group_count // (max_planes // group_size))
    boundaries = [
        min(plane_count, group_size * -(-group_count * index // slab_count))
        for index in range(slab_count + 1)
    ]
    return [slice(*ends) for ends in pairwise(boundaries)]
