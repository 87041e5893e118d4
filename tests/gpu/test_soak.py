"""Thousands of random shapes, and a few under compute-sanitizer."""

import os
import random
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import tetrad
from tetrad.backends.cuda.compiler import KERNEL_PREFIX
from tetrad.formats.catalog import SCHEMES

from support import oracle, samples
from support.on_gpu import GPU
from support.oracle import LAYER_TOLERANCE, assert_rows

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize("first", range(0, 4000, 125))
def test_soak(first, gpu, use_backend):
    """Half of the cases are INT4 in groups of 32 with BF16; the others take turns at every format and type."""
    for seed in range(first, first + 125):
        choose = random.Random(seed)
        use_backend(gpu, choose.choice([132, 132, 114, 78, 7]))
        scheme, dtype = samples.KINDS[0 if seed % 2 else seed // 2 % len(samples.KINDS)]
        count, top_k = choose.randint(1, choose.choice([4, 4, 12, 40])), choose.randint(1, 8)
        unit = SCHEMES[scheme].group or choose.choice([2, 8])
        hidden, intermediate = (
            unit * (choose.randint(128, choose.choice([256, 1280, 4160])) // unit) for _ in range(2)
        )
        tokens, source = choose.randint(1, choose.choice([4, 40, 600])), samples.rng(seed, GPU)
        weights = samples.layer_weights(count, hidden, intermediate, GPU, seed, scheme)
        x, w = samples.rows(tokens, hidden, device=GPU, dtype=dtype), weights[0]
        ids = (torch.rand(tokens, top_k, **source) ** choose.choice([1, 3]) * (count + 1)).int() - choose.randint(0, 1)
        form, p = choose.choice(["layer", "layer", "indexed", "contiguous", "masked", "dense"]), tetrad.pack(w)
        if form == "layer":
            inputs = ids, torch.rand(tokens, top_k, **source) + 0.1
            y = tetrad.Experts(*weights, batch_invariant=seed % 5 == 0)(x, *inputs)
            # Random zero points give rows a common part. Where it cancels, the documented rounding of the weights alone
            # can exceed the tolerance: for H = I = 128 and one route, in one row of 200.
            rounded = SCHEMES[scheme].zeros and SCHEMES[scheme].group
            expected = oracle.layer(x, weights, *inputs, weight_dtype=dtype if rounded else torch.float64)
        elif form == "indexed":
            block_m = choose.randint(8, 128)
            y = tetrad.indexed(x, p, *tetrad.align(ids, count, block_m), top_k=top_k, block_m=block_m)
            expected = oracle.gemm(x, w, ids, top_k)
        elif form == "contiguous":
            m_indices = ids[:, 0].sort().values
            y, expected = tetrad.grouped_contiguous(x, p, m_indices), oracle.gemm(x, w, m_indices)
        elif form == "masked":
            counts, x = torch.randint(tokens + 1, (count,), **source).int(), x.expand(count, -1, -1)
            y = tetrad.grouped_masked(x, p, counts).flatten(0, 1)
            expected = oracle.gemm(x.flatten(0, 1), w, samples.masked_experts(counts, tokens))
        else:
            y, expected = tetrad.linear(x, replace(p, data=p.data[:1])), x.double() @ oracle.values(w, 0).T
        try:
            assert_rows(y, expected, LAYER_TOLERANCE if form == "layer" else oracle.GEMM_TOLERANCE, dtype)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}, {form}, {scheme}, {dtype}") from error


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "synccheck"])
def test_compute_sanitizer(tool, monkeypatch):
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")  # every tensor is an allocation of its exact size
    ours = "--kernel-name", f"regex=^{KERNEL_PREFIX}"
    script = [sys.executable, Path(__file__).with_name("small_cases.py")]
    # cuda-bindings probes the driver for functions that it may lack, which would count as errors.
    command = ["compute-sanitizer", "--tool", tool, "--report-api-errors", "no", *ours, *script]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False, env=environment)
    assert "all cases ran" in done.stdout and "ERROR SUMMARY: 0 errors" in done.stdout, done.stdout + done.stderr
