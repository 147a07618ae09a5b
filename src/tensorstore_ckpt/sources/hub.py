"""`hf://owner/model[@revision][/file]`: safetensors weights from the Hugging Face Hub, through its own cache."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from ..errors import CheckpointError, MissingFileError, StorageError, UsageError
from ..storage.files import LocalFile
from .safetensors import INDEX_NAME, SINGLE_NAME, pick_weights, read_weight_map

SCHEME = "hf://"
_ADDRESS = re.compile(r"hf://(?P<repo>[\w.-]+/[\w.-]+)(?:@(?P<revision>refs/\w+/[^/]+|[^/]+))?(?:/(?P<file>.*))?")


class Download(NamedTuple):
    path: str
    # The address with its revision fixed to a commit.
    pinned: str


def download(address: str) -> Download:
    match = _ADDRESS.fullmatch(address)
    if match is None or ".." in (match["file"] or "").split("/"):
        raise UsageError(f"{address!r} is not a Hub address. Write hf://owner/model[@revision][/file].")
    from huggingface_hub import errors

    try:
        return _download(address, match["repo"], match["revision"], match["file"])
    except CheckpointError:
        raise
    except errors.HFValidationError as error:
        raise UsageError(f"{address!r} is not a Hub address: {error}") from None
    except Exception as error:  # The client also passes on the errors of its HTTP library, which differ by release.
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
        if isinstance(error, errors.HfHubHTTPError):
            status = error.response.status_code
        if status in (401, 403, 404):
            raise MissingFileError(
                f"The Hub does not offer {address!r} ({reason}). "
                "Check the name and revision; for a private or gated model, run `hf auth login`."
            ) from error
        raise StorageError(
            getattr(error, "errno", None),
            f"Cannot download {address!r}: {reason} Check the network and the space for the Hub's cache.",
        ) from error


def _download(address: str, repo: str, revision: str | None, file: str | None) -> Download:
    from huggingface_hub import errors, hf_hub_download, list_repo_files

    name = file
    path = hf_hub_download(repo, file, revision=revision) if file else None
    for known in (SINGLE_NAME, INDEX_NAME):
        try:
            if path is None:
                name, path = known, hf_hub_download(repo, known, revision=revision)
        except errors.EntryNotFoundError:  # Also when the Hub is out of reach and the cache lacks the file.
            pass
    if path is None:
        name = pick_weights(address, [found for found in list_repo_files(repo, revision=revision) if "/" not in found])
        if name is None:
            raise MissingFileError(f"{address!r} has no safetensors weights at its top. Add the path of a file.")
        path = hf_hub_download(repo, name, revision=revision)
    assert name is not None
    commit = path.replace(os.sep, "/").removesuffix(f"/{name}").rpartition("/")[2]
    if name.endswith(".index.json"):
        folder = name[: name.rfind("/") + 1]
        for shard in sorted(set(read_weight_map(LocalFile(path)).values())):
            hf_hub_download(repo, folder + shard, revision=commit)
    return Download(path, f"{SCHEME}{repo}@{commit}" + (f"/{file}" if file else ""))
