"""The address of a remote object."""

from __future__ import annotations

import contextlib
import posixpath
import re
from collections.abc import Mapping
from typing import Any, TypeAlias
from urllib.parse import urlsplit

from ..errors import UnsupportedError, UsageError

StorageOptions: TypeAlias = Mapping[str, Any] | None

URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
BUCKET_SCHEMES = ("s3", "gs", "az")
SCHEMES = (*BUCKET_SCHEMES, "http", "https", "hf")
MANGLED_URL = re.compile(r"\s*(" + "|".join(SCHEMES) + r"):[/\\]", re.IGNORECASE)


class Url(str):
    """Its text holds no secret, and so may go into any message. What grants access travels beside the text."""

    options: Mapping[str, Any]
    # Of a web address: "name:password", and what follows the "?".
    user: str
    query: str

    def __new__(cls, text: str, options: StorageOptions = None, user: str = "", query: str = "") -> Url:
        url = super().__new__(cls, text)
        url.options, url.user, url.query = dict(options or {}), user, query
        return url

    @property
    def scheme(self) -> str:
        return self.partition("://")[0]

    @property
    def root(self) -> str:
        """The scheme, and the bucket, the host or the Hub's model."""
        return "/".join(self.split("/")[: 4 if self.scheme == "hf" else 3])

    @property
    def key(self) -> str:
        return self[len(self.root) :].strip("/")

    def at(self, key: str) -> Url:
        """Another key under the same root, with the same access. ".." stops at the root."""
        return Url(
            self.root + posixpath.normpath(f"/{key.lstrip('/')}").rstrip("/"), self.options, self.user, self.query
        )

    def child(self, *names: str) -> Url:
        return self.at("/".join([self.key, *names]))


def parse_url(text: str, storage_options: StorageOptions) -> Url:
    scheme, _, rest = text.partition("://")
    scheme = scheme.lower()
    if scheme not in SCHEMES:  # Only the scheme is shown: the rest may hold credentials.
        raise UnsupportedError(f"Cannot use a {scheme}:// address. Use a path, or one of {', '.join(SCHEMES)}.")
    host = user = query = ""
    with contextlib.suppress(ValueError):  # Its text may hold a password.
        # `urlsplit` refuses a bracket even in a password.
        if scheme in ("http", "https") and (login := re.match("([^/?#]*)@", rest)):
            user, rest = login[1], rest[login.end() :]
        parts = urlsplit(f"//{rest}")
        if scheme in ("http", "https"):  # In a bucket, "?" and "#" are a part of the key.
            rest, query = parts.netloc + parts.path, parts.query
        host, _ = rest.partition("/")[0], parts.port
    if scheme != "hf" and not re.fullmatch(r"[\w.\[-][\w.:\]-]*", host):
        raise UsageError(
            f"The {scheme}:// address has no valid bucket or host. Credentials belong in storage_options=."
        )
    url = Url(f"{scheme}://{rest}", _options_for(scheme, storage_options), user, query)
    if not text.isprintable() or (url.key and not {"", ".", ".."}.isdisjoint(url.key.split("/"))):
        raise UsageError(f"{url!r} has an empty, '.' or '..' segment, or a control character. Write the plain key.")
    return url


def _options_for(scheme: str, storage_options: StorageOptions) -> Mapping[str, Any]:
    """A call that reaches two services has its options under their schemes."""
    if not isinstance(storage_options, Mapping | None):
        raise UsageError(f"storage_options must be a dict, not a {type(storage_options).__name__}.")
    if storage_options and all(key in SCHEMES for key in storage_options):
        return _options_for(scheme, storage_options.get(scheme))
    return storage_options or {}
