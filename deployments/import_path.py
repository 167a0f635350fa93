"""Keeping a user's own files, such as an `engine.py`, from being imported in place of ours or a dependency's.

Python puts the working directory first on the path of `python -m`, and Ray puts it first on its workers' path. This
module runs before either is undone, so it imports only what Python has loaded at its start.
"""

import os
import sys

_ROOT = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))


def runs_from_working_directory() -> bool:
    """Whether this is `python -m` in a checkout of the project, whose code then wins over an installed copy."""
    return os.path.realpath(sys.path[0]) == os.getcwd() == _ROOT


def drop_working_directory() -> None:
    """For `python -m deployments`."""
    if not sys.flags.safe_path and not runs_from_working_directory():
        del sys.path[0]


def put_rays_folders_last() -> None:
    """For a worker of a Ray that someone else has started, as `serve run` does. It does nothing elsewhere."""
    ray_worker = sys.modules.get("ray._private.worker")
    worker = getattr(ray_worker, "global_worker", None)
    if ray_worker and worker and worker.mode == ray_worker.WORKER_MODE:
        for folder in worker.core_worker.get_job_config().py_driver_sys_path:
            if folder in sys.path and os.path.realpath(folder) != _ROOT:
                sys.path.remove(folder)
                sys.path.append(folder)
