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


def _client(op: str, name: str) -> Any:
    try:
        import huggingface_hub
    except ImportError as error:
        raise ValueError(
            f"{op}: there is no file or folder {name}, and a model from the Hugging Face Hub needs "
            f"huggingface_hub, the 'hub' extra: pip install 'nativenn[hub]' ({error})"
        ) from error
    return huggingface_hub


def download(op: str, name: str, file: str, **options: Any) -> str:
    """Return the path of a model's file, which is downloaded unless it is cached."""
    client = _client(op, name)
    try:
        return str(client.hf_hub_download(name, file, **options))
    except Exception as error:  # The client raises its HTTP library's errors as well as its own.
        raise ValueError(
            f"{op}: there is no file or folder {name}, and the Hugging Face Hub gave no {file} "
            f"for that name: {error}"
        ) from error


class Snapshot:
    """One commit of a model that has ``file``. If the hub is out of reach, the cache has it all."""

    def __init__(self, op: str, name: str, file: str, revision: str | None) -> None:
        self._op, self._name, self._client = op, name, _client(op, name)
        path = self._client.try_to_load_from_cache(name, file, revision=revision)
        # Asking once spares the client's long retries for each file that the cache lacks.
        self.is_offline = isinstance(path, str) and not self._answers(file, revision)
        if not self.is_offline:
            path = download(op, name, file, revision=revision)
        # The file is snapshots/COMMIT/NAME in the model's cache.
        self._commit = os.path.basename(os.path.dirname(path))

    def _answers(self, file: str, revision: str | None) -> bool:
        try:
            self._client.get_hf_file_metadata(
                self._client.hf_hub_url(self._name, file, revision=revision)
            )
        except Exception:
            return False
        return True

    def find(self, file: str) -> str | None:
        """Return the path of a file, or ``None`` if the model has none of that name."""
        # The cache also remembers which files a commit lacks.
        cached = self._client.try_to_load_from_cache(self._name, file, revision=self._commit)
        if cached is not None or self.is_offline:
            return cached if isinstance(cached, str) else None
        try:
            return download(self._op, self._name, file, revision=self._commit)
        except ValueError as error:
            if _is_not_found(error):
                return None
            raise


def _is_not_found(error: BaseException | None) -> bool:
    """The client wraps a mirror's status 404 in the error that it raises for a lost connection."""
    if error is None:
        return False
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status == 404 or _is_not_found(error.__cause__)
