"""Requests to an object store or a web server. No error that leaves here holds a credential."""

from __future__ import annotations

import errno
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from ...errors import CheckpointError, MissingFileError, StorageError, UnsupportedError, UsageError
from ...format.checksums import Bytes
from ..store import Version
from ..urls import BUCKET_SCHEMES, Url
from .clients import client_for

T = TypeVar("T")

# The `errno` of a request whose condition did not hold, and of a reply that is not the range that was asked for.
CONDITION_FAILED, RANGE_REFUSED = errno.EEXIST, errno.ESPIPE

_DENIED = "Check your credentials, which come from the environment or from storage_options=, and their rights."
_FAILURES = (
    (r"\b40[13] [A-Z]|PermissionDenied|Unauthenticated", errno.EACCES, _DENIED),
    (r"Precondition|AlreadyExists", CONDITION_FAILED, "Another writer got there first; choose another name."),
    (
        r"\b416 [A-Z]|non-partial|CONTENT_RANGE|Content-Range|Range request|[Ss]uffix|Requested \d",
        RANGE_REFUSED,
        "Download the file.",
    ),
    (r"(?<!retry_)[Tt]imed? ?[Oo]ut", errno.ETIMEDOUT, "The server stalled; try again."),
    (r"[Rr]edirect", errno.EIO, "For a bucket, set its region in AWS_REGION or storage_options=."),
)


def _version(meta: Mapping[str, Any]) -> Version:
    return Version(meta["size"], meta["e_tag"] or str(meta["last_modified"]), meta["version"])


def _request(url: Url, verb: str, send: Callable[[Any, str], T]) -> T:
    store = None
    try:
        store, key = client_for(url, writing=verb == "write")
        return send(store, key)
    except CheckpointError:
        raise
    except Exception as error:  # obstore raises its own types, and Python's.
        failure = _restated(error, url, verb, configured=store is not None)
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # It is how obstore refuses a request that it cannot form.
            raise
        failure = UsageError(
            f"Cannot {verb} {url!r}: no valid request can be made. Check that the endpoint starts with http:// or "
            "https://, and that neither it nor a credential has a space or a line feed at its end."
        )
    raise failure  # Out here it keeps no link to the original, whose text has the whole address.


def _restated(error: Exception, url: Url, verb: str, configured: bool) -> CheckpointError:
    text = str(error)
    reason = text.partition("\n")[0]
    if status := re.search(r"status code: (\d{3} [A-Za-z ]+)", reason):  # The body may repeat a key or a signature.
        reason = " ".join([f"the server answered {status[1]}", *re.findall(r"<Code>(\w+)</Code>", text)[:1]])
    for secret in sorted(_secrets(url.options), key=len, reverse=True):
        reason = reason.replace(secret, "...")
    reason = re.sub(r"\w+://\S+", "...", reason).rstrip(".")
    if not configured:
        return UsageError(f"Cannot use {url!r}: {reason}. Check storage_options=, whose keys are obstore's.")
    if isinstance(error, FileNotFoundError):
        return MissingFileError(f"{url!r} does not exist ({reason}). Check the address.")
    evidence = f"{type(error).__name__} {reason if status else text.replace(url.key or url, '')}"
    fitting = (failure[1:] for failure in _FAILURES if re.search(failure[0], evidence))
    number, remedy = next(fitting, (errno.EIO, "Check the network and the address, and try again."))
    return StorageError(number, f"Cannot {verb} {url!r}: {reason}. {remedy}")


def _secrets(options: object) -> Iterator[str]:
    if isinstance(options, Mapping):
        yield from (secret for value in options.values() for secret in _secrets(value))
    elif isinstance(options, str) and len(options) >= 4:
        yield options


def check_writable(url: Url) -> None:
    if url.scheme not in BUCKET_SCHEMES:
        raise UnsupportedError(f"Cannot write {url!r}: {url.scheme}:// is read only. Save to a path or a bucket.")
    if not url.key:
        raise UsageError(f"{url!r} is a whole bucket. Add a name.")


def head(url: Url) -> Version:
    return _request(url, "read", lambda store, key: _version(store.head(key)))


def get(url: Url, span: tuple[int, int] | int | None = None, version: Version | None = None) -> tuple[Bytes, Version]:
    """The bytes from a start to a stop, or that many at the end, or all. With `version`, of that one or not at all."""
    options: dict[str, Any] = {} if span is None else {"range": {"suffix": span} if isinstance(span, int) else span}
    if version is not None and version.tag.startswith('"'):  # A weak ETag never matches.
        options["if_match"] = version.tag

    def send(store: Any, key: str) -> tuple[Bytes, Version]:
        reply = store.get(key, options=options)
        found, (start, stop) = _version(reply.meta), reply.range
        data = memoryview(reply.bytes())
        if len(data) != stop - start:
            raise OSError(f"the reply has {len(data):,} of its {stop - start:,} bytes")
        return data, found

    return _request(url, "read", send)


def put(url: Url, data: Bytes, replacing: Version | bool = True) -> Version:
    """One atomic write, over anything, over nothing (False), or over one version. Otherwise: CONDITION_FAILED."""
    check_writable(url)
    mode: Any = "overwrite" if replacing is True else "create"
    if isinstance(replacing, Version):
        mode = {"e_tag": replacing.tag} | ({"version": replacing.generation} if replacing.generation else {})
    result = _request(url, "write", lambda store, key: store.put(key, bytes(data), mode=mode, use_multipart=False))
    return Version(len(data), result["e_tag"], result["version"])


def put_parts(url: Url, parts: Iterator[Bytes], part_bytes: int, concurrency: int) -> None:
    """A multipart upload, which is aborted if `parts` raises."""
    check_writable(url)
    options = {"use_multipart": True, "chunk_size": part_bytes, "max_concurrency": concurrency}
    _request(url, "write", lambda store, key: store.put(key, parts, **options))


def delete(url: Url) -> None:
    check_writable(url)
    _request(url, "delete", lambda store, key: store.delete(key))


def copy(url: Url, target: Url) -> None:
    check_writable(target)
    _request(url, "write", lambda store, key: store.copy(key, target.key))


def list_folder(url: Url, recursive: bool = False) -> dict[str, Version | None]:
    """The names under a prefix, from every page of the listing. A folder has no version."""
    if url.scheme not in BUCKET_SCHEMES:
        raise UnsupportedError(f"Cannot list {url!r}: {url.scheme}:// has no listings. Name a checkpoint in it.")

    def send(store: Any, key: str) -> dict[str, Version | None]:
        listing = {"objects": store.list(key).collect()} if recursive else store.list_with_delimiter(key)
        found: dict[str, Version | None] = dict.fromkeys(listing.get("common_prefixes", ()))
        found |= {meta["path"]: _version(meta) for meta in listing["objects"]}
        # Consoles mark a folder by an empty object of its own name.
        return {name: version for path, version in found.items() if (name := path[len(key) :].strip("/"))}

    return _request(url, "list", send)
