"""obstore's clients, each made once for a root and its options."""

from __future__ import annotations

import base64
import importlib.util
import os
from datetime import timedelta
from typing import Any
from urllib.parse import unquote

from ...errors import UnsupportedError
from ...forks import after_fork
from ..urls import Url

_RETRIES = {"max_retries": 5, "retry_timeout": timedelta(minutes=3)}
# The clock of `read_timeout` also runs while a request is sent, so an upload can only have a limit on the whole.
_READING = {"read_timeout": timedelta(seconds=30), "timeout": timedelta(minutes=30)}
_WRITING = {"timeout": timedelta(minutes=15)}
_KEPT_CLIENTS = 16
_S3_CREDENTIALS = ("access_key_id", "skip_signature", "credential_provider")

_clients: list[tuple[object, Any]] = []
_forked_from_user = False


@after_fork
def _note_fork() -> None:
    global _forked_from_user
    _forked_from_user = bool(_clients)


def client_for(url: Url, writing: bool) -> tuple[Any, str]:
    """A store, and the key of `url` in it."""
    if _forked_from_user:  # obstore's threads are gone, and a call would hang this process and its parent.
        raise UnsupportedError(
            f"Cannot reach {url!r} in a process that was forked after its parent had used a remote file. "
            "Start workers with the method 'spawn' or 'forkserver'."
        )
    base, key = url.root, url.key
    if url.query:  # A signature covers the path as it was written.
        base, key = f"{url}?{url.query}", ""
    elif url.scheme.startswith("http"):
        key = unquote(key)
    environment = {
        name: value for name, value in os.environ.items() if name.startswith(("AWS", "GOOGLE", "AZURE", "HF"))
    }
    identity = (base, url.user, writing, url.options, environment)
    store = next((store for known, store in list(_clients) if known == identity), None)
    if store is None:
        store = _new_store(url, base, writing)
        _clients[:] = [(identity, store), *_clients[: _KEPT_CLIENTS - 1]]
    return store, key


def _new_store(url: Url, base: str, writing: bool) -> Any:
    try:
        from obstore import store
    except ImportError as error:
        raise UnsupportedError(
            f"{url!r} needs the package obstore, which cannot be imported ({error}). Run `pip install obstore`."
        ) from error
    options = {name: value for name, value in url.options.items() if name != "part_size"}
    # A bucket is reached by plain HTTP only if its endpoint was given so.
    client: dict[str, Any] = (_WRITING if writing else _READING) | {"allow_http": url.scheme != "https"}
    client |= options.pop("client_options", {})
    if url.scheme == "hf":
        base, headers = _hub_folder(url)
        client["default_headers"] = headers | client.get("default_headers", {})
    elif url.user:
        basic = {"Authorization": f"Basic {base64.b64encode(unquote(url.user).encode()).decode()}"}
        client["default_headers"] = basic | client.get("default_headers", {})
    elif url.scheme == "s3":
        options = _from_aws_profile(options) | options
    kind: Any = {"s3": store.S3Store, "gs": store.GCSStore, "az": store.AzureStore}.get(url.scheme, store.HTTPStore)
    retries = _RETRIES | options.pop("retry_config", {})
    backoff = {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=15), "base": 2}
    return kind.from_url(base, client_options=client, retry_config={"backoff": backoff} | retries, **options)


def _hub_folder(url: Url) -> tuple[str, dict[str, str]]:
    from huggingface_hub import constants, get_token

    repo, _, commit = url.root.removeprefix("hf://").partition("@")
    token = None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()
    return f"{constants.ENDPOINT}/{repo}/resolve/{commit}", {"Authorization": f"Bearer {token}"} if token else {}


def _from_aws_profile(options: dict[str, Any]) -> dict[str, Any]:
    """obstore knows the environment and the machine's role, but not the files in ~/.aws. boto3 does."""
    named = {name.lower().removeprefix("aws_") for name in (*options, *os.environ)}
    files = (("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"), ("AWS_CONFIG_FILE", "~/.aws/config"))
    has_files = any(os.path.exists(os.path.expanduser(os.environ.get(*file))) for file in files)
    if named.intersection(_S3_CREDENTIALS) or not has_files or not importlib.util.find_spec("boto3"):
        return {}
    from obstore.auth.boto3 import Boto3CredentialProvider

    return {"credential_provider": Boto3CredentialProvider()}
