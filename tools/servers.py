"""Servers on loopback: a real S3 server, and a web server or proxy that counts requests and injects faults."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias
from urllib.parse import unquote, urlsplit

USER, PASSWORD = "dummy-user", "dummy-password"
_NOWHERE = "http://127.0.0.1:9"
# These stay while a test sets the credentials and the endpoint of a server of its own.
NO_METADATA = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_METADATA_ENDPOINT": _NOWHERE,
    "AWS_CONFIG_FILE": os.path.join(os.devnull, "none"),
    "AWS_SHARED_CREDENTIALS_FILE": os.path.join(os.devnull, "none"),
    "GCE_METADATA_HOST": "127.0.0.1:9",
    "GCE_METADATA_IP": "127.0.0.1:9",
}


def keep_clients_on_loopback() -> None:
    """For every test, since any delta may name a bucket. With no credentials a client would ask a metadata address."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
        del os.environ[name]
    account = dict.fromkeys(("client_email", "private_key", "private_key_id"), "")
    os.environ.update(
        NO_METADATA,
        HF_HUB_DISABLE_TELEMETRY="1",
        # On some CPUs, importing bitsandbytes would download this kernel and run it.
        LOCAL_KERNELS=f"kernels-community/quantization-bitsandbytes={os.devnull}",
        AWS_ACCESS_KEY_ID="dummy",
        AWS_SECRET_ACCESS_KEY="dummy",
        AWS_ENDPOINT_URL=_NOWHERE,
        AZURE_STORAGE_ACCOUNT_NAME="dummy",
        AZURE_STORAGE_ACCOUNT_KEY="ZHVtbXk=",
        AZURE_STORAGE_ENDPOINT=_NOWHERE,
        GOOGLE_SERVICE_ACCOUNT_KEY=json.dumps(account | {"gcs_base_url": _NOWHERE, "disable_oauth": True}),
    )


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def running_minio(program: str, folder: Path) -> Iterator[str]:
    """Its endpoint. The buckets lie in `folder`/data."""
    (folder / "data").mkdir()
    port = free_port()
    settings = {"MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": PASSWORD, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    command = [program, "server", "--address", f"127.0.0.1:{port}", "--certs-dir", folder, folder / "data"]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, env=settings | {"HOME": str(folder)}, stdout=log, stderr=log) as server,
    ):
        try:
            while not _is_ready(port):
                assert server.poll() is None, (folder / "log").read_text()
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def _is_ready(port: int) -> bool:
    with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/minio/health/cluster")
        return connection.getresponse().status == 200
    return False


class Seen(NamedTuple):
    method: str
    path: str
    headers: dict[str, str]
    # Of the reply.
    status: int
    nbytes: int


class Reply(NamedTuple):
    status: int
    headers: dict[str, Any] = {}  # noqa: RUF012
    body: Any = b""


def error_reply(status: int, code: str, **headers: object) -> Reply:
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return Reply(status, named, f"<Error><Code>{code}</Code></Error>".encode())


# A reply, a status, or one of these:
#   "dropped"   the connection closes, and the request has no effect
#   "lost"      it closes with no reply, after the request has had its effect
#   "short"     it closes after half of the reply's body
#   "stall"     half of the body, and then silence
#   "no ranges", "wrong range", "no conditions"   a file is served without regard to that header
Fault: TypeAlias = Reply | int | str | None


class Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: WebServer

    def _answer(self) -> None:
        server, self.sent = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = server.fault(self)
        self.close_connection = self.close_connection or fault in ("dropped", "lost", "short", "stall")
        if fault == "dropped":
            return
        if isinstance(fault, int):  # A real server may repeat a secret too.
            fault = Reply(fault, {}, f"<Error><Code>Fault</Code>{self.path} {self.headers}</Error>".encode())
        status, headers, body = fault if isinstance(fault, Reply) else self.usual_reply(fault)
        body_bytes = len(body) * (self.command != "HEAD")
        server.seen.append(Seen(self.command, self.path, dict(self.headers), status, body_bytes))
        if fault == "lost":
            return
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body[: body_bytes // 2 if fault in ("short", "stall") else body_bytes])
        if fault == "stall" and self.command != "HEAD":
            server.ending.wait()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _answer

    def usual_reply(self, fault: str | None = None) -> Reply:
        return self._forwarded(self.server.upstream) if self.server.upstream else self._from_file(fault)

    def _forwarded(self, upstream: str) -> Reply:
        with contextlib.closing(http.client.HTTPConnection(urlsplit(upstream).netloc)) as connection:
            connection.request(self.command, self.path, self.sent, dict(self.headers))
            reply = connection.getresponse()
            headers = {name.title(): value for name, value in reply.getheaders()}
            for name in ("Transfer-Encoding", "Connection"):  # They are about the server's connection, not ours.
                headers.pop(name, None)
            return Reply(reply.status, headers, reply.read())

    def _from_file(self, fault: str | None) -> Reply:
        file = self.server.folder / unquote(urlsplit(self.path).path).strip("/")
        if not file.is_file():
            return Reply(404, self.server.headers | {"X-Error-Code": "EntryNotFound"})
        size, tag = file.stat().st_size, f'"{file.stat().st_mtime_ns}-{file.stat().st_ino}"'
        headers = self.server.headers | {"ETag": tag, "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
        if fault != "no conditions" and self.headers.get("If-Match", tag) != tag:
            return Reply(412)
        span = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))
        if span is None or fault == "no ranges":
            return Reply(200, headers, file.read_bytes())
        start, last = (int(span[1]), int(span[2])) if span[1] else (max(0, size - int(span[2])), size)
        if start >= size:
            return Reply(416)
        start, last = (0, last - start) if fault == "wrong range" else (start, last)
        with file.open("rb") as opened:
            part = os.pread(opened.fileno(), last + 1 - start, start)
        return Reply(206, headers | {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{size}"}, part)

    def log_message(self, *arguments: object) -> None:
        pass


class WebServer(ThreadingHTTPServer):
    """Inside `with`, it serves `folder`, or passes requests on to `upstream`. `fault(request)` decides on each."""

    request_queue_size = 64

    def __init__(self, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), Request)
        self.url, self.folder = f"http://127.0.0.1:{self.server_port}", folder
        self.upstream: str | None = None
        self.headers: dict[str, str] = {}
        self.seen: list[Seen] = []
        self.fault: Callable[[Request], Fault] = lambda request: None
        self.ending = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.ending.set()
        self.shutdown()
        self.server_close()

    @contextlib.contextmanager
    def refusing(self) -> Iterator[None]:
        """It takes no new connection meanwhile, but keeps its port."""
        self.shutdown()
        self.socket.close()
        self.socket = socket.socket()
        self.server_bind()
        try:
            yield
        finally:
            self.server_activate()
            self.__enter__()

    def handle_error(self, request: object, address: object) -> None:
        """A client that gives up closes its connection."""
