"""The Triton kernels of real steps, compiled for cards that are not here."""

import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

SHARED_KIB = {
    75: 64,
    80: 163,
    89: 99,
    90: 227,
    100: 227,
    120: 99,
}  # the most for a block, by the CUDA programming guide
MATMULS = {"_matmul_kernel", "_decode_kernel", "_prefill_kernel", "_image_attention_kernel"}
BOOKKEEPING = {"_list_work_kernel", "_top_k_kernel", "_sort_kernel"}  # they read a few numbers for each token
OTHERS = {
    *("_add_norm_kernel", "_rotate_kernel", "_rope_and_cache_kernel", "_swish_kernel", "_merge_kernel"),
    *("_dequantize_kernel", "_weighted_sum_kernel", "_sample_kernel"),
}


def without_the_interpreter(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.compile_triton", *map(str, arguments)]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert ended.returncode == 0, ended.stderr[-3000:]
    return json.loads(ended.stdout)


@pytest.mark.parametrize("capability", [80, 89, 90, 100, 120])
def test_hot_kernels_have_wide_loads_tensor_cores_and_no_spills(capability):
    kernels = without_the_interpreter("compile", capability)
    on_fp8_cores = {"_round_kernel"} if capability >= 89 else set()
    assert {kernel["kernel"] for kernel in kernels} == MATMULS | BOOKKEEPING | OTHERS | on_fp8_cores
    for kernel in kernels:
        assert kernel["wide_loads"] or kernel["kernel"] in BOOKKEEPING, kernel
        assert not kernel["byte_loads"], kernel
        assert kernel["tensor_cores"] == (kernel["kernel"] in MATMULS), kernel
        assert kernel["spilled_bytes"] == 0, kernel
        assert kernel["shared_bytes"] <= SHARED_KIB[capability] * 1024, kernel


def test_decoding_and_quantized_products_fit_a_t4():
    kernels = without_the_interpreter("compile", 75)
    assert {kernel["kernel"] for kernel in kernels} == {"_matmul_kernel", "_decode_kernel"}
    assert max(kernel["shared_bytes"] for kernel in kernels) <= SHARED_KIB[75] * 1024


def test_nothing_is_compiled_after_the_warm_up():
    for model, kernels in without_the_interpreter("warm-up").items():
        assert kernels["used"] > 10
        assert kernels["new"] == [], model
