"""`vllm serve` streams a real model from a bucket and follows its publisher, while requests come in."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import requests
from safetensors.torch import load_file
from vllm import SamplingParams

import tensorstore_ckpt as tc
from support.servers import Bucket

from .models import as_safetensors, damage, trained, without_weights

# Longer than a block of the prefix cache.
PROMPT = "The river runs past the old mill and under the stone bridge. " * 12 + "The capital of France is"
FOLLOW = ("--middleware", "tensorstore_ckpt.integrations.vllm.follow.Follow")
TRANSFER = ("--weight-transfer-config", '{"backend": "tsckpt"}')


class Server(NamedTuple):
    process: subprocess.Popen[bytes]
    url: str
    log: Path

    def post(self, route: str, **body: Any) -> Any:
        reply = requests.post(self.url + route, json=body, timeout=300)
        assert reply.ok, reply.text
        return reply.json()

    def complete(self, prompt: str = PROMPT, tokens: int = 6) -> Any:
        return self.post(
            "/v1/completions", prompt=prompt, max_tokens=tokens, temperature=0, logprobs=0, ignore_eos=True
        )

    def answer(self) -> tuple[str, list[float]]:
        (choice,) = self.complete()["choices"]
        return choice["text"], choice["logprobs"]["token_logprobs"]

    def version(self) -> str | None:
        with contextlib.suppress(requests.ConnectionError):
            return str(requests.get(f"{self.url}/weight_info", timeout=300).json()["weight_version"])
        return None

    def wait_for(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + 600
        while not condition():
            assert self.process.poll() is None, self.log.read_text()[-8000:]
            assert time.monotonic() < deadline, self.log.read_text()[-8000:]
            time.sleep(0.5)


@contextlib.contextmanager
def serving(model: Path, *options: str) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", model, "--load-format", "tsckpt", *options]
    command += ["--host", "127.0.0.1", "--port", str(port), "--enforce-eager", "--max-model-len", "512"]
    command += ["--kv-cache-memory-bytes", str(100 << 20), "--enable-prompt-tokens-details"]
    # The routes that show the version and take updates need the first.
    variables = os.environ | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    log = model.with_name("server.log")
    with log.open("w") as file, subprocess.Popen(command, env=variables, stdout=file, stderr=file) as process:
        try:
            yield Server(process, f"http://127.0.0.1:{port}", log)
        finally:
            process.terminate()


def stock_answer(stock: Any, model: Path) -> tuple[str, list[float]]:
    stock.collective_rpc("reload_weights", kwargs={"weights_path": str(model)})
    stock.reset_prefix_cache()
    (result,) = stock.generate(PROMPT, SamplingParams(temperature=0, max_tokens=6, logprobs=0, ignore_eos=True))
    output = result.outputs[0]
    return output.text, [step[token].logprob for token, step in zip(output.token_ids, output.logprobs, strict=True)]


def test_a_file_and_then_updates_over_http(stock: Any, smollm: Path, tmp_path: Path) -> None:
    model = without_weights(smollm, tmp_path / "model")
    tc.convert(smollm, model / "model.tsckpt")
    new = trained(load_file(smollm / "model.safetensors"), 1)
    publisher = tc.Publisher(tmp_path / "live")
    version = publisher.publish(new)
    publisher.close()
    with serving(model, *TRANSFER) as server:
        server.wait_for(server.version)
        before = server.answer()
        assert before == stock_answer(stock, smollm)
        assert "Paris" in before[0]

        server.post("/init_weight_transfer_engine", init_info={"path": str(tmp_path / "live"), "version": version})
        server.post("/pause?mode=keep")
        server.post("/start_weight_update")
        server.post("/update_weights", update_info={"version": version})
        server.post("/finish_weight_update", weight_version=str(version))
        server.post("/resume")
        assert before != server.answer() == stock_answer(stock, as_safetensors(new, smollm, tmp_path / "new"))


def test_following_a_bucket(stock: Any, smollm: Path, s3: Bucket, tmp_path: Path) -> None:
    state = load_file(smollm / "model.safetensors")
    publisher = tc.Publisher(f"{s3.url}/live")
    version = publisher.publish(state)
    options = ("--model-loader-extra-config", json.dumps({"path": f"{s3.url}/live"}), *TRANSFER, *FOLLOW)
    with serving(without_weights(smollm, tmp_path / "model"), *options) as server:
        server.wait_for(lambda: server.version() == str(version))
        before = server.answer()
        assert before == stock_answer(stock, smollm)
        assert server.complete()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

        # A new run in the same folder is loaded, though its number is the same.
        publisher.close()
        for entry in s3.client().list_objects_v2(Bucket=s3.name, Prefix="live/")["Contents"]:
            s3.client().delete_object(Bucket=s3.name, Key=entry["Key"])
        publisher = tc.Publisher(f"{s3.url}/live")
        state = trained(state, 0)
        assert publisher.publish(state) == version
        server.wait_for(lambda: server.log.read_text().count(f"Loaded version {version} ") == 2)
        assert before != server.answer() == stock_answer(stock, as_safetensors(state, smollm, tmp_path / "anew"))

        # No request is dropped or cut short by an update, and the prefix cache keeps nothing of the old weights.
        done = threading.Event()

        def keep_asking() -> int:
            count = 0
            while not done.is_set():
                assert server.complete(f"Story {count}:", 20)["usage"]["completion_tokens"] == 20
                count += 1
            return count

        with ThreadPoolExecutor(2) as pool:
            clients = [pool.submit(keep_asking) for _ in range(2)]
            try:
                for seed in (1, 2, 3):
                    version = publisher.publish(state := trained(state, seed))
                    server.wait_for(lambda: server.version() == str(version))  # noqa: B023
            finally:
                done.set()
            assert all(client.result() for client in clients)
        assert before != server.answer() == stock_answer(stock, as_safetensors(state, smollm, tmp_path / "new"))

        # It does not end somebody else's pause.
        server.post("/pause?mode=keep")
        publisher.publish(trained(state, 4))
        time.sleep(10)
        assert server.version() == str(version)
        server.post("/resume")
        server.wait_for(lambda: server.version() == str(version + 1))

        # A damaged version leaves it serving, and is tried again. It is held still, or it could read before the damage.
        before, bad = server.answer(), tmp_path / "bad"
        server.process.send_signal(signal.SIGSTOP)
        try:
            version = publisher.publish(trained(state, 5))
            key = f"live/delta-{version:08}.tsckpt"
            s3.client().download_file(s3.name, key, str(bad))
            good = bad.read_bytes()
            damage(bad)
            s3.client().upload_file(str(bad), s3.name, key)
        finally:
            server.process.send_signal(signal.SIGCONT)
        server.wait_for(lambda: re.search(f"Still serving version {version - 1}.*damaged", server.log.read_text()))
        assert server.answer()[0] == before[0]
        s3.client().put_object(Bucket=s3.name, Key=key, Body=good)
        server.wait_for(lambda: server.version() == str(version))

        # An update that fails within the pause, here because another has begun, ends the server.
        server.post("/start_weight_update")
        publisher.publish(state)
        publisher.close()
        server.process.wait(120)
        assert "An update failed halfway" in server.log.read_text()


def test_following_needs_the_backend(smollm: Path, tmp_path: Path) -> None:
    model = without_weights(smollm, tmp_path / "model")
    tc.convert(smollm, model / "model.tsckpt")
    with serving(model, *FOLLOW) as server:
        assert server.process.wait(600) != 0
        assert "Cannot follow a publisher. Add" in server.log.read_text()
