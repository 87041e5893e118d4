"""Facts about the known chips, and about the one that a tensor is on."""

import platform
from dataclasses import dataclass
from typing import NamedTuple

import torch


class Chip(NamedTuple):
    products: str
    shared_kib: int  # of shared memory that one thread block may use
    fp4_formats: tuple[str, ...] = ()  # that its matrix units multiply, on both sides and with their scales
    fp8_in_mma_sync: bool = False  # sm_90 and sm_100 take that instruction too, but convert both sides to FP16
    dies: int = 1  # each with an L2 of its own. Thread blocks go to them in turn.


_BLACKWELL = "nvfp4", "mxfp4"
CHIPS = {
    "sm_80": Chip("A100", 163),
    "sm_86": Chip("A10, A40, RTX 30", 99),
    "sm_89": Chip("L4, L40S, RTX 40", 99, fp8_in_mma_sync=True),
    "sm_90": Chip("H100, H200, H800, H20", 227),
    "sm_100": Chip("B200", 227, _BLACKWELL),
    "sm_103": Chip("B300", 227, _BLACKWELL),
    "sm_120": Chip("RTX 50, RTX PRO 6000", 99, _BLACKWELL, fp8_in_mma_sync=True),
    "sm_121": Chip("DGX Spark", 99, _BLACKWELL, fp8_in_mma_sync=True),
    "gfx942": Chip("MI300X, MI325X", 64, dies=8),
    "gfx950": Chip("MI350X, MI355X", 160, ("mxfp4",), dies=8),
}
MEASURED_ARCH = "sm_90"  # the one that the kernels have been run on
_UNKNOWN = Chip("unknown", 64)


@dataclass(frozen=True)
class Target:
    name: str
    arch: str  # "sm_90", "gfx950", or a torch device type such as "cpu"
    sms: int = 0

    @staticmethod
    def of(device: torch.device) -> "Target":
        if device.type != "cuda":
            return Target(f"{platform.machine()} {device.type.upper()}", device.type)
        properties = torch.cuda.get_device_properties(device)
        arch = f"sm_{properties.major}{properties.minor}"
        if torch.version.hip:
            arch = properties.gcnArchName.split(":")[0]
        return Target(properties.name, arch, properties.multi_processor_count)


def compute_capability(arch: str) -> int:
    """90 for "sm_90"."""
    return int(arch.removeprefix("sm_"))


def chip(arch: str) -> Chip:
    return CHIPS.get(arch, _UNKNOWN)


def default_device() -> torch.device:
    """The current GPU if there is one."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
