"""New weights for a packed layer. They load into the memory that it runs from, so CUDA graphs see them.

SGLang brackets an update of any part of the model with calls to every layer. A layer that gets no tensor keeps its
weights. The first tensor overwrites them, so a layer that gets some must get all.
"""

import threading
from typing import Any

import torch
from torch import Tensor

from tetrad.integrations.engines import memory
from tetrad.integrations.engines.parameters import ByRole

_UNREAD_ROLES = "shape", "input"
Write = tuple[int, Any, int | None]  # a parameter's id, the projection and the expert


class Updates:
    def __init__(self, layer_name: str) -> None:
        self._layer_name = layer_name
        self._lock = threading.Lock()  # models load experts on several threads
        self._is_open = True  # the parameters have the checkpoint's shapes
        self._is_intact = False  # their memory holds the packed weights
        self._views: dict[str, dict[str, Tensor]] = {}  # by GEMM and role, in those shapes
        self._packed: dict[str, Tensor] = {}
        self._checksums: list[int] = []  # of those, as an update begins
        self._written: set[Write] = set()
        self._written_before: set[Write] = set()

    def begin(self, parameters: dict[str, ByRole]) -> None:
        if self._is_open:
            return
        if self._views.keys() != parameters.keys():
            raise RuntimeError(f"Tetrad cannot update {self._layer_name}: SGLang moved its weights before packing")
        for gemm, own in parameters.items():
            for role, parameter in own.items():
                parameter.data = self._views[gemm][role]
        self._is_open, self._checksums = True, self._packed_checksums()

    def before_write(self, parameter: Tensor, projection: Any, expert: int | None) -> None:
        if not self._is_open:
            raise RuntimeError(f"{self._layer_name} is packed for Tetrad; call begin_weight_update before this update")
        with self._lock:
            if self._is_intact:  # loaders leave padding as they find it
                for views in self._views.values():
                    for view in views.values():
                        view.zero_()
                self._is_intact = False
            self._written.add((id(parameter), projection, expert))

    def needs_packing(self, parameters: dict[str, ByRole]) -> bool:
        """At the end of a load. If not, the parameters are the packed weights again."""
        if not self._is_open:
            return False
        if self._is_intact:
            if self._packed_checksums() != self._checksums:
                raise RuntimeError(f"An update has overwritten {self._layer_name} without its weight loader")
            for gemm, own in parameters.items():
                memory.take_over(own, self._packed[gemm])
            self._is_open = False
            return False
        if self._packed:
            self._check_whole(parameters)
        return True

    def store(self, parameters: dict[str, ByRole], packed: dict[str, Tensor]) -> None:
        for gemm, own in parameters.items():
            views = {role: parameter.data for role, parameter in own.items()}
            memory.take_over(own, packed[gemm])
            self._packed[gemm] = own["codes"].data
            if own["codes"].data_ptr() == views["codes"].data_ptr():
                self._views[gemm] = views
        self._written_before, self._written = self._written, set()
        self._is_open, self._is_intact = False, True

    def _packed_checksums(self) -> list[int]:
        return [int(packed.view(torch.int64).sum()) for packed in self._packed.values()]

    def _check_whole(self, parameters: dict[str, ByRole]) -> None:
        """After dummy weights there is no earlier load to compare with, but each parameter still needs a tensor."""
        filled = {parameter for parameter, _, _ in self._written}
        lacking = {parameter for parameter, _, _ in self._written_before - self._written}
        for gemm, own in parameters.items():
            for role, parameter in own.items():
                if role not in _UNREAD_ROLES and (id(parameter) in lacking or id(parameter) not in filled):
                    raise ValueError(
                        f"The update of {self._layer_name} lacks some of the {role} of {gemm}, and has overwritten the "
                        "old ones. Tetrad needs all of a layer's expert tensors in one update."
                    )
