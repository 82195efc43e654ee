"""Denoise a stack of slices by coding its blocks over one dictionary."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from ddl_torch._utils.settings import require_positive
from ddl_torch.errors import InputError
from ddl_torch.methods.dictionary.patch_coder import PatchCoder, build_coder_network, pad_dictionary
from ddl_torch.methods.dictionary.patch_grid import PaddedPatchGrid
from ddl_torch.methods.dictionary.settings import CodingSettings
from ddl_torch.networks import apply_tiled
from ddl_torch.sparse import Dictionary, learn_dictionary

_LEARNING_STAGES = 3  # The learner's passes are spread over this many iterations.
_ENTRY_CHUNK_SIZE, _SLICE_CHUNK_SIZE = 2**22, 16
_SUBSPACE_DIMENSION = 6  # For GPCA; `sparsity` is only an upper bound here, and far too large.


@dataclass(frozen=True)
class PriorSettings(CodingSettings):
    """The settings of `SparsePrior`, beyond those of `CodingSettings`.

    Attributes:
        source: `image` learns the atoms from the image being reconstructed, `dct` fixes them, and
            `training` learns them once from training images.
        bound: The RMS residual at which a pursuit stops, as a multiple of sigma.
        threshold: The weight of the l1 term, as a multiple of `bound`.
    """

    source: Literal["image", "dct", "training"] = "image"
    patch: int = 8
    stride: int = 1
    sparsity: int = 24
    bound: float = 1.1
    threshold: float = 1.6
    training_patches: int = 40_000

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "bound")
        if self.atoms < math.prod(self.block):
            raise InputError(
                f"atoms={self.atoms} cannot span blocks of {math.prod(self.block)} pixels; "
                "use more atoms, or a smaller patch or depth."
            )


class SparsePrior:
    """A denoiser of stacks, (planes, slices, H, W), with one sigma per slice, (slices,).

    A real image has one plane; a complex image has two, which share the atoms. Each block is
    divided by its sigma before it is coded.

    Args:
        settings: The block shape, the learner and the coder, which must not be None.
        atoms: The initial dictionary, (K, block pixels). It is not modified in place.
        generator: A CPU generator, for sampling and learning.
    """

    def __init__(self, settings: PriorSettings, atoms: Tensor, generator: torch.Generator) -> None:
        self.settings, self.atoms, self.generator = settings, atoms, generator
        self.tolerance = settings.bound * math.sqrt(atoms.shape[1])
        self.coder = PatchCoder(
            settings.coder,
            min(settings.sparsity, *atoms.shape),
            settings.threshold * settings.bound,
            settings.ista_steps,
            self.tolerance,
            build_coder_network(settings.coder, atoms, settings.ista_steps),
        )

    def __call__(
        self, stack: Tensor, sigmas: Tensor, iteration: int, iteration_count: int
    ) -> Tensor:
        """Denoise `stack` in iteration `iteration` of `iteration_count`, learning in some."""
        settings, is_adaptive = self.settings, self.settings.source == "image"
        learning_iterations = {
            stage * iteration_count // _LEARNING_STAGES for stage in range(_LEARNING_STAGES)
        }
        if iteration in learning_iterations and (is_adaptive or self.coder.network):
            blocks = self.sample_blocks(stack, sigmas, settings.training_patches)
            if is_adaptive:
                self.learn_atoms(blocks, math.ceil(settings.ksvd_rounds / len(learning_iterations)))
            self.coder.fit(blocks, Dictionary(self.atoms), self.generator)
        if iteration == iteration_count - 1:
            return self._denoise(stack, sigmas, settings.stride)
        # Earlier iterations use a coarser grid, shifted each time to avoid blocking artefacts.
        stride = max(settings.stride, settings.patch // 4)
        row_shift, column_shift = iteration % stride, (iteration + iteration // stride) % stride
        shifted = functional.pad(stack, (column_shift, 0, row_shift, 0), "replicate")
        return self._denoise(shifted, sigmas, stride)[..., row_shift:, column_shift:]

    def sample_blocks(self, stack: Tensor, sigmas: Tensor, count: int) -> Tensor:
        """Sample distinct blocks, subtract their means, and divide them by their sigmas.

        Args:
            stack: (planes, slices, H, W).
            sigmas: One value per slice, (slices,).
            count: The maximum number of blocks.

        Returns:
            (N, block pixels).
        """
        block = self.settings.block
        slice_padding, row_padding, column_padding = (
            max(0, side - length) for side, length in zip(block, stack.shape[1:], strict=True)
        )
        windows = functional.pad(
            stack, (0, column_padding, 0, row_padding, 0, slice_padding), "replicate"
        )
        sigmas = functional.pad(sigmas[None], (0, slice_padding), "replicate")[0].unfold(
            0, block[0], 1
        )
        for axis, side in enumerate(block, start=1):
            windows = windows.unfold(axis, side, 1)
        grid_shape = windows.shape[:4]
        # Stratified sampling: one block per equal interval, which avoids a full permutation.
        count = min(count, grid_shape.numel())
        starts = torch.arange(count) * grid_shape.numel() // count
        flat_indices = starts + torch.randint(
            grid_shape.numel() // count, (count,), generator=self.generator
        )
        coordinates = torch.unravel_index(flat_indices.to(stack.device), grid_shape)
        rows = windows[coordinates].flatten(1)
        return (rows - rows.mean(1, keepdim=True)) / _pool_sigmas(sigmas)[coordinates[1]]

    def learn_atoms(self, blocks: Tensor, rounds: int) -> bool:
        """Update `atoms` on the blocks whose norm exceeds the noise bound.

        Args:
            blocks: The result of `sample_blocks`, (N, block pixels).
            rounds: The number of passes of the learner.

        Returns:
            Whether there were enough such blocks. If not, `atoms` is unchanged.
        """
        blocks = blocks[torch.linalg.vector_norm(blocks, dim=1) > self.tolerance]
        atom_count, atom_length = self.atoms.shape
        if len(blocks) < (atom_length if self.settings.learner == "direct" else atom_count):
            return False
        learned = learn_dictionary(
            blocks,
            atom_count,
            min(self.coder.sparsity, _SUBSPACE_DIMENSION, atom_length - 1),
            coder=self.coder.solve_codes,
            start=self.atoms[self.atoms.any(1)],
            rounds=rounds,
            generator=self.generator,
            **self.settings.get_learner_arguments(),
        )
        self.atoms = pad_dictionary(learned, atom_count).atoms
        return True

    def _denoise(self, stack: Tensor, sigmas: Tensor, stride: int) -> Tensor:
        block, chunks = self.settings.block, []
        for first_slice in range(0, len(sigmas), _SLICE_CHUNK_SIZE):
            overlap = min(first_slice, block[0] - 1)
            input_slices = slice(
                first_slice - overlap, first_slice + _SLICE_CHUNK_SIZE + block[0] - 1
            )
            entries_per_pixel = (
                len(stack) * len(sigmas[input_slices]) * math.prod(block) / stride**2
            )
            tile_size = max(4 * block[1], math.isqrt(int(_ENTRY_CHUNK_SIZE / entries_per_pixel)))
            denoise_tile = partial(self._denoise_tile, sigmas=sigmas[input_slices], stride=stride)
            chunk = apply_tiled(
                denoise_tile,
                stack[:, input_slices],
                receptive_radius=block[1] - 1,
                shift_period=stride,
                tile_size=tile_size,
            )
            chunks.append(chunk[:, overlap : overlap + _SLICE_CHUNK_SIZE])
        return torch.cat(chunks, 1)

    def _denoise_tile(self, tile: Tensor, sigmas: Tensor, stride: int) -> Tensor:
        depth, sigmas = self.settings.depth, sigmas[None, None]
        slice_sigmas = PaddedPatchGrid(sigmas.shape, (depth,), (1,))(sigmas)[0]
        block_sigmas = _pool_sigmas(slice_sigmas)
        patch_grid = PaddedPatchGrid(tile[:, None].shape, self.settings.block, (1, stride, stride))
        blocks = patch_grid(tile[:, None]).unflatten(1, (len(slice_sigmas), -1))
        rows = (blocks - blocks.mean(3, keepdim=True)).div_(block_sigmas[..., None]).flatten(0, 2)
        noise = rows.sub_(self.coder.synthesise(rows, self.atoms, self.atoms))
        # A saturated or shrunken code leaves signal in the residual; subtract only up to the bound.
        norms = torch.linalg.vector_norm(noise, dim=1, keepdim=True)
        noise.mul_(self.tolerance / norms.clamp(min=self.tolerance))
        # Scale down the correction of a slice whose sigma is below that of its block.
        noise.view(*blocks.shape[:3], depth, -1).mul_(
            slice_sigmas.minimum(block_sigmas)[:, None, :, None]
        )
        return tile - patch_grid.average(noise.view(len(tile), -1, noise.shape[1]))[:, 0]


def _pool_sigmas(sigmas: Tensor) -> Tensor:
    """Pool the sigmas of each block's slices by RMS, from (blocks, depth) to (blocks, 1)."""
    return sigmas.square().mean(1, keepdim=True).sqrt()
