"""Facts about a chip, as plain data."""

import platform
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Target:
    name: str
    arch: str  # "sm_90", "gfx950", or a torch device type such as "cpu"
    sms: int = 0

    @staticmethod
    def of(device: torch.device) -> "Target":
        if device.type != "cuda":
            return Target(f"{platform.machine()} {device.type.upper()}", device.type)
        facts = torch.cuda.get_device_properties(device)
        arch = facts.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{facts.major}{facts.minor}"
        return Target(facts.name, arch, facts.multi_processor_count)


def default_device() -> torch.device:
    """The current GPU if there is one."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
