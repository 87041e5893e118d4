import os
import re
import subprocess
import sys
from pathlib import Path

from support import samples, writers

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_expert_parallelism_on_two_gloo_ranks(tmp_path):
    writers.save(tmp_path, *writers.checkpoint(samples.layer_weights(5, 64, 32)))  # uneven shares
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", EXAMPLES / "expert_parallel.py", tmp_path]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True, timeout=200).stdout
    errors = dict(re.findall(r"rank (\d): \d+ tokens, worst row (\S+)", output))
    assert sorted(errors) == ["0", "1"] and all(float(error) < 0.006 for error in errors.values())
