"""Checks that Slurm's tasks match the processes that the trainer expects."""

import os

from lightning.fabric.plugins.environments import SLURMEnvironment, TorchElasticEnvironment

from ddl_torch.errors import InputError

_TASK_COUNT_ADVICE = (
    "request --ntasks=1, or request --nodes=M --ntasks-per-node=N and run "
    "`srun ddl train +trainer.num_nodes=M +trainer.devices=N`."
)


def count_tasks() -> int | None:
    """Return SLURM_NTASKS, or None if Lightning does not take its processes from Slurm.

    Raises:
        InputError: There are several tasks without SLURM_NTASKS_PER_NODE, which Lightning needs.
    """
    if TorchElasticEnvironment.detect() or not SLURMEnvironment.detect():
        return None
    task_count = int(os.environ["SLURM_NTASKS"])
    if task_count > 1 and "SLURM_NTASKS_PER_NODE" not in os.environ:
        raise InputError(
            f"Slurm has --ntasks={task_count} but no --ntasks-per-node; {_TASK_COUNT_ADVICE}"
        )
    return task_count


def require_matching_tasks(task_count: int, device_count: int, node_count: int) -> None:
    """Refuse all but one task for each device, or a single task on a single node.

    Args:
        task_count: SLURM_NTASKS.
        device_count: The trainer's devices on each node.
        node_count: The trainer's `num_nodes`.
    """
    if task_count == node_count == 1:
        return
    per_node = os.environ.get("SLURM_NTASKS_PER_NODE", "1")
    allocated_nodes = os.environ.get("SLURM_NNODES", str(node_count))
    expected = device_count * node_count, str(device_count), str(node_count)
    if (task_count, per_node, allocated_nodes) != expected:
        raise InputError(
            f"Slurm has --ntasks={task_count} (--nodes={allocated_nodes} "
            f"--ntasks-per-node={per_node}), but trainer.devices={device_count} and "
            f"trainer.num_nodes={node_count}; {_TASK_COUNT_ADVICE}"
        )
