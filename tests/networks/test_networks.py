import numpy as np
import pytest
import torch

from ddl_torch.networks import Lista, UNet, VdsrNet, apply_tiled
from ddl_torch.sparse import fista, ista


@pytest.mark.parametrize("learn_steps", [True, False])
def test_untrained_lista_matches_ista(learn_steps):
    rng = np.random.default_rng(0)
    atoms, signals = rng.normal(size=(20, 8)), rng.normal(size=(5, 8))
    lipschitz, codes = np.linalg.norm(atoms, 2) ** 2, np.zeros((5, 20))
    for _ in range(7):
        codes = codes + (signals - codes @ atoms) @ atoms.T / lipschitz
        codes = np.sign(codes) * np.maximum(np.abs(codes) - 0.8 / lipschitz, 0)
    lista = Lista(20, 8, steps=7, learn_steps=learn_steps).double()
    lista.initialise_as_ista(torch.from_numpy(atoms), weight=0.8)
    actual = lista(torch.from_numpy(signals), torch.from_numpy(atoms))
    assert 0.1 < np.mean(codes == 0) < 0.9
    np.testing.assert_allclose(actual.detach(), codes, atol=1e-12)


def test_vdsr_parameter_count_matches_paper():
    network = VdsrNet(20, 64, bias=True, detail_gain=0)
    expected = (9 * 64 + 64) + 18 * (9 * 64 * 64 + 64) + (9 * 64 + 1)
    assert sum(p.numel() for p in network.parameters()) == expected == 665_921


@pytest.mark.parametrize(
    "create_network",
    [
        lambda: VdsrNet(4, 4, bias=True, detail_gain=3),
        lambda: UNet(1, [4, 4]),
        lambda: UNet(1, [3, 3, 3]),
    ],
)
@torch.no_grad()
def test_tiled_output_matches_untiled(create_network):
    torch.manual_seed(0)
    network = create_network().double().eval()
    for parameter in network.parameters():
        parameter.normal_(0, 0.3)
    sigma_arguments = () if isinstance(network, VdsrNet) else (torch.tensor(0.1),)
    image, calls = torch.rand(1, 1, 301, 277, dtype=torch.float64), []

    def apply_network(tile):
        calls.append(tile.shape)
        return network(tile, *sigma_arguments)

    period = getattr(network, "shift_period", 1)
    tiled = apply_tiled(
        apply_network,
        image,
        receptive_radius=network.receptive_radius,
        tile_size=90,
        shift_period=period,
    )
    assert len(calls) > 4
    torch.testing.assert_close(tiled, apply_network(image))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_trained_lista_outperforms_ista_with_ten_times_the_steps(dtype, tied):
    generator = torch.Generator().manual_seed(0)
    # Coherent atoms, like those learned from images.
    atoms = torch.randn(40, 16, dtype=dtype, generator=generator) * 0.85 ** torch.arange(16)
    atoms /= atoms.norm(dim=1, keepdim=True)
    planted = torch.randn(4500, 40, dtype=dtype, generator=generator)
    signals = (planted * (torch.rand(4500, 40, generator=generator) < 0.06)) @ atoms
    training, held_out = signals.split([4000, 500])
    lista = Lista(40, 16, steps=5, tied=tied, dtype=dtype)
    lista.fit(training, atoms, 0.05, updates=300, generator=generator)
    reference_codes = fista(held_out, atoms, 0.05, steps=2000)
    error = (lista(held_out, atoms) - reference_codes).norm()
    assert error < (ista(held_out, atoms, 0.05, steps=50) - reference_codes).norm()


def test_lista_fit_is_scale_equivariant_and_reports_required_dtype():
    signals, atoms = torch.randn(220, 8, generator=torch.Generator().manual_seed(0)).split(
        [200, 20]
    )
    codes = []
    for scale in (1, 2.0**-80):
        lista, generator = Lista(20, 8, steps=3), torch.Generator().manual_seed(0)
        lista.fit(scale * signals, atoms, scale * 0.5, updates=20, generator=generator)
        codes.append(lista(scale * signals, atoms) / scale)
    torch.testing.assert_close(*codes, atol=1e-3, rtol=0)
    with pytest.raises(ValueError, match=r"dtype=torch\.float64"):
        lista.fit(signals.double(), atoms, 0.5, generator=generator)
