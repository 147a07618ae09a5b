"""Servers on loopback: a real S3 server, and a web server or proxy that counts requests and injects faults."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import pytest

from support import program

USER, PASSWORD = "dummy-user", "dummy-password"
_NOWHERE = "http://127.0.0.1:9"
# These stay while a test sets the credentials and the endpoint of a server of its own.
_NO_METADATA = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_METADATA_ENDPOINT": _NOWHERE,
    "GCE_METADATA_HOST": "127.0.0.1:9",
    "GCE_METADATA_IP": "127.0.0.1:9",
}


def keep_clients_on_loopback():
    """For every test, since any delta may name a bucket. With no credentials a client would ask a metadata address."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
        del os.environ[name]
    account = dict.fromkeys(("client_email", "private_key", "private_key_id"), "")
    os.environ.update(
        _NO_METADATA,
        HF_HUB_DISABLE_TELEMETRY="1",
        AWS_ACCESS_KEY_ID="dummy",
        AWS_SECRET_ACCESS_KEY="dummy",
        AWS_ENDPOINT_URL=_NOWHERE,
        AZURE_STORAGE_ACCOUNT_NAME="dummy",
        AZURE_STORAGE_ACCOUNT_KEY="ZHVtbXk=",
        AZURE_STORAGE_ENDPOINT=_NOWHERE,
        GOOGLE_SERVICE_ACCOUNT_KEY=json.dumps(account | {"gcs_base_url": _NOWHERE, "disable_oauth": True}),
    )


class Bucket(NamedTuple):
    """An empty bucket. The environment has its endpoint and credentials, and so has `options`."""

    url: str
    name: str
    options: dict

    def client(self):
        import boto3

        return boto3.client("s3", endpoint_url=self.options["endpoint"])

    def keys(self):
        pages = self.client().get_paginator("list_objects_v2").paginate(Bucket=self.name)
        return [found["Key"] for page in pages for found in page.get("Contents", ())]


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """The endpoint of a server, and the folder of its buckets."""
    folder = tmp_path_factory.mktemp("minio")
    (folder / "data").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = {"MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": PASSWORD, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    command = [program("minio"), "server", "--address", f"127.0.0.1:{port}", "--certs-dir", folder, folder / "data"]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, env=settings | {"HOME": str(folder)}, stdout=log, stderr=log) as server,
    ):
        try:
            while not _is_ready(port):
                assert server.poll() is None, (folder / "log").read_text()
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}", folder / "data"
        finally:
            server.kill()


def _is_ready(port):
    with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/minio/health/cluster")
        return connection.getresponse().status == 200
    return False


@pytest.fixture
def s3(minio, monkeypatch):
    endpoint, name = minio[0], f"bucket-{uuid.uuid4().hex}"
    for variable in [
        variable for variable in os.environ if variable.startswith("AWS_") and variable not in _NO_METADATA
    ]:
        monkeypatch.delenv(variable)
    settings = {"ENDPOINT_URL": endpoint, "ACCESS_KEY_ID": USER, "SECRET_ACCESS_KEY": PASSWORD, "REGION": "us-east-1"}
    for variable, value in settings.items():
        monkeypatch.setenv(f"AWS_{variable}", value)
    bucket = Bucket(f"s3://{name}", name, {"endpoint": endpoint, "access_key_id": USER, "secret_access_key": PASSWORD})
    bucket.client().create_bucket(Bucket=name)
    return bucket


class Seen(NamedTuple):
    method: str
    path: str
    headers: dict
    # Of the reply.
    status: int
    nbytes: int


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _answer(self):
        server, sent = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = server.fault(self)
        if isinstance(fault, int):
            status, headers, body = fault, {}, f"<Error><Code>Fault</Code>{self.path} {self.headers}</Error>".encode()
        else:
            status, headers, body = self._forward(sent) if server.upstream else self._from_file(fault)
        server.seen.append(
            Seen(self.command, self.path, dict(self.headers), status, len(body) * (self.command != "HEAD"))
        )
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.close_connection = fault in ("short", "stall")
            self.wfile.write(body[: len(body) // 2] if self.close_connection else body)
            if fault == "stall":
                server.ending.wait()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _answer

    def _forward(self, sent):
        with contextlib.closing(http.client.HTTPConnection(urlsplit(self.server.upstream).netloc)) as connection:
            connection.request(self.command, self.path, sent, dict(self.headers))
            reply = connection.getresponse()
            return reply.status, {k: v for k, v in reply.getheaders() if k != "Transfer-Encoding"}, reply.read()

    def _from_file(self, fault):
        file = self.server.folder / unquote(urlsplit(self.path).path).strip("/")
        if not file.is_file():
            return 404, self.server.headers | {"X-Error-Code": "EntryNotFound"}, b""
        data, tag = memoryview(file.read_bytes()), f'"{file.stat().st_mtime_ns}-{file.stat().st_ino}"'
        headers = self.server.headers | {"ETag": tag, "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
        if fault != "no conditions" and self.headers.get("If-Match", tag) != tag:
            return 412, {}, b""
        span = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))
        if span is None or fault == "no ranges":
            return 200, headers, data
        start, last = (int(span[1]), int(span[2])) if span[1] else (max(0, len(data) - int(span[2])), len(data))
        if start >= len(data):
            return 416, {}, b""
        start, last = (0, last - start) if fault == "wrong range" else (start, last)
        part = data[start : last + 1]
        return 206, headers | {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(data)}"}, part

    def log_message(self, *arguments):
        pass


class WebServer(ThreadingHTTPServer):
    """Serves `folder`, or passes requests on to `upstream`. `fault(request)` may return a status, or a fault's name."""

    request_queue_size = 64

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.folder, self.upstream, self.headers = f"http://127.0.0.1:{self.server_port}", folder, None, {}
        self.seen, self.fault, self.ending = [], lambda request: None, threading.Event()

    def handle_error(self, request, address):
        """A client that gives up closes its connection."""


@pytest.fixture
def web(tmp_path):
    (tmp_path / "served").mkdir()
    with WebServer(tmp_path / "served") as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.ending.set()
        server.shutdown()
