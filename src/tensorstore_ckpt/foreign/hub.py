"""`hf://owner/model[@revision][/file]`: weights from the Hugging Face Hub."""

from __future__ import annotations

import importlib.util
import os
import re
import warnings
from functools import partial
from typing import NamedTuple

from ..errors import CheckpointError, CheckpointWarning, MissingFileError, StorageError, UsageError, restating
from ..storage.local.files import LocalFile
from ..storage.urls import Url
from .model_files import (
    INDEX_SUFFIX,
    SAFETENSORS_NAME,
    TORCH_NAME,
    is_model_file,
    pick_weights,
    read_files,
    read_folder,
    read_weight_map,
)

SCHEME = "hf://"
_ADDRESS = re.compile(r"hf://(?P<repo>[\w.-]+/[\w.-]+)(?:@(?P<revision>refs/\w+/[^/]+|[^/]+))?(?:/(?P<file>.*))?")


class Download(NamedTuple):
    path: str
    # The address with its revision fixed to a commit.
    pinned: str
    # Whether the address names the model, and not one of its files.
    whole_model: bool


def _parsed(address: str) -> re.Match[str]:
    match = _ADDRESS.fullmatch(address)
    if match is None or ".." in (match["file"] or "").split("/"):
        raise UsageError(f"{address!r} is not a Hub address. Write hf://owner/model[@revision][/file].")
    return match


def uncached_url(address: Url) -> Url | None:
    """The address at a fixed commit, if it names a file or a folder that can be read by range and is not at hand."""
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    repo, revision, file = _parsed(address).group("repo", "revision", "file")
    if not file or file.endswith(INDEX_SUFFIX) or constants.HF_HUB_OFFLINE or not importlib.util.find_spec("obstore"):
        return None
    with restating(partial(_restated, address)):
        commit = revision if re.fullmatch("[0-9a-f]{40}", revision or "") else None
        try:
            commit = commit or get_hf_file_metadata(hf_hub_url(repo, file.rstrip("/"), revision=revision)).commit_hash
        except errors.EntryNotFoundError as error:  # It may be a folder.
            commit = error.response.headers.get("X-Repo-Commit")
        except Exception:  # The download falls back on the cache, or says what is wrong.
            return None
        if not commit or isinstance(try_to_load_from_cache(repo, file, revision=commit), str):
            return None
    return Url(f"{SCHEME}{repo}@{commit}/{file.rstrip('/')}", address.options)


def download(address: str) -> Download:
    match = _parsed(address)
    with restating(partial(_restated, address)):
        return _download(address, match["repo"], match["revision"], match["file"])


def download_model_files(weights: Download) -> dict[str, bytes]:
    """The config and tokenizer files at the commit that the weights came from."""
    from huggingface_hub import constants, hf_hub_download, list_repo_files

    repo, _, commit = weights.pinned.removeprefix(SCHEME).partition("@")
    if constants.HF_HUB_OFFLINE:
        return read_folder(os.path.dirname(weights.path))
    try:
        with restating(partial(_restated, weights.pinned)):
            names = sorted(filter(is_model_file, list_repo_files(repo, revision=commit)))
    except CheckpointError as error:
        message = f"Only the config and tokenizer files that are in the Hub's cache are kept. {error}"
        warnings.warn(message, CheckpointWarning, stacklevel=2)
        return read_folder(os.path.dirname(weights.path))
    with restating(partial(_restated, weights.pinned)):
        return read_files({name: hf_hub_download(repo, name, revision=commit) for name in names})


def list_files(address: str) -> list[str]:
    """All that a model, or one of its folders, holds."""
    from huggingface_hub import list_repo_files

    repo, revision, folder = _parsed(address).group("repo", "revision", "file")
    start = f"{folder.rstrip('/')}/" if folder else ""
    with restating(partial(_restated, address)):
        return [name[len(start) :] for name in list_repo_files(repo, revision=revision) if name.startswith(start)]


def _restated(address: str, error: Exception) -> CheckpointError:
    """The client also passes on the errors of its HTTP library, which differ by release."""
    from huggingface_hub import errors

    if isinstance(error, errors.HFValidationError):
        return UsageError(f"{address!r} is not a Hub address: {error}")
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
    # Before release 1.0 of the client, a Hub that is out of reach is such an error too, with no response.
    if isinstance(error, errors.HfHubHTTPError) and error.response is not None:
        status = error.response.status_code
    if status in (401, 403, 404):
        return MissingFileError(
            f"The Hub does not offer {address!r} ({reason}). "
            "Check the name and revision; for a private or gated model, run `hf auth login`."
        )
    return StorageError(
        getattr(error, "errno", None),
        f"Cannot download {address!r}: {reason} Check the network and the space for the Hub's cache.",
    )


def _download(address: str, repo: str, revision: str | None, file: str | None) -> Download:
    from huggingface_hub import errors, hf_hub_download

    name = file
    path = hf_hub_download(repo, file, revision=revision) if file else None
    for known in (SAFETENSORS_NAME, SAFETENSORS_NAME + INDEX_SUFFIX):
        try:
            if path is None:
                name, path = known, hf_hub_download(repo, known, revision=revision)
        except errors.EntryNotFoundError:  # Also when the Hub is out of reach and the cache lacks the file.
            pass
    if path is None:
        name = pick_weights(address, _top_files(repo, revision))
        if name is None:
            raise MissingFileError(f"{address!r} has no weights at its top. Add the path of a file.")
        path = hf_hub_download(repo, name, revision=revision)
    assert name is not None
    commit = path.replace(os.sep, "/").removesuffix(f"/{name}").rpartition("/")[2]
    if name.endswith(INDEX_SUFFIX):
        folder = name[: name.rfind("/") + 1]
        for shard in sorted(set(read_weight_map(LocalFile(path)).values())):
            hf_hub_download(repo, folder + shard, revision=commit)
    return Download(path, f"{SCHEME}{repo}@{commit}" + (f"/{file}" if file else ""), not file)


def _top_files(repo: str, revision: str | None) -> list[str]:
    from huggingface_hub import constants, list_repo_files, try_to_load_from_cache

    if constants.HF_HUB_OFFLINE:
        for name in (TORCH_NAME, TORCH_NAME + INDEX_SUFFIX):
            if isinstance(try_to_load_from_cache(repo, name, revision=revision), str):
                return [name]
    return [name for name in list_repo_files(repo, revision=revision) if "/" not in name]
