"""On a chip where Tetrad has not been run, a compiled kernel must pass a trial before its first result counts.

The verdict lies in the kernel cache, under the digests of the binaries. A trial reads results back, which a graph's
capture forbids, so one that falls due during a capture waits for the next eager call.
"""

import threading
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor

from tetrad.backends import binaries, kernel_cache
from tetrad.backends.operations import Backend, Gemm, GemmLauncher, GemmTensors, Layer, LayerLauncher, LayerTensors
from tetrad.backends.unfused import Rows, UnfusedBackend
from tetrad.runtime.calls import Routing, Tensors
from tetrad.runtime.trials import AlignTrial, GemmTrial, LayerTrial, SelectionTrial
from tetrad.runtime.unfused_trials import ByRouteTrial, ElementwiseTrial, LowRankTrial, TransposedTrial
from tetrad.specs.activations import Activation
from tetrad.specs.adapters import Adaptation, LowRank
from tetrad.specs.chips import Target
from tetrad.specs.routing import GemmRouting, Indexed, LayerRouting, TopK
from tetrad.specs.selection import Chosen, Selection, SelectionTensors

_PASSED = "passed"
_Inner = TypeVar("_Inner")


class Trial(Protocol):
    def fault(self, backend: Any, device: torch.device) -> str | None:
        """How its results differ from the PyTorch backend's, if they do."""


class WrongKernelError(RuntimeError):
    pass


class _Tried(Generic[_Inner]):
    """`inner` behind its trials. `name` is its own, and `alternative` that of the backend to force in its place."""

    def __init__(self, inner: _Inner, device: torch.device, target: Target, name: str, alternative: str) -> None:
        self.inner, self._device, self._target, self._name, self._alternative = inner, device, target, name, alternative
        self._verdicts: dict[Trial, str] = {}  # _PASSED, or the fault
        self._due: dict[Trial, str | None] = {}  # with its verdict's entry in the cache
        self._lock = threading.Lock()

    def _require_uncached(self, trial: Trial) -> None:
        """For a trial that is over sooner than the cache would answer."""
        if trial not in self._verdicts:
            self._due[trial] = None
        self._require(trial)

    def _require(self, own: Trial) -> bool:
        """Runs all trials that are due, if it may. Raises if one of those or `own` fails; says if `own` has passed."""
        settled = [own]
        if self._due and not _is_capturing(self._device):
            with self._lock, torch.device("cpu"), torch.no_grad():
                for trial, entry in list(self._due.items()):
                    self._verdicts[trial] = trial.fault(self.inner, self._device) or _PASSED
                    if entry is not None:
                        kernel_cache.write(entry, self._verdicts[trial].encode())
                    settled.append(trial)
                    del self._due[trial]
        for trial in settled:
            if (verdict := self._verdicts.get(trial, _PASSED)) != _PASSED:
                raise WrongKernelError(
                    f"A kernel of Tetrad's {self._name} backend is wrong on {self._target.name} ({self._target.arch}): "
                    f"on a seeded case, {verdict}. Set TETRAD_BACKEND={self._alternative}, and please report this. "
                    f"To try it again, delete the trial files in {kernel_cache.folder()}."
                )
        return own in self._verdicts


class TriedBackend(_Tried[Backend]):
    def select(self, selection: Selection, tensors: SelectionTensors, out: Chosen) -> None:
        self._require_uncached(SelectionTrial(selection, tensors.logits.shape[1], tensors.logits.dtype))
        self.inner.select(selection, tensors, out)

    def align(self, topk_ids: Tensor, expert_map: Tensor | None, experts: int, block_m: int, out: Indexed) -> None:
        self._require_uncached(AlignTrial())
        self.inner.align(topk_ids, expert_map, experts, block_m, out)

    def gemm(self, gemm: Gemm, tensors: GemmTensors, routing: GemmRouting, out: Tensor) -> GemmLauncher:
        with binaries.noting() as digests:
            launcher = self.inner.gemm(gemm, tensors, routing, out)
        return self._after_trial(launcher, GemmTrial.like(gemm, routing, out.dtype), digests)

    def layer(self, layer: Layer, tensors: LayerTensors, routing: LayerRouting, out: Tensor) -> LayerLauncher:
        with binaries.noting() as digests:
            launcher = self.inner.layer(layer, tensors, routing, out)
        return self._after_trial(launcher, LayerTrial.like(layer, routing, out.dtype), digests)

    def workspace_bytes(self, layer: Layer, rows: int, top_k: int | None) -> int:
        return self.inner.workspace_bytes(layer, rows, top_k)

    def _after_trial(
        self, launcher: Callable[[Tensors, Routing, Tensor], None], trial: GemmTrial | LayerTrial, digests: set[str]
    ) -> Callable[[Tensors, Routing, Tensor], None]:
        if trial not in self._verdicts:
            key = binaries.digest(repr((self._target.name, trial, sorted(digests))).encode())
            entry = f"trial-{self._target.arch}-{key[:32]}.txt"
            if (stored := kernel_cache.read(entry)) is None:
                self._due[trial] = entry
            else:
                self._verdicts[trial] = stored.decode()
        passed = False

        def launch(tensors: Tensors, routing: Routing, out: Tensor) -> None:
            nonlocal passed
            if self._due or not passed:
                passed = self._require(trial)
            launcher(tensors, routing, out)

        return launch


class TriedUnfused(_Tried[UnfusedBackend]):
    def transposed_gemm(self, gemm: Gemm, rows: Rows, weights: Tensor, routing: GemmRouting, out: Tensor) -> None:
        self._require_uncached(TransposedTrial.like(gemm.weights, out.dtype))
        self.inner.transposed_gemm(gemm, rows, weights, routing, out)

    def add_low_rank(self, term: LowRank, rows: Rows, blocks: Indexed, out: Tensor | None) -> Tensor:
        self._require_uncached(LowRankTrial(term.a.shape[2], term.a.dtype))
        return self.inner.add_low_rank(term, rows, blocks, out)

    def outer_products(self, narrow: Tensor, rows: Rows, blocks: Indexed, out: Tensor) -> None:
        self._require_uncached(LowRankTrial(narrow.shape[1], narrow.dtype))
        self.inner.outer_products(narrow, rows, blocks, out)

    def activate(self, activation: Activation, products: Tensor) -> Tensor:
        self._require_uncached(ElementwiseTrial(activation, products.dtype))
        return self.inner.activate(activation, products)

    def combine(self, results: Tensor, routing: TopK, experts: int, out: Tensor) -> None:
        """`activate` comes before it in every call, and its trial covers both."""
        self.inner.combine(results, routing, experts, out)

    def activate_with_terms(
        self, activation: Activation, products: Tensor, x: Tensor, routing: TopK, adaptation: Adaptation
    ) -> tuple[Tensor, Tensor]:
        self._require_uncached(ByRouteTrial(activation, adaptation.largest_rank, x.dtype))
        return self.inner.activate_with_terms(activation, products, x, routing, adaptation)

    def combine_with_term(
        self, results: Tensor, narrow: Tensor, routing: TopK, adaptation: Adaptation, out: Tensor
    ) -> None:
        """Likewise."""
        self.inner.combine_with_term(results, narrow, routing, adaptation, out)


def _is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()
