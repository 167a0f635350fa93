"""Selects a GPU, or explains in plain words why torch cannot use it."""

import re

import torch

from engine.errors import SetupError


def use_gpu(index: int | None = None) -> torch.device:
    """Make GPU `index` the current device and return it. Without an index, the current device stays."""
    if torch.version.cuda is None:
        raise SetupError("The device is cuda, but this torch was built without CUDA.")
    try:
        torch.cuda.init()
    except RuntimeError as error:
        raise SetupError(
            f"torch cannot use the GPU: {str(error).partition('. ')[0]}. This torch is built for CUDA "
            f"{torch.version.cuda}, and `nvidia-smi` shows the newest CUDA that the driver supports. "
            "If that is older, update the driver, or install torch for that CUDA (https://pytorch.org/get-started)."
        ) from None
    if index is not None:
        torch.cuda.set_device(index)
    (major, minor), built = torch.cuda.get_device_capability(), torch.cuda.get_arch_list()
    if not any(_runs_on(name, 10 * major + minor) for name in built):
        raise SetupError(
            f"The {torch.cuda.get_device_name()} is sm_{major}{minor}, and this torch is built for {', '.join(built)}. "
            "Install a build of torch that supports the card (https://pytorch.org/get-started)."
        )
    return torch.device("cuda", torch.cuda.current_device())


def _runs_on(name: str, capability: int) -> bool:
    """Machine code runs on later cards of its own generation, and PTX on all later cards."""
    version = int(re.sub(r"\D", "", name))
    return version <= capability and (name.startswith("compute") or version // 10 == capability // 10)
