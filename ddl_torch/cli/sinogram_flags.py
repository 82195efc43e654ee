"""The flags that fill `SinogramOptions`, which rejects the values that do not parse here."""

import re
from argparse import ArgumentParser
from typing import Any

_LENGTH_FLAGS = {
    "--detector-mm": "the width of a bin on the detector (default: 1)",
    "--row-mm": "the height of a row on the detector (default: a bin's width)",
    "--source-to-axis-mm": "with the next, makes it a fan or cone beam",
    "--source-to-detector-mm": "measured from the source too",
    "--offset-mm": "from the central ray to the detector's middle, in place of --centre",
    "--row-offset-mm": "from a cone's central ray to the detector's middle row (default: 0)",
    "--pixel-mm": "the image's pixel (default: a bin, as seen at the axis)",
    "--slice-mm": "the distance between slices (default: a row, as seen at the axis)",
}


def add_sinogram_flags(parser: ArgumentParser) -> None:
    """Add the flags that describe a CT scan's geometry and preprocessing.

    Args:
        parser: The parser of `infer` or `inspect`.
    """
    group = parser.add_argument_group(
        "CT scans",
        "These override or complete what a file records. Any of them makes a sinogram of a TIFF "
        "stack or a .npy file.",
    )

    def add_flag(*names: str, metavar: str, help: str, type: Any = parse_number_or_text) -> None:
        group.add_argument(*names, metavar=metavar, help=help, type=type)

    add_flag(
        "--angles",
        metavar="RANGE_OR_FILE",
        help="in degrees: 0:180 leaves the end out, 0..180 includes it; or a file or array of them",
        type=str,
    )
    group.add_argument("--radians", action="store_const", const=True, help="angles are in radians")
    add_flag(
        "--beam", metavar="KIND", help="parallel, fan or cone (default: from distances and rows)"
    )
    add_flag(
        "--centre",
        "--center",
        metavar="BIN",
        help="where the rotation axis projects, counted from 0; or auto (default) or middle",
    )
    add_flag(
        "--flats",
        metavar="FILE_OR_LEVEL",
        help="the open beam, which marks the data as counts; none for line integrals",
    )
    add_flag("--darks", metavar="FILE_OR_LEVEL", help="the detector without the beam")
    group.add_argument(
        "--keep-bad-rays",
        action="store_const",
        const=True,
        help="do not mask lost views, dead bins and dropouts",
    )
    add_flag(
        "--photons", metavar="N", help="a ray's count in the open beam (default: from the flats)"
    )
    add_flag("--water-per-mm", metavar="MU", help="water's attenuation, which makes the output HU")
    add_flag(
        "--rows",
        metavar="START:STOP",
        help="which rows or slices to read, as in Python",
        type=_parse_rows,
    )
    add_flag(
        "--size",
        metavar="N_OR_HxW",
        help="the image's pixels (default: one a bin)",
        type=_parse_size,
    )
    add_flag("--slices", metavar="N", help="of a cone beam's volume (default: all that are seen)")
    for name, help_text in _LENGTH_FLAGS.items():
        add_flag(name, metavar="MM", help=help_text)


def join_negative_values(arguments: list[str]) -> list[str]:
    """Join each flag to a following negative value, which argparse would read as a flag.

    Args:
        arguments: The command-line arguments.

    Returns:
        The arguments, with `--angles -90:90` as `--angles=-90:90`.
    """
    joined: list[str] = []
    for argument in arguments:
        if joined and re.fullmatch(r"--[a-z-]+", joined[-1]) and re.match(r"-\.?\d", argument):
            joined[-1] += f"={argument}"
        else:
            joined.append(argument)
    return joined


def parse_number_or_text(text: str) -> float | str:
    """Return a flag's value as a float, or unchanged if it is not a number.

    Args:
        text: The flag's value.
    """
    try:
        return float(text)
    except ValueError:
        return text


def _parse_size(text: str) -> tuple[float | str, ...]:
    return tuple(map(parse_number_or_text, re.split("[x,]", text)))


def _parse_rows(text: str) -> slice | str:
    if re.fullmatch(r"-?\d+", text):
        return slice(int(text), int(text) + 1 or None)
    if re.fullmatch(r"(-?\d+)?:(-?\d+)?(:\d*)?", text):
        return slice(*(int(part) if part else None for part in text.split(":")))
    return text
