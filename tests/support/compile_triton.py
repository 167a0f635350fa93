"""Triton's launcher and compiler, for a card that is not here. It has a process of its own, without the interpreter.

Its arguments are capabilities. For each, it compiles the kernels of real steps, and prints what their machine code
uses. It also prints the kernels that a mixed load would have compiled after the warm-up.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from engine.config import EngineConfig
from engine.kernels.triton import delta_prefill, launch, matmul, paged_attention, tuning, weights
from engine.runtime.start import warm_up
from tests.support.mixed_load import add_request, run_mixed_load
from tests.support.published import core_over, weightless_rank, write_shallow

_run = JITFunction.run


def start(model, capability, on_launch, **settings):
    patch, target = pytest.MonkeyPatch(), GPUTarget("cuda", capability, 32)
    # Triton keeps a kernel's target for each device, so each capability passes for a device of its own.
    driver = {"get_current_device": lambda: capability, "get_current_target": lambda: target}
    triton.runtime.driver.set_active(SimpleNamespace(**driver, get_current_stream=lambda _: 0))
    for module in (delta_prefill, launch, matmul, paged_attention, weights):
        patch.setattr(module, "card", lambda device: launch.Card(capability, 132))
    launch.compile_only.set(True)
    with tempfile.TemporaryDirectory() as folder:
        dtype = "bfloat16" if capability >= 80 else "float16"
        config = EngineConfig(write_shallow(model, Path(folder)), device="cuda", dtype=dtype, **settings)
        rank, *_ = weightless_rank(patch, config, on_launch=on_launch)
    return rank


def describe(name, compiled):
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    ptx = compiled.asm["ptx"]
    return {
        "kernel": name,
        "wide_loads": bool(re.search(r"ld\.global\S*\.(v4\.[bf]32|v2\.b64)|cp\.async\.cg\S+ .*0x10", ptx)),
        "byte_loads": bool(re.search(r"ld\.global\S*\.[bus]8", ptx)),
        "tensor_cores": bool(re.search(r"mma\.sync|wgmma\.mma_async|tcgen05\.mma", ptx)),
        "tensor_memory": "tcgen05" in ptx,
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared_bytes": compiled.metadata.shared,
    }


def compile_real_steps(capability):
    found = {}

    def compile_it(kernel, args, settings):
        if wanted and kernel.__name__ not in wanted:
            return
        compiled = _run(kernel, *args, **settings)
        if compiled.hash not in found:
            found[compiled.hash] = describe(kernel.__name__, compiled)

    matmuls = ("_matmul_kernel", "_dequantize_kernel", "_round_kernel")
    experts = ("_matmul_kernel", "_top_k_kernel", "_sort_kernel", "_weighted_sum_kernel")
    cases = [("7b", {}, ()), ("7b-awq", {}, matmuls), ("7b-nf4", {}, matmuls), ("30b-a3b", {}, experts)]
    cases += [("7b-fp8", {"fp8_activations": capability >= 89}, matmuls), ("7b-fp8", {}, matmuls)]
    cases += [("7b", {"kv_cache_dtype": "fp8"}, ("_decode_kernel", "_prefill_kernel"))]
    delta = tuple(f"_delta_{name}_kernel" for name in ("decode", "conv", "solve", "scan", "norm"))
    large_heads = ("_decode_kernel", "_prefill_kernel")
    cases += [("3.5-35b-a3b", {}, (*delta, *large_heads, "_list_blocks_kernel", "_rope_and_cache_kernel"))]
    if capability == 89:  # which has the least shared memory
        cases += [("3.5-27b", {"kv_cache_dtype": "fp8"}, large_heads)]
    if capability < 80:  # where prefill and images are not Triton's
        cases = [("7b-awq", {}, ("_matmul_kernel", "_decode_kernel")), ("3.5-27b", {}, (*delta, "_decode_kernel"))]
    for model, settings, wanted in cases:  # noqa: B007 (`compile_it` reads it)
        rank = start(model, capability, compile_it, **settings)
        core = core_over(rank)
        for name, tokens, grids in (("a short prompt", 400, []), ("a long one", 3000, [(20, 30)])):
            add_request(core, rank.spec, name, tokens, grids, max_tokens=2)
            while core.has_work:
                core.step()
    return list(found.values())


def compiled_after_warm_up():
    keys = set()

    def note(key, fn, **_):
        keys.add(f"{fn.name} {key}")
        return True  # which makes Triton skip the compilation

    triton.knobs.runtime.jit_cache_hook = note
    # Never choose the default, so that a shape which the warm-up left untuned shows up as a new compilation.
    tuning._fastest = lambda candidates, run: len(candidates) - 1
    late = {}
    models = {"7b-qwen2.5": {}, "7b-awq": {}, "7b-fp8": {"fp8_activations": True}, "30b-a3b": {}}
    models |= {"7b": {"quantize": "fp8"}, "3.5-35b-a3b": {"speculate": 2}}
    for model, flags in models.items():
        keys.clear()
        tuning._chosen.clear()
        rank = start(model, 90, lambda kernel, args, settings: _run(kernel, *args, **settings), **flags)
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(QWEN2VL_TUNING="1", XDG_CACHE_HOME=folder)
            warm_up(rank)
        warm = set(keys)
        keys.clear()
        run_mixed_load(core := core_over(rank), rank.spec)
        for columns in (1, 2, 3, 5, 10, 20, 40, 80):  # each alone, so that the encoder meets each size of tile
            add_request(core, rank.spec, f"{columns} columns", 400, [(4, columns)], max_tokens=1)
            while core.has_work:
                core.step()
        late[model] = {"used": len(keys), "new": sorted(keys - warm)}
    triton.knobs.runtime.jit_cache_hook = None
    tuning._chosen.clear()
    return late


if __name__ == "__main__":
    # The warm-up goes first, since a kernel that has been compiled is not reported again.
    late = compiled_after_warm_up()
    print(json.dumps({"after the warm-up": late, **{card: compile_real_steps(int(card)) for card in sys.argv[1:]}}))
