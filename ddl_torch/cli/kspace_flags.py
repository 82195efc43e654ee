"""The flags that describe raw MRI data and select outputs other than the magnitude image."""

from argparse import ArgumentParser
from pathlib import Path


def add_kspace_flags(parser: ArgumentParser, *, reconstructs: bool) -> None:
    """Add the flags that fill `KspaceOptions`.

    Args:
        parser: The parser of `infer` or `inspect`.
        reconstructs: Whether the subcommand reconstructs. If not, only `--oversampling` is added.
    """
    group = parser.add_argument_group("k-space")
    group.add_argument(
        "--oversampling",
        type=parse_factors,
        metavar="FACTOR",
        help="of the readout, or two factors as y,x (default: the header's, or none)",
    )
    if not reconstructs:
        return
    group.add_argument(
        "--voxel-mm",
        type=parse_factors,
        metavar="SLICE,Y,X",
        help="the output's spacing, or one size for all, where the file has none (default: 1)",
    )
    group.add_argument(
        "--coils", type=int, metavar="N", help="compress to so many (default: at most 16)"
    )
    group.add_argument(
        "--sets", type=int, metavar="N", help="of coil maps (default: 2 if folded over, else 1)"
    )
    group.add_argument(
        "--keep-kspace",
        action="store_true",
        help="do not replace spikes, and do not pad or shift an array",
    )
    group.add_argument("--complex", action="store_true", help="keep the phase, in .npy or .cfl")
    group.add_argument("--maps", type=Path, metavar="FILE", help="also write the coil maps")
    group.add_argument("--g-factor", type=Path, metavar="FILE", help="also write SENSE's g-factor")


def parse_factors(text: str) -> float | tuple[float, ...]:
    """Parse comma-separated numbers.

    Args:
        text: A flag's value, such as `2` or `1,2`.

    Returns:
        A float for one number, and otherwise a tuple.
    """
    numbers = tuple(map(float, text.split(",")))
    return numbers[0] if len(numbers) == 1 else numbers
