"""Every `ddl` command in the README's and the manual's blocks, on tiny files of the same names."""

import re
import shlex
import shutil
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import h5py
import ismrmrd
import nibabel
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from scipy.io import savemat

from ddl_torch.data.phantoms import generate_phantom
from ddl_torch.inference.simulate import simulate
from ddl_torch.methods import registry
from ddl_torch.operators import resize
from ddl_torch.tasks import FewViewCt, Mri
from tests.io.mri import test_ismrmrd, test_twix

ROOT = Path(__file__).parents[2]
MINIMAL_TRAINING = (
    "trainer.max_steps=1 tuning_trials=1 data.validation_slices=1 data.fit_megapixels=0.01"
)
SIZE_OPTIONS_BY_ARGUMENT = {
    "train": MINIMAL_TRAINING,
    "compare": f"{MINIMAL_TRAINING} folds=1 seeds=1 data.test_slices_per_subject=1",
    "task=ct_few_view": "task.size=32",
    "ct_low_dose": "size=32 views=20",
    "cbct_sr": "views=20",
    "projections/": "--size 24",
}
# These need public data or a cluster, so their configs are only composed.
COMPOSE_ONLY_PATTERN = re.compile(r"experiment=|data=set5|slurm")


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def find_commands(page):
    text = "".join(find_code_blocks(page, "sh")).replace("\\\n", "")
    return re.findall(r"^ddl (?!infer MODEL)(.*)", text, re.MULTILINE)


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = {page.name: lines for page in PAGES if (lines := find_commands(page))}


def write_images():
    for number in range(1, 9):
        volume = resize(torch.from_numpy(generate_phantom(number))[None], (40, 40))[0, :3].numpy()
        path = Path("scans" if number != 5 else "other_site", f"p0{number}.nii.gz")
        path.parent.mkdir(exist_ok=True)
        hounsfield = (2000 * volume.T - 1000).astype(np.int16)
        nibabel.save(nibabel.Nifti1Image(hounsfield, np.eye(4)), path)
    for name in ("ct.nii.gz", "t1.nii.gz"):
        shutil.copy(path, name)
    for name in ("photo.png", "noisy.png"):
        Image.fromarray((255 * volume[0].clip(0, 1)).astype(np.uint8)).save(name)
    Path("split.csv").write_text("subject,set\np01,train\np02,validation\np03,test\n")


def write_kspace():
    Path("undersampled").mkdir()
    for name in ("p01", "p02", "p03"):
        task = Mri(coils=3, acceleration=2, calibration=16)
        simulate(task, f"scans/{name}.nii.gz", f"undersampled/{name}.npy")
    np.save("kspace.npy", kspace := np.load("undersampled/p01.npy")[0])
    savemat("raw.mat", {"kspace": kspace.T})
    with ismrmrd.File("meas.h5", "w") as file:
        file["dataset"].acquisitions = test_ismrmrd.create_line_records(kspace)
    with ismrmrd.Dataset("meas.h5") as dataset:
        dataset.write_xml_header(
            test_ismrmrd.build_header_xml(test_ismrmrd.build_encoding_xml((40, 40, 1)))
        )
    records = [test_twix.create_record(kspace[:, 12 + line, 12:28], line) for line in range(16)]
    for record in records:
        record.mdh.CenterLin = 8
    protocol = test_twix.PROTOCOL.replace("Lines = 6", "Lines = 16").replace("V = 12", "V = 32")
    with patch.object(test_twix, "PROTOCOL", protocol):
        test_twix.save_twix("meas.dat", records)


def write_projections():
    simulate(FewViewCt(size=32, views=24, beam="parallel"), "ct.nii.gz", "scan.npz")
    shutil.copy("scan.npz", "sinogram.npz")
    sinogram = np.load("scan.npz")["sinogram"]
    np.save("sinogram.npy", sinogram[0])
    savemat("htc2022_ta.mat", {"sinogram": sinogram[0], "angles": np.arange(24) * 7.5})
    counts = (1000 * np.exp(-sinogram.swapaxes(0, 1)) + 10).astype(np.uint16)
    flat, dark = np.full_like(counts[:1], 1010), np.full_like(counts[:1], 10)
    with h5py.File("tooth.h5", "w") as file:
        file.create_group("exchange").update(data=counts, data_white=flat, data_dark=dark)
    Path("projections").mkdir()
    images = {f"projections/{view}": image for view, image in enumerate(counts)}
    for name, image in (images | {"flat": flat[0], "dark": dark[0]}).items():
        tifffile.imwrite(f"{name}.tif", image)


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    with chdir(directory := tmp_path_factory.mktemp("manual")):
        write_images()
        write_kspace()
        write_projections()
        Path("my_net.py").write_text(find_code_blocks(ROOT / "docs/extending.md", "python")[0])
    return directory


def write_external_reconstructions():
    Path("received").mkdir()
    for path in Path("sent/test").iterdir():
        coils = test_ismrmrd.apply_centred_transform(np.fft.ifftn, np.load(path))
        np.save(Path("received", path.name), np.linalg.norm(coils, axis=-3))


@pytest.mark.parametrize("page", COMMANDS)
def test_documented_commands_run(ddl, input_directory, page, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    shutil.copytree(input_directory, ".", dirs_exist_ok=True)
    for number, line in enumerate(COMMANDS[page]):
        arguments = shlex.split(line, comments=True)
        if COMPOSE_ONLY_PATTERN.search(line):
            arguments += ["--cfg", "job"]
        else:
            arguments += " ".join(
                SIZE_OPTIONS_BY_ARGUMENT.get(argument, "") for argument in arguments
            ).split()
        if arguments[0] in ("train", "compare") and "out=" not in line:
            arguments += [f"out=run{number}"]
        if "reconstructions." in line:
            write_external_reconstructions()
        run = ddl(*arguments)
        assert run.status == 0, f"ddl {line}\n{run.err}"
