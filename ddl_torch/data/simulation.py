"""The report's description of which inputs a run simulates, and from which data."""

from ddl_torch.data.split import Split
from ddl_torch.tasks import Task

_SIMULATED_INPUTS = {
    "sr": "downscaled images",
    "denoise": "images with Gaussian noise",
    "deblur": "blurred images",
    "inpaint": "images with missing pixels",
    "ct": "sinograms",
    "mri": "undersampled k-space data",
}


def describe_simulation(task: Task, split: Split) -> str:
    """Describe the origin of the training and test inputs, without names or paths.

    Args:
        task: The task that simulates the inputs.
        split: The subjects of the run.

    Returns:
        Sentences for the report.
    """
    training, test = (
        _describe_source(task, subject.slices[0].kind if subject.paths else "phantom")
        for subject in (split.train[0], split.test[0])
    )
    if training == test:
        return f"Inputs are {test}."
    return f"Training inputs are {training}. Test inputs are {test}."


def _describe_source(task: Task, kind: str) -> str:
    if kind == "undersampled":
        return "measured undersampled k-space; nothing is simulated, and there is no reference"
    if kind == "kspace":
        return "simulated by undersampling measured, fully sampled k-space, which is the reference"
    simulated = f"simulated: the task {task.name} computes {_SIMULATED_INPUTS[task.family]} from"
    if kind == "phantom":
        return f"{simulated} generated phantoms"
    virtual = ", after CT volumes have become virtual CBCT" * (task.name == "cbct_sr")
    return f"{simulated} the given scans{virtual}. Every scan is taken as a clean reference"
