"""Other libraries, driven through the same cases. Each is imported only when it is asked for."""

from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple, Protocol

from tetrad.bench.cases import Case
from tetrad.bench.workloads import Model, Workload


class Contender(Protocol):
    name: str

    def prepare(self, work: Workload) -> Callable[[], object]:
        """The call to time. It fills `work.out`, or puts its own result there."""


class Rival(Contender, Protocol):
    kernel: str  # the one that it chose for the last case, if it has several

    def serves(self, case: Case) -> bool: ...


class Entry(NamedTuple):
    """Its module has the name that it is listed under."""

    class_name: str
    package: str
    distribution: str
    is_engine: bool  # it runs only whole layers, from logits


RIVALS = {
    "humming": Entry("Humming", "humming", "humming-kernels", is_engine=False),
    "vllm": Entry("Vllm", "vllm", "vllm", is_engine=True),
    "marlin": Entry("Marlin", "sglang", "sglang", is_engine=True),
}


def build(name: str, model: Model, cases: list[Case]) -> Rival:
    rival: Rival = getattr(import_module(f"{__name__}.{name}"), RIVALS[name].class_name)(model, cases)
    return rival
