"""Device selection and process-level tuning."""

import gc
import os

lazy import torch

from sepmelody.errors import SettingsError


def tune_process() -> None:
    """Configure a command-line process. Call this before torch allocates its first tensor."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages reduce torch's page faults
    gc.set_threshold(100_000)  # importing torch allocates many objects and little garbage


def resolve_device(name: str | torch.device = "auto") -> torch.device:
    """Return the device ``name`` after testing it. ``auto`` is CUDA if available, else the CPU."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        torch.zeros(1, dtype=torch.float64, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        cause = str(error).splitlines()[0].split(". ")[0].rstrip(".")
        raise SettingsError(f"The device {name} cannot be used: {cause}.") from error
    return device


def has_native_bfloat16(device: torch.device) -> bool:
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def describe_device(device: torch.device) -> str:
    precision = torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    is_tf32_disabled = os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"
    allows_tf32 = device.type == "cuda" and precision == "tf32" and not is_tf32_disabled
    return f"{device}, with TF32 allowed in convolutions" if allows_tf32 else str(device)
