"""What ONNX Runtime's clients ask about the runtime itself: its version, device and providers."""

import warnings
from collections.abc import Sequence

RUNTIME_VERSION = "1.32.0"
"""The release of ONNX Runtime whose interface is followed. Clients compare it with their needs."""
CPU_PROVIDER = "CPUExecutionProvider"

Providers = Sequence[str | tuple[str, dict[str, object]]]
"""Names of execution providers, each alone or with its options."""


def get_version_string() -> str:
    """Return the release of ONNX Runtime whose interface this module follows."""
    return RUNTIME_VERSION


def get_device() -> str:
    """Return ``"CPU"``."""
    return "CPU"


def get_available_providers() -> list[str]:
    """List the execution providers, of which the CPU's is the only one."""
    return [CPU_PROVIDER]


def get_all_providers() -> list[str]:
    """List the same as `get_available_providers`."""
    return [CPU_PROVIDER]


def check_providers(providers: Providers | None) -> None:
    """Warn of each provider that is not there. ONNX Runtime also goes on with the CPU then."""
    for provider in [providers] if isinstance(providers, str) else providers or ():
        name = provider if isinstance(provider, str) else provider[0]
        if name != CPU_PROVIDER:
            message = f"the provider {name!r} is not available, so the model runs on the CPU"
            warnings.warn(message, stacklevel=3)


def set_default_logger_severity(severity: int) -> None:
    """Do nothing, since nativenn writes no log."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """Do nothing, since nativenn writes no log."""


def disable_telemetry_events() -> None:
    """Do nothing, since nativenn has no telemetry."""


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None
) -> None:
    """Do nothing, since nativenn needs none of these libraries."""
