"""The registry of tasks, by name."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ddl_torch._utils.settings import build_settings, require_known
from ddl_torch.errors import InputError
from ddl_torch.tasks.base import Task
from ddl_torch.tasks.ct.cbct_sr import CbctSuperResolution
from ddl_torch.tasks.ct.simulation import CtFromMri, FewViewCt, LimitedAngleCt, LowDoseCt
from ddl_torch.tasks.image.deblur import Deblur
from ddl_torch.tasks.image.denoise import Denoise
from ddl_torch.tasks.image.inpaint import Inpaint
from ddl_torch.tasks.image.sr import SuperResolution
from ddl_torch.tasks.mri.simulation import Mri, MriFromCt

TASKS: dict[str, type[Task]] = {
    task.name: task
    for task in (
        *(SuperResolution, Denoise, Deblur, Inpaint),
        *(FewViewCt, LimitedAngleCt, LowDoseCt, CtFromMri, CbctSuperResolution, Mri, MriFromCt),
    )
}


def build_task(name: str, settings: Mapping[str, Any] | None = None) -> Task:
    """Build a task and validate its settings, including every value in `vary`.

    Args:
        name: A key of `TASKS`.
        settings: Values that override the task's defaults.

    Raises:
        InputError: If the name or a setting is unknown, or a value is invalid.
    """
    require_known("task", [name], TASKS)
    task = build_settings(TASKS[name], settings or {}, name)
    vary = {}
    for key, choices in task.vary.items():
        if not choices:
            raise InputError(f"task.vary.{key} lists no value.")
        # Build every variant, so that an invalid value fails here and not during training.
        variants = ({**(settings or {}), key: choice, "vary": {}} for choice in choices)
        vary[key] = [getattr(build_settings(TASKS[name], values, name), key) for values in variants]
    return replace(task, vary=vary)
