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
MATMULS |= {"_delta_solve_kernel", "_delta_scan_kernel"}
BOOKKEEPING = {"_list_work_kernel", "_list_blocks_kernel", "_top_k_kernel", "_sort_kernel"}  # they read a few numbers
OTHERS = {
    *("_add_norm_kernel", "_rotate_kernel", "_rope_and_cache_kernel", "_swish_kernel", "_merge_kernel"),
    *("_dequantize_kernel", "_weighted_sum_kernel", "_sample_kernel"),
    *("_delta_decode_kernel", "_delta_conv_kernel", "_delta_norm_kernel"),
}
DELTA = {name for name in MATMULS | OTHERS if name.startswith("_delta")}


@pytest.fixture(scope="module")
def compiled():
    """One process serves every test, since importing the engine takes a fifth of the time that a card does."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.compile_triton", *map(str, SHARED_KIB)]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1500)
    assert ended.returncode == 0, ended.stderr[-3000:]
    return json.loads(ended.stdout)


@pytest.mark.parametrize("capability", [80, 89, 90, 100, 120])
def test_hot_kernels_have_wide_loads_tensor_cores_and_no_spills(compiled, capability):
    kernels = compiled[str(capability)]
    on_fp8_cores = {"_round_kernel"} if capability >= 89 else set()
    assert {kernel["kernel"] for kernel in kernels} == MATMULS | BOOKKEEPING | OTHERS | on_fp8_cores
    for kernel in kernels:
        assert kernel["wide_loads"] or kernel["kernel"] in BOOKKEEPING, kernel
        assert not kernel["byte_loads"], kernel
        assert kernel["tensor_cores"] == (kernel["kernel"] in MATMULS), kernel
        assert kernel["spilled_bytes"] == 0, kernel
        assert kernel["shared_bytes"] <= SHARED_KIB[capability] * 1024, kernel


def test_the_delta_kernels_avoid_tensor_memory_where_triton_has_a_race(compiled):
    using_it = {kernel["kernel"] for kernel in compiled["100"] if kernel["tensor_memory"]}
    assert "_prefill_kernel" in using_it
    assert not using_it & DELTA


def test_decoding_quantized_products_and_the_delta_rule_fit_a_t4(compiled):
    kernels = compiled["75"]
    assert {kernel["kernel"] for kernel in kernels} == {"_matmul_kernel", "_decode_kernel"} | DELTA
    assert not any(kernel["spilled_bytes"] for kernel in kernels if kernel["kernel"] in DELTA)
    assert max(kernel["shared_bytes"] for kernel in kernels) <= SHARED_KIB[75] * 1024


def test_nothing_is_compiled_after_the_warm_up(compiled):
    for model, kernels in compiled["after the warm-up"].items():
        assert kernels["used"] > 10
        assert kernels["new"] == [], model
