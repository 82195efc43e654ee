"""The actions of `ddl archive`, and their terminal output."""

from argparse import Namespace

from ddl_torch import archive
from ddl_torch._utils.console import escape_unprintable, print_message, print_status
from ddl_torch.archive.unpacking import ArchiveContents
from ddl_torch.errors import InputError


def run_archive_action(options: Namespace) -> None:
    """Run `pack`, `unpack`, `verify`, `list` or `trial`, and print its result.

    Args:
        options: The parsed arguments, with the action in `options.action`.
    """
    actions = {
        "pack": _run_pack,
        "unpack": _run_unpack,
        "verify": _run_verify,
        "list": _run_list,
        "trial": _run_trial,
    }
    actions[options.action](options)


def _get_lossy_options(options: Namespace) -> dict:
    return {name: getattr(options, name) for name in ("max_error", "psnr", "scale")}


def _format_size(byte_count: int) -> str:
    return f"{byte_count / 1e6:,.2f} MB" if byte_count >= 1e6 else f"{byte_count / 1e3:.1f} kB"


def _run_pack(options: Namespace) -> None:
    packed = archive.pack(options.folder, options.output, **_get_lossy_options(options))
    for note in packed.notes:
        print_message(note)
    if packed.errors and options.scale:
        print_message("--psnr gives this quality in far fewer bytes; `ddl archive trial` shows it")
    for scan in packed.errors:
        print(
            f"{escape_unprintable(scan.label)}: RMSE {scan.rmse:.3g} and worst error "
            f"{scan.worst_error:g} grey "
            f"levels; PSNR {scan.psnr:.2f} dB, lowest slice {scan.lowest_psnr:.2f} dB"
        )
    sizes = f"{_format_size(packed.source_bytes)} to {_format_size(packed.archive_bytes)}"
    print(
        f"{escape_unprintable(str(packed.path))}: {packed.files} files, {sizes}, "
        f"ratio {packed.source_bytes / packed.archive_bytes:.2f}, "
        f"{'lossy' if packed.errors else 'lossless'}, verified"
    )


def _describe_contents(contents: ArchiveContents) -> str:
    lossy_count = sum(not file.sha256 for file in contents.files)
    quality = f"{lossy_count} of them lossy ({escape_unprintable(contents.quality)})"
    return (
        f"{len(contents.files)} files, {quality if lossy_count else 'identical to the originals'}"
    )


def _run_unpack(options: Namespace) -> None:
    keywords = {"only": options.only, "skip_damaged": options.skip_damaged}
    contents = archive.unpack(options.file, options.output, **keywords)
    print(f"{escape_unprintable(str(options.output))}: {_describe_contents(contents)}")
    for file in contents.damaged:
        print_status(f"damaged: {escape_unprintable(file.name)}")
    if contents.damaged:
        raise InputError(f"{options.file}: {len(contents.damaged)} damaged files were left out.")


def _run_verify(options: Namespace) -> None:
    print(
        f"{escape_unprintable(str(options.file))}: sound; "
        f"{_describe_contents(archive.verify(options.file))}"
    )


def _run_list(options: Namespace) -> None:
    for file in sorted(archive.contents(options.file).files):
        print(
            f"{file.size:>14,}  {'exact' if file.sha256 else 'lossy'}  "
            f"{escape_unprintable(file.name)}"
        )


def _run_trial(options: Namespace) -> None:
    trial = archive.trial(
        options.folder, options.output, slices=options.slices, **_get_lossy_options(options)
    )
    print(
        f"{escape_unprintable(trial.scan)}, {' x '.join(map(str, trial.shape))}. Errors are "
        "in grey levels, "
        f"on {trial.sampled_slice_count} slices; sizes and times are estimates for all.\n"
    )
    format_row = "{:<14}{:>11}{:>8}{:>9}{:>14}{:>8}{:>13}{:>8}{:>10}".format
    error_columns = "PSNR dB", "lowest slice", "RMSE", "worst error"
    print(format_row("choice", "size", "ratio", *error_columns, "pack s", "unpack s"))
    for outcome in trial.outcomes:
        metrics = (outcome.ratio, outcome.psnr, outcome.lowest_psnr, outcome.rmse)
        seconds = (f"{value:.1f}" for value in (outcome.pack_seconds, outcome.unpack_seconds))
        cells = (*(f"{value:.1f}" for value in metrics), f"{outcome.worst_error:g}", *seconds)
        print(format_row(outcome.choice, _format_size(outcome.bytes), *cells))
    print(f"\n{escape_unprintable(str(trial.figure_path))}")
