"""A dictionary pair over image patches: code with one, synthesise with the other."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ddl_torch._utils.devices import disable_autocast
from ddl_torch.methods.dictionary.features import Features, build_feature_matrix
from ddl_torch.methods.dictionary.patch_coder import LinearDual, PatchCoder, pad_dictionary
from ddl_torch.methods.dictionary.patch_grid import PaddedPatchGrid, map_patches_linearly
from ddl_torch.networks import Lista, apply_tiled
from ddl_torch.solvers.regression import RidgeRegression
from ddl_torch.sparse import Dictionary, learn_dictionary, learn_pair

# Patches whose RMS contrast is below this multiple of sigma are not scaled up to unit norm.
_CONTRAST_FLOOR = 4.0
_ROW_CHUNK_SIZE = 8192


class DictionaryPair(nn.Module):
    """Predicts a patch's error as z·high + x·bypass, where z codes its features x over `low`.

    Features are a linear map of the patch and of any guides, scaled to at most unit norm. The
    linear `bypass` carries what needs no sparse code, such as plain sharpening.

    Args:
        channels: The number of real planes of the image.
        block: The patch shape, (patch, patch) or (depth, patch, patch).
        stride: The distance between patches in pixels.
        atom_count: The number of atoms in each dictionary.
        guide_channels: The number of guide planes that follow those of the image.
        by_level: Whether features are scaled by sigma alone. A coder's threshold or bound is then a
            multiple of the noise, and a strong edge is not changed more than a faint one.
    """

    def __init__(
        self,
        channels: int,
        block: tuple[int, ...],
        stride: int,
        atom_count: int,
        guide_channels: int = 0,
        *,
        by_level: bool = False,
    ) -> None:
        super().__init__()
        self.channels, self.block, self.patch, self.stride = channels, block, block[-1], stride
        self.by_level = by_level
        feature_length, output_length = (
            (channels + extra) * math.prod(block) for extra in (guide_channels, 0)
        )
        self.whitening = nn.Buffer(torch.eye(feature_length))
        # The scale of `high` and `bypass`, factored out so that `low`'s learning rate suits them.
        self.gain = nn.Buffer(torch.ones(()))
        self.low = nn.Parameter(torch.zeros(atom_count, feature_length))
        self.high = nn.Parameter(torch.zeros(atom_count, output_length))
        self.bypass = nn.Parameter(torch.zeros(feature_length, output_length))

    def forward(
        self, planes: Tensor, sigma: Tensor, coder: PatchCoder, *, convolutional: bool = False
    ) -> Tensor:
        """Add the predicted error to slices or volumes.

        Args:
            planes: (batch, channels + guide_channels, H, W), with a slice axis for 3D blocks.
            sigma: The standard deviation of their error, one value per item.
            coder: Codes the features over `low`.
            convolutional: Whether a LISTA coder codes all patches jointly.

        Returns:
            The corrected planes, without the guides.
        """
        network = coder.network
        if isinstance(network, LinearDual):  # The contrast cancels, leaving one convolution.
            errors = self.gain * self.whitening @ (network.dual.T @ self.high + self.bypass)
            return planes + map_patches_linearly(planes, errors, self.patch, self.stride)
        joint_coder = network if convolutional and isinstance(network, Lista) else None

        def correct_tile(tile: Tensor) -> Tensor:
            patch_grid, image_planes = self._build_patch_grid(tile), tile[:, : self.channels]
            features, contrast = self.compute_features(patch_grid(tile), sigma)
            rows = features.flatten(0, 1)

            def average_overlaps(residuals: Tensor) -> Tensor:
                image = patch_grid.grid.average(residuals.view_as(features) * contrast)
                return (patch_grid.grid(image) / contrast).flatten(0, 1)

            if joint_coder:
                coded = joint_coder(rows, self.low, average_overlaps) @ self.high
            else:
                coded = coder.synthesise(rows, self.low, self.high)
            errors = torch.addmm(coded, rows, self.bypass).unflatten(0, features.shape[:2])
            return image_planes + self._build_patch_grid(image_planes).average(
                errors * (self.gain * contrast)
            )

        receptive_radius = self.patch + (joint_coder.steps * (self.patch - 1) if joint_coder else 0)
        tile_size = max(32, 256 // math.isqrt(planes.shape[2:-2].numel()))
        return apply_tiled(
            correct_tile,
            planes,
            receptive_radius=receptive_radius,
            shift_period=self.stride,
            tile_size=tile_size,
        )

    def sample_patches(
        self, planes: Tensor, clean: Tensor, sigma: Tensor, count: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Sample training patches without replacement, with a low probability for flat ones.

        Args:
            planes: Degraded planes with any guides, as for `forward`.
            clean: The corresponding clean planes, without guides.
            sigma: The standard deviation of the error, one value per item.
            count: The maximum number of patches.
            generator: A CPU generator.

        Returns:
            The patches, (N, n), their errors (clean minus degraded), (N, m), and sigmas, (N,).
        """
        patch_grid = self._build_patch_grid(planes)
        patches, clean_patches = (
            patch_grid(planes).flatten(0, 1),
            self._build_patch_grid(clean)(clean).flatten(0, 1),
        )
        sigmas = sigma.flatten().repeat_interleave(patch_grid.grid.range_shape[0])
        sampling_weights = (patches.std(1) / sigmas).clamp(0.01, 1).cpu()
        indices = torch.multinomial(
            sampling_weights, min(count, len(sampling_weights)), generator=generator
        )
        patches = patches[indices]
        return (
            patches,
            clean_patches[indices] - patches[:, : clean_patches.shape[1]],
            sigmas[indices],
        )

    def compute_features(self, patches: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the normalised features of patches.

        Args:
            patches: (batch, N, n).
            sigma: The standard deviation of their error, one value per item.

        Returns:
            The features, (batch, N, n), and the contrasts that they were divided by, (batch, N, 1)
            or, with `by_level`, (batch, 1, 1).
        """
        with disable_autocast(patches.device):  # Detail is about 1% of a patch's mean.
            features = patches @ self.whitening
        floor = (
            _CONTRAST_FLOOR * math.sqrt(math.prod(self.block)) * sigma.reshape(-1, 1, 1)
        ).square()
        contrast = (floor if self.by_level else floor + features.square().sum(2, True)).sqrt()
        return features / contrast, contrast

    @property
    def noise_norm(self) -> float:
        """The norm of the features of a flat patch under white noise of the given sigma."""
        return math.sqrt(self.channels) / _CONTRAST_FLOOR

    @torch.no_grad()
    def fit(
        self,
        patches: Tensor,
        errors: Tensor,
        sigmas: Tensor,
        coder: PatchCoder,
        *,
        kind: Features,
        artefact_atoms: int,
        stacked: bool,
        generator: torch.Generator,
        **learner_arguments: Any,
    ) -> None:
        """Learn `low`, then regress `high` and `bypass` on the coder's codes.

        Args:
            patches: Degraded patches, (N, n).
            errors: Their errors, (N, m).
            sigmas: Their sigmas, (N,).
            coder: The coder to learn with. Its network, if any, is fitted too.
            kind: The type of features; see `build_feature_matrix`.
            artefact_atoms: The number of atoms to learn from the errors alone.
            stacked: Whether to learn both dictionaries jointly instead, with a zero bypass.
            generator: A CPU generator.
            **learner_arguments: Passed to `learn_dictionary` or `learn_pair`.
        """
        self.whitening.copy_(build_feature_matrix(kind, patches, self.block))
        features, contrast = (
            part[:, 0] for part in self.compute_features(patches[:, None], sigmas)
        )
        errors = errors / contrast
        artefacts = -errors @ self.whitening[: errors.shape[1]] if artefact_atoms else None
        self.gain.copy_(errors.square().sum(1).mean().sqrt().clamp(min=1e-6))
        errors = errors / self.gain
        sizes = len(self.low), coder.sparsity
        learner_arguments |= {"coder": coder.solve_codes, "generator": generator}
        # Without normalisation, a few strong edges would dominate both dictionaries.
        normaliser = (1 + features.square().sum(1, True)).rsqrt() if self.by_level else 1
        if stacked:
            learned = learn_pair(
                normaliser * features,
                normaliser * errors,
                *sizes,
                coupling="stacked",
                **learner_arguments,
            )
        elif artefacts is not None:
            parts = (features - artefacts, sizes[0] - artefact_atoms), (artefacts, artefact_atoms)
            atom_sets = [
                learn_dictionary(*part, coder.sparsity, **learner_arguments).atoms for part in parts
            ]
            learned = Dictionary(torch.cat(atom_sets))
        else:
            learned = learn_dictionary(normaliser * features, *sizes, **learner_arguments)
        learned = pad_dictionary(learned, len(self.low))
        self.low.copy_(learned.atoms)
        coder.fit(features, learned, generator)
        if learned.high is None:
            # A compromise between equal patch weights and the squared error, which edges dominate.
            self._fit_synthesis(features, errors, contrast.sqrt(), coder)
        else:
            self.high.copy_(learned.high)
            self.bypass.zero_()

    def render_atoms(self) -> Tensor:
        """Draw each low atom above its high one, normalised: (K, 2 * patch, planes * patch)."""
        high = functional.pad(self.high, (0, self.low.shape[1] - self.high.shape[1]))
        atoms = functional.normalize(torch.stack([self.low, high], 1).detach(), dim=2)
        atoms = atoms.unflatten(2, (-1, self.patch, self.patch))
        return atoms.transpose(2, 3).reshape(len(atoms), 2 * self.patch, -1)

    def _build_patch_grid(self, planes: Tensor) -> PaddedPatchGrid:
        return PaddedPatchGrid(
            planes.shape, self.block, tuple(min(self.stride, side) for side in self.block)
        )

    def _fit_synthesis(
        self, features: Tensor, errors: Tensor, weights: Tensor, coder: PatchCoder
    ) -> None:
        regression = RidgeRegression()
        columns = features, errors, weights
        for x, y, weight in zip(*(part.split(_ROW_CHUNK_SIZE) for part in columns), strict=True):
            regression.add(weight * torch.cat([coder.encode_dense(x, self.low), x], 1), weight * y)
        high, bypass = regression.solve(ridge=1e-3).split([len(self.low), len(self.bypass)])
        self.high.copy_(high)
        self.bypass.copy_(bypass)
