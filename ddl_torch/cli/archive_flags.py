"""The arguments of `ddl archive`."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

_LOSSY_FLAGS: dict[str, dict[str, Any]] = {
    "--max-error": {"type": int, "metavar": "N", "help": "no voxel moves by more grey levels"},
    "--psnr": {"type": float, "metavar": "DB", "help": "every slice holds this, in fewest bytes"},
    "--scale": {
        "type": float,
        "metavar": "S",
        "help": "shrink slices and restore them with VDSR; --psnr is better at any size",
    },
}


def add_archive_actions(parser: ArgumentParser) -> None:
    """Add a subparser for each action of `ddl archive`.

    Args:
        parser: The parser of the `archive` subcommand.
    """
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    pack = actions.add_parser("pack", help="pack a directory into one file, losslessly by default")
    unpack = actions.add_parser("unpack", help="write an archive's files to a directory")
    verify = actions.add_parser("verify", help="decode an archive and test every checksum")
    listing = actions.add_parser("list", help="show an archive's files and their sizes")
    trial = actions.add_parser("trial", help="compare the ways of packing on your own scan")

    for action in (pack, trial):
        action.add_argument("folder", type=Path, help="the input directory, or one file")
    for action in (unpack, verify, listing):
        action.add_argument("file", type=Path)
    # A string, because Path drops the trailing slash that marks a directory.
    pack.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="FILE",
        help="the archive, or a directory ending in /",
    )
    unpack.add_argument("-o", "--output", type=Path, required=True, metavar="FOLDER")
    trial.add_argument("-o", "--output", type=Path, default=Path("ddl-trial"), metavar="FOLDER")

    pack_group = pack.add_argument_group("lossy choices", "Give one at most.")
    trial_group = trial.add_argument_group("choices to try", "Without any, the defaults are tried.")
    for flag, keywords in _LOSSY_FLAGS.items():
        pack_group.add_argument(flag, **keywords)
        trial_group.add_argument(flag, **keywords, nargs="+", action="extend", default=[])
    trial.add_argument(
        "--slices", type=int, default=18, metavar="N", help="slices to encode (default: 18)"
    )
    unpack.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="PATH",
        help="a file or directory in the archive",
    )
    unpack.add_argument(
        "--skip-damaged", action="store_true", help="write only the undamaged files"
    )
