"""The `ddl` command. Each subcommand imports what it needs, so that `--help` is instant."""

import argparse
import gc
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from ddl_torch import __version__
from ddl_torch.cli.archive_flags import add_archive_actions
from ddl_torch.cli.kspace_flags import add_kspace_flags
from ddl_torch.cli.signals import exit_on_termination
from ddl_torch.cli.sinogram_flags import (
    add_sinogram_flags,
    join_negative_values,
    parse_number_or_text,
)
from ddl_torch.errors import InputError, report_allocation_errors

_HYDRA_COMMANDS = {
    "train": "fit one method to a directory of scans (Hydra: task=, method=, data.path=, out=)",
    "compare": "fit, tune and score several methods (Hydra: task=, methods=[], data.path=, out=)",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the `ddl` command.

    Args:
        arguments: The arguments after the program name. None reads `sys.argv`, and lets the command
            adjust the process's garbage collector.

    Returns:
        The exit status: 0 on success, 2 for invalid input or an OS error, 130 after an interrupt
        and 141 for a closed pipe.
    """
    owns_process = arguments is None
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    # By default torch's idle threads spin for milliseconds, starving our kernels' threads.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    try:
        with exit_on_termination():
            _run_command(arguments, owns_process=owns_process)
    except InputError as error:
        return _report_error(str(error))
    except BrokenPipeError:  # a reader such as `head` has closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        return _report_error(
            f"{error.filename}: {error.strerror}." if error.filename else str(error)
        )
    except KeyboardInterrupt:
        if arguments and arguments[0] in _HYDRA_COMMANDS:
            print("ddl: stopped; the same command resumes.", file=sys.stderr)
        return 130
    finally:
        if owns_process:
            # Garbage collection at exit takes 0.5 s, but Triton reports frozen objects as leaks.
            gc.unfreeze() if "triton" in sys.modules else gc.freeze()
    return 0


def _run_command(arguments: list[str], *, owns_process: bool) -> None:
    if arguments and arguments[0] in _HYDRA_COMMANDS:
        from ddl_torch.cli.config.hydra_apps import run_hydra_command

        with report_allocation_errors(
            arguments[0], "lower method.recipe.batch_size, data.crop or task.size"
        ):
            run_hydra_command(arguments[0], arguments[1:])
        return
    options, settings = _build_parser().parse_known_args(join_negative_values(arguments))
    if owns_process and options.command != "archive":
        _import_methods()
    from ddl_torch.cli import commands

    paths = (vars(options).get(name) for name in ("input", "path", "folder", "file"))
    advice = "free some memory, or process a smaller part of the data"
    with report_allocation_errors(next(filter(None, paths), options.command), advice):
        commands.run_subcommand(options, settings)


def _import_methods() -> None:
    """Import the methods with garbage collection off, as it would rescan torch's objects."""
    gc.disable()
    import_module("ddl_torch.methods")
    gc.freeze()
    gc.enable()


def _report_error(message: str) -> int:
    print("ddl: " + " ".join(message.splitlines()), file=sys.stderr)
    return 2


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ddl",
        description="Train, compare and apply reconstruction methods for CT, MRI and images.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    demo = commands.add_parser("demo", help="compare methods on two real slices, offline")
    demo.add_argument("-o", "--output", type=Path, default=Path("ddl-demo"), metavar="DIR")

    commands.add_parser("list", help="show tasks, methods and shipped checkpoints")

    inspect = commands.add_parser("inspect", help="show what is found in a path, and assumed")
    inspect.add_argument("path", type=Path)

    for name, summary in _HYDRA_COMMANDS.items():
        commands.add_parser(name, help=summary)

    infer = commands.add_parser(
        "infer",
        help="apply a model to an image, a sinogram or k-space",
        epilog="key=value arguments change the method's settings, such as weight=0.2 for tv.",
    )
    infer.add_argument("model", help="a checkpoint, a shipped name or a method without training")
    images = infer.add_argument_group("images", "Without these, the task is the model's own.")
    images.add_argument("--task", help="sr, denoise, deblur or inpaint")
    images.add_argument(
        "--scale", type=float, help="sr: how much to enlarge (default: the model's, or 2)"
    )
    images.add_argument(
        "--blur",
        type=parse_number_or_text,
        metavar="SIGMA_OR_FILE",
        help="deblur: a Gaussian's deviation in pixels, or an image of the point-spread function",
    )
    images.add_argument(
        "--mask", type=Path, metavar="FILE", help="inpaint: an image, non-zero at missing pixels"
    )
    images.add_argument(
        "--noise",
        type=float,
        metavar="LEVEL",
        help="its deviation in the file's units (default: estimated, or 0 for inpaint)",
    )
    images.add_argument(
        "--keep-stuck-pixels", action="store_true", help="do not replace isolated extreme pixels"
    )
    infer.add_argument(
        "--guide",
        type=Path,
        metavar="SCAN",
        help="the registered MR or CT scan, for a guided model",
    )
    infer.add_argument(
        "--plugin", type=Path, metavar="FILE", help="the Python file that defines your own method"
    )
    infer.add_argument("--device", help="such as cpu or cuda:1 (default: CUDA if there is one)")

    simulate = commands.add_parser(
        "simulate",
        help="turn a clean image into a measurement that infer reads",
        epilog="key=value arguments change the task's settings, such as views=60.",
    )
    simulate.add_argument("task")
    simulate.add_argument("--seed", type=int, default=0)
    simulate.add_argument(
        "--mask", type=Path, metavar="FILE", help="inpaint: where to write the mask of the holes"
    )

    add_archive_actions(commands.add_parser("archive", help="pack scans into one checked file"))

    for command in (infer, simulate):
        command.add_argument("input", type=Path)
        command.add_argument(
            "-o", "--output", type=Path, required=True, help="its ending sets the format"
        )
        command.add_argument(
            "--series", type=int, metavar="N", help="which DICOM series, by `ddl inspect`'s number"
        )
        command.add_argument(
            "--units",
            choices=("auto", "hu", "relative"),
            default="auto",
            help="what an image's values are, where `ddl inspect` guesses wrong",
        )
    for command in (infer, inspect):
        command.add_argument(
            "--axes", help="the order of raw data's axes, such as y,x,coil or view,row,bin"
        )
        command.add_argument("--key", help="the array to read from a .mat or .h5 file")
        add_kspace_flags(command, reconstructs=command is infer)
        add_sinogram_flags(command)
    return parser
