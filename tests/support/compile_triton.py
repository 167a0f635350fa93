"""Compile every Triton kernel for a card that is not here, with the arguments of its real launches.

Prints each kernel's largest use of shared memory. It has a process of its own, since the interpreter must be off.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from engine.kernels import triton_packed
from engine.kernels.packed import pack
from engine.kernels.select import CANDIDATES, load_kernel
from engine.kernels.self_check import TRIALS, Inputs, random_codes
from scripts.gpu_check.checks import PUBLISHED

capability, shared = int(sys.argv[1]), {}


def compile_instead(kernel, *args, grid, warmup, **keywords):
    options = {name: keywords.pop(name) for name in ("num_warps", "num_stages") if name in keywords}
    values = dict(zip(kernel.arg_names, args, strict=False)) | keywords
    signature, constants, attributes = {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        value = values[parameter.name]
        signature[parameter.name] = "constexpr" if parameter.is_constexpr else mangle_type(value)
        if parameter.is_constexpr:
            constants[parameter.name] = value
        elif not parameter.do_not_specialize and (isinstance(value, torch.Tensor) or value % 16 == 0):
            attributes[(index,)] = [["tt.divisibility", 16]]  # as at run time; it decides how loads are pipelined
    source = ASTSource(kernel, signature, constants, attributes)
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
    assert compiled.asm["cubin"]
    shared[kernel.__name__] = max(shared.get(kernel.__name__, 0), compiled.metadata.shared)


JITFunction.run = compile_instead
half = torch.bfloat16 if capability >= 80 else torch.float16
# A kernel's shared memory depends on its dtype and not on the model, so each card gets some of the combinations.
CASES = {
    75: [("2B", half), ("7B", torch.float32)],
    80: [("7B", torch.float16)],
    89: [("7B", half)],
    90: [("2B", half), ("72B on 8", half)],
}
for model, dtype in CASES[capability]:
    for role, candidates in CANDIDATES.items():
        if "triton" in candidates:
            TRIALS[role](load_kernel(role, "triton"), PUBLISHED[model], Inputs(dtype, torch.device("cpu"), dtype))
if capability == 80:  # which has no FP8 arithmetic
    make = Inputs(half, torch.device("cpu"), half)
    for kind, group, rows in [("int4", 32, 1), ("table4", 64, 100), ("int8", 128, 1), ("fp8", 128, 100)]:
        triton_packed.product(pack(random_codes(kind, 64, torch.arange(512) // group)), make.values(rows, 512))
    for role, cache in [("decode", torch.float8_e4m3fn), ("prefill", torch.float8_e5m2)]:
        TRIALS[role](load_kernel(role, "triton"), PUBLISHED["2B"]._replace(narrow_cache=cache), make)
print(json.dumps(shared))
