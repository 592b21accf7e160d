"""Downloads files from the Hugging Face hub, into the hub's own cache."""

from pathlib import Path, PurePosixPath

from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

from tandem.errors import FileError, printable

_LOG_IN = "run `hf auth login` or set HF_TOKEN"
_REASONS: dict[type[Exception], str] = {  # A subclass comes before its base.
    errors.GatedRepoError: f"the repository is gated; ask for access on its page, and then {_LOG_IN}",
    errors.RepositoryNotFoundError: f"there is no such repository; check its name, or if it is private {_LOG_IN}",
    errors.DisabledRepoError: "the repository has been disabled",
    errors.RemoteEntryNotFoundError: "the repository has no such file",
    errors.LocalEntryNotFoundError: "it is not in the cache, and the hub cannot be reached or HF_HUB_OFFLINE is set",
}


def download(repository: str, name: str) -> Path:
    """Downloads a file. An ONNX model comes with its external data files, from the same commit."""
    path, inside = _download(repository, name, None), PurePosixPath(name)
    if inside.suffix.lower() == ".onnx":
        from tandem.onnx.reading import data_names

        commit = path.parents[len(inside.parts) - 1].name
        for data in sorted(data_names(path)):
            _download(repository, str(inside.parent / data), commit)
    return path


def _download(repository: str, name: str, commit: str | None) -> Path:
    try:
        found = try_to_load_from_cache(repository, name, revision=commit)
        return Path(found if isinstance(found, str) else hf_hub_download(repository, name, revision=commit))
    except Exception as error:  # The hub's client passes on whatever its HTTP library raises.
        raise FileError(f"cannot download hf:{repository}/{name}: {_reason(error)}") from error


def _reason(error: Exception) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, errors.HfHubHTTPError):
        error = error.__cause__  # The hub did answer, as it does when it limits the rate.
    known = next((reason for kind, reason in _REASONS.items() if isinstance(error, kind)), None)
    said = getattr(error, "server_message", None)
    reason = known or str(error).strip().partition("\n")[0]
    return f"{reason} (the hub says: {printable(said)})" if said else reason
