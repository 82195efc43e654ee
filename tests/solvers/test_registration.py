import torch

from ddl_torch.solvers.registration import register_images, warp_images


def test_recovers_translation_independently_per_item(create_body_phantom):
    fixed = torch.cat([create_body_phantom((64, 64), seed) for seed in range(2)])
    moving = torch.stack([fixed[0].roll((3, -2), (1, 2)), fixed[1].roll(2, 2)])
    displacements = register_images(moving, fixed, stiffness=0.05)
    assert (warp_images(moving, displacements) - fixed).norm() < 0.25 * (moving - fixed).norm()
    single_displacements = register_images(moving[:1], fixed[:1], stiffness=0.05)
    torch.testing.assert_close(
        warp_images(moving[:1], single_displacements),
        warp_images(moving, displacements)[:1],
        atol=0.02,
        rtol=0,
    )
