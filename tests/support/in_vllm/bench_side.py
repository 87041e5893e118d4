"""tools/bench_vllm/side.py, in processes that have engine.py's attention for a CPU."""

import side

from support.in_vllm import engine  # noqa: F401

side.SERVE[1:2] = [__file__]
if __name__ == "__main__":
    side.main()
