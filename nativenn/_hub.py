"""Files of a model on the Hugging Face Hub. Its client shows progress, and keeps a cache."""

import os
import re
from typing import Any

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_FILE_SUFFIXES = (".safetensors", ".onnx", ".pt", ".pth", ".bin", ".gguf")


def is_hub_name(given: str) -> bool:
    """Say whether ``given`` is no path on this machine, and may name a model."""
    if os.path.lexists(given) or given.lower().endswith(_FILE_SUFFIXES):
        return False
    return _NAME.fullmatch(given) is not None


def download(op: str, name: str, file: str, **options: Any) -> str:
    """Return the path of a model's file, which is downloaded unless it is cached."""
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise ValueError(
            f"{op}: there is no file or folder {name}, and a model from the Hugging Face Hub needs "
            f"huggingface_hub, the 'hub' extra: pip install 'nativenn[hub]' ({error})"
        ) from error
    try:
        return str(hf_hub_download(name, file, **options))
    except Exception as error:  # The client raises its HTTP library's errors as well as its own.
        raise ValueError(
            f"{op}: there is no file or folder {name}, and the Hugging Face Hub gave no {file} "
            f"for that name: {error}"
        ) from error


def download_if_present(op: str, name: str, file: str, commit: str) -> str | None:
    """As `download`, or ``None`` for a file that the model lacks, or that is not cached offline."""
    from huggingface_hub import errors, try_to_load_from_cache

    # The cache also remembers which files a commit does not have.
    cached = try_to_load_from_cache(name, file, revision=commit)
    if cached is not None:
        return cached if isinstance(cached, str) else None
    try:
        return download(op, name, file, revision=commit)
    except ValueError as error:
        if isinstance(error.__cause__, errors.EntryNotFoundError):
            return None
        raise
