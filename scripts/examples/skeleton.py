"""An articulated figure: random 3D poses, their outlines, and features of those outlines."""

import torch
from scipy.ndimage import distance_transform_edt
from torch import Tensor

# Joint 0 is the pelvis. Each later one: its parent, its offset at rest in cm (right, up, towards
# the camera), and the min and max rotation of that bone about the x, y and z axes in degrees.
_BONES = [
    (0, (0, 50, 0), (-10, 25), (-20, 20), (-15, 15)),  # neck
    (1, (0, 22, 0), (-15, 15), (0, 0), (-15, 15)),  # head
    (1, (19, 0, 0), (0, 0), (0, 0), (-5, 10)),  # shoulder
    (3, (0, -29, 0), (-50, 10), (0, 0), (10, 130)),  # elbow
    (4, (0, -27, 0), (-50, 0), (0, 0), (0, 70)),  # wrist
    (0, (11, -5, 0), (0, 0), (0, 0), (0, 0)),  # hip
    (6, (0, -42, 0), (-50, 15), (0, 0), (0, 35)),  # knee
    (7, (0, -42, 0), (0, 70), (0, 0), (0, 0)),  # ankle
]
# The other side mirrors joints 3 to 8.
_BONES += [
    (parent + 6 * (parent > 2), (-x, y, z), pitch, (-yaw[1], -yaw[0]), (-roll[1], -roll[0]))
    for parent, (x, y, z), pitch, yaw, roll in _BONES[2:]
]
PARENTS = [bone[0] for bone in _BONES]

HALF_WIDTH_CM, _LIMB_RADIUS_CM, _IMAGE_SIZE, _FEATURE_STEP = 110, 8, 48, 4


def sample_poses(count: int, generator: torch.Generator) -> Tensor:
    """Sample joint positions, (count, 15, 3) in cm, with a yaw of up to 40°."""

    def sample_rotations(*limits: tuple[int, int]) -> Tensor:
        rotations = torch.eye(3).expand(count, 3, 3)
        for axis, (min_deg, max_deg) in zip(torch.eye(3), limits, strict=True):
            angles = (
                min_deg + (max_deg - min_deg) * torch.rand(count, generator=generator)
            ).deg2rad()
            cross = torch.linalg.cross(torch.eye(3), axis[None])
            rotations = torch.linalg.matrix_exp(angles[:, None, None] * cross) @ rotations
        return rotations

    joints, frames = [torch.zeros(count, 3)], [sample_rotations((0, 0), (-40, 40), (0, 0))]
    for parent, offset, *limits in _BONES:
        frames.append(frames[parent] @ sample_rotations(*limits))
        joints.append(joints[parent] + frames[-1] @ torch.tensor(offset, dtype=torch.float32))
    return torch.stack(joints, 1)


def render_silhouettes(poses: Tensor) -> Tensor:
    """Project poses (N, 15, 3) along z to boolean masks, (N, 48, 48) with y upwards."""
    axis = torch.linspace(-HALF_WIDTH_CM, HALF_WIDTH_CM, _IMAGE_SIZE)
    inside = torch.zeros(len(poses), _IMAGE_SIZE, _IMAGE_SIZE, dtype=torch.bool)
    for joint, parent in enumerate(PARENTS, 1):
        left, bottom, _ = poses[:, parent].T[..., None, None]
        bone_x, bone_y, _ = (poses[:, joint] - poses[:, parent]).T[..., None, None]
        x, y = axis - left, axis[:, None] - bottom
        bone_fraction = ((x * bone_x + y * bone_y) / (bone_x**2 + bone_y**2 + 1e-6)).clamp(0, 1)
        inside |= (x - bone_fraction * bone_x) ** 2 + (
            y - bone_fraction * bone_y
        ) ** 2 < _LIMB_RADIUS_CM**2
    return inside


def compute_outline_features(masks: Tensor) -> Tensor:
    """Compute signed distances from the outline in pixels, at 12 x 12 points: (N, 144)."""
    distances = [distance_transform_edt(~x) - distance_transform_edt(x) for x in masks.numpy()]
    grid = slice(_FEATURE_STEP // 2, None, _FEATURE_STEP)
    return torch.stack([torch.from_numpy(x[grid, grid]).float().flatten() for x in distances])


def corrupt_features(features: Tensor, fraction: float, generator: torch.Generator) -> Tensor:
    """Replace a random `fraction` of the entries by uniform values in the features' range."""
    draws, values = torch.rand(2, *features.shape, generator=generator)
    return torch.where(
        draws < fraction, torch.lerp(features.min(), features.max(), values), features
    )
