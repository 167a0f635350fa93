"""Faults planted in the shards of a real server. A request's seed sets one off, when it has 20 tokens."""

import os
import threading
from contextlib import suppress
from pathlib import Path

CRASH, HANG_ONCE = 666, 777


def planting(folder):
    """The variables for a server whose shards have the faults."""
    # Python imports a module of this name as it starts.
    (folder / "sitecustomize.py").write_text(
        "import sys\n"
        "import tests.startup.sitecustomize\n"
        "if any('default_worker' in argument for argument in sys.orig_argv):\n"
        "    from tests.support.faults import plant\n"
        f"    plant({str(folder)!r})\n"
    )
    return {"PYTHONPATH": os.pathsep.join([str(folder), str(Path(__file__).parents[2])])}


def plant(folder):
    from engine.types import StepPlan

    admitted, unpickle = {}, StepPlan.__setstate__

    def on_unpickling(plan, fields):  # which each shard does at the start of a step
        unpickle(plan, fields)
        admitted.update({new.request_index: new for new in plan.admitted})
        for request_index, start, length, _ in plan.chunks:
            request = admitted[request_index]
            if start + length == len(request.prompt_ids) + 20:
                if request.sampling.seed == CRASH:
                    os._exit(1)
                if request.sampling.seed == HANG_ONCE:
                    with suppress(FileExistsError):
                        Path(folder, "hung").touch(exist_ok=False)
                        threading.Event().wait()  # and the other shard waits for this one, in a collective

    StepPlan.__setstate__ = on_unpickling
