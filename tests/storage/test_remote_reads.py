"""Reads from a web server that counts requests and misbehaves."""

import itertools
import json
import pickle
import socket
import time
import traceback
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import tensorstore_ckpt as tc
from support import SUFFIXES, assert_same, damage_chunk, random_bits, run_python, weights
from tensorstore_ckpt.storage import addresses, read_ahead
from tensorstore_ckpt.storage.files import Extent

STATE = {"a": weights((700, 1000)), "b": weights((1000, 1000), seed=1), "c": np.arange(5), "step": 3}
TENSORS = {name: STATE[name] for name in "abc"}


def impatient(fault=None):
    """Only a stall gets a short timeout, which a busy machine can also run into."""
    return {"client_options": {"read_timeout": "1s" if fault == "stall" else "60s"}, "retry_config": {"max_retries": 2}}


@pytest.fixture
def url(web):
    tc.save(STATE, web.folder / "x.tsckpt")
    return f"{web.url}/x.tsckpt"


def test_every_container_and_operation(web, container, tmp_path):
    name = f"a b{SUFFIXES[container]}"
    report = tc.save(STATE, web.folder / name, {"run": 1})
    new = STATE | {"a": STATE["a"] + np.float32(1e-6)}
    tc.save(new, web.folder / "deltas" / name, base=web.folder / name)
    url = f"{web.url}/{name.replace(' ', '%20')}"
    with tc.open(url) as checkpoint:
        assert (checkpoint.id, checkpoint.metadata) == (report.id, {"run": 1})
        assert_same(checkpoint["b"][::300, 5], STATE["b"][::300, 5].copy())
        assert_same(pickle.loads(pickle.dumps(checkpoint))["c"][...], STATE["c"])
        assert 0.99 < checkpoint._source.stored_bytes() / report.stored_bytes <= 1
    assert_same(tc.load(url), STATE)
    assert_same(tc.load(url.replace("/a%20b", "/deltas/a%20b")), new)
    assert tc.verify(url).problems == ()
    assert tc.diff(url, web.folder / name).equal
    assert tc.convert(url, tmp_path / "copy.tsckpt").id == report.id
    damage_chunk(web.folder / name, "b", 2)
    assert [problem.tensor for problem in tc.verify(url).problems] == ["b"]


@pytest.mark.parametrize("suffix", [".tsckpt", ".h5"])
@pytest.mark.parametrize("other_chunks", [1, 8000], ids=["small index", "index beyond the first request"])
def test_one_tensor_takes_four_requests_and_few_spare_bytes(web, suffix, other_chunks):
    state = {"before": random_bits("u1", (250, 64)), "w": weights((1000, 1000)), "after": weights((other_chunks, 70))}
    tc.save(
        state, web.folder / f"x{suffix}", rules=[tc.Rule("[ab]*", chunks=(1, None)), tc.Rule("w", chunks=(99, None))]
    )
    with tc.open(f"{web.url}/x{suffix}") as checkpoint:
        assert_same(checkpoint["w"][...], state["w"])
        stored = checkpoint["w"].stored_bytes
    assert len(web.seen) == (2 if other_chunks == 1 else 4) or (suffix == ".h5" and len(web.seen) <= 4)
    assert sum(seen.nbytes for seen in web.seen) <= 1.1 * stored + (256 << 10)


def test_a_row_fetches_one_chunk(web, url):
    with tc.open(url) as checkpoint:
        assert_same(checkpoint["a"][5], STATE["a"][5])
    assert [seen.nbytes < 1 << 20 for seen in web.seen] == [True, True]


@pytest.mark.parametrize(
    "operation", [tc.load, tc.verify, lambda url: tc.dumps(tc.open(url))], ids=["load", "verify", "copy"]
)
def test_many_chunks_take_few_requests(web, operation):
    tc.save({str(n): weights((500, 1000), seed=n) for n in range(12)}, web.folder / "x", chunk_size=50_000)
    assert operation(f"{web.url}/x")
    assert len(web.seen) < 24


def test_foreign_files_and_model_folders(web):
    safetensors.numpy.save_file(TENSORS, web.folder / "x.safetensors")
    np.savez(web.folder / "x.npz", **TENSORS)
    tc.convert(web.folder / "x.npz", web.folder / "model", format="safetensors", max_shard_size=3_000_000)
    tc.convert(web.folder / "x.npz", web.folder / "x.pt")
    for name in ("x.safetensors", "x.npz", "model", "x.pt"):
        assert_same(dict(sorted(tc.load(f"{web.url}/{name}", "numpy").items())), TENSORS)
    web.seen.clear()
    assert_same(tc.open(f"{web.url}/x.safetensors")["a"][3], STATE["a"][3])
    assert sum(seen.nbytes for seen in web.seen) < 1.5 * 2**20


def test_a_server_that_ignores_ranges(web, url, monkeypatch):
    web.fault = lambda request: "no ranges"
    assert_same(tc.load(url), STATE)
    monkeypatch.setattr("tensorstore_ckpt.storage.remote.files._LARGEST_WITHOUT_RANGES", 1 << 20)
    with pytest.raises(tc.UnsupportedError, match="does not answer requests for a range. Download"):
        tc.load(url)


@pytest.mark.parametrize("fault", ["short", "stall", 500, 503, 429])
@pytest.mark.slow
def test_a_passing_fault_is_retried(web, url, fault):
    count = itertools.count()
    web.fault = lambda request: fault if next(count) in (0, 2) else None
    assert_same(tc.load(url, storage_options=impatient(fault)), STATE)
    assert next(count) >= 4


@pytest.mark.parametrize("fault", ["short", "stall", "wrong range", 500])
@pytest.mark.slow
def test_a_lasting_fault_is_an_error_after_few_tries(web, url, fault):
    with tc.open(url, storage_options=impatient(fault)) as checkpoint:
        web.seen, web.fault = [], lambda request: fault
        with pytest.raises(tc.StorageError, match="tensor 'b': cannot read 'http://.*x.tsckpt'"):
            checkpoint["b"][...]
    assert len(web.seen) <= 4


@pytest.mark.parametrize("fault", [None, "no conditions"])
@pytest.mark.parametrize("change", ["same size", "smaller", "deleted"])
def test_a_replaced_object(web, fault, change):
    safetensors.numpy.save_file(TENSORS, web.folder / "x")
    web.fault = lambda request: fault
    with tc.open(f"{web.url}/x") as checkpoint:
        (web.folder / "x").rename(web.folder / "old")
        if change != "deleted":
            safetensors.numpy.save_file(
                {k: -v for k, v in TENSORS.items()} if change == "same size" else {}, web.folder / "x"
            )
        with pytest.raises(tc.ReplacedError, match="Open it again"):
            checkpoint["b"][...]


@pytest.mark.parametrize(
    ("status", "error"),
    [(401, tc.StorageError), (403, tc.StorageError), (404, tc.NotFoundError), (500, tc.StorageError)],
)
def test_secrets_reach_the_server_and_no_message(web, url, status, error, tmp_path):
    signed = url.replace("://", "://name:SECRET1@") + "?signature=SECRET2"
    options = {"client_options": {"default_headers": {"X-Token": "SECRET3"}}, "retry_config": {"max_retries": 0}}
    with tc.open(signed, storage_options=options) as checkpoint:
        shown = repr(checkpoint)
    with pytest.warns(tc.CheckpointWarning, match="will need base=") as caught:
        tc.save(STATE, tmp_path / "delta", base=signed, storage_options=options)
    shown += str(caught[0].message)
    headers = {name.lower(): value for name, value in web.seen[0].headers.items()}
    assert (web.seen[0].path, headers["x-token"]) == ("/x.tsckpt?signature=SECRET2", "SECRET3")
    assert headers["authorization"] == "Basic bmFtZTpTRUNSRVQx"
    assert_same(tc.load(tmp_path / "delta", base=signed), STATE)
    web.fault = lambda request: status
    with pytest.raises(error, match="credentials" if status in (401, 403) else "x.tsckpt") as raised:
        tc.load(signed, storage_options=options)
    shown += "".join(traceback.format_exception(raised.value, limit=0)) + repr(raised.value.__context__)
    assert "SECRET" not in shown + (tmp_path / "delta").read_bytes().decode("latin-1")


def test_a_mangled_address_is_not_taken_for_a_path(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    signed = url.replace("://", "://name:SECRET@")
    for address in (Path(signed), f" {signed}"):
        for action in (partial(tc.save, STATE), tc.open, partial(tc.convert, url), tc.CheckpointManager):
            with pytest.raises(tc.UsageError, match="^This http:// address [^@]*$"):
                action(address)
    assert [path.name for path in tmp_path.iterdir()] == ["served"]


def test_options_that_make_no_request_and_a_refused_connection(web):
    options = {"endpoint": web.url, "access_key_id": "dummy", "secret_access_key": "dummy", "region": "us-east-1"}
    for mistake in ({"session_token": "SECRET\n"}, {"endpoint": f"{web.url} "}):
        with pytest.raises(tc.UsageError, match="no valid request") as raised:
            tc.save(STATE, "s3://bucket/x", storage_options=options | mistake)
        assert raised.value.__context__ is None
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(tc.StorageError, match="Check the network and the address"):
            tc.open(f"http://127.0.0.1:{deaf.getsockname()[1]}/x", storage_options=impatient())


def test_bad_addresses(web, url):
    (web.folder / "empty").touch()
    for action, error, message in [
        (lambda: tc.open(f"{web.url}/nothing"), FileNotFoundError, "does not exist"),
        (lambda: tc.open(f"{web.url}/empty"), tc.CorruptError, "cut short"),
        (lambda: tc.save(STATE, url), tc.UnsupportedError, "read only"),
        (lambda: tc.save(STATE, "hf://a/b/c"), tc.UnsupportedError, "read only"),
        (lambda: tc.open("ftp://name:SECRET@127.0.0.1/x"), tc.UnsupportedError, "^Cannot use a ftp:// address. Use"),
        (lambda: tc.open("s3://name:SECRET@bucket/x"), tc.UsageError, "^The s3:// address has no valid bucket"),
        (lambda: tc.open(url, storage_options={"client_options": {"colour": "x"}}), tc.UsageError, "colour"),
        (lambda: tc.open(url, storage_options="x"), tc.UsageError, "must be a dict"),
    ]:
        with pytest.raises(error, match=message):
            action()


def test_a_forked_child_is_refused_and_harms_nobody(url):
    code = """
        import os, sys, tensorstore_ckpt as tc
        checkpoint = tc.open(sys.argv[1])
        if os.fork() == 0:
            try:
                checkpoint["b"][0]
            except tc.UnsupportedError as error:
                print(error)
            sys.exit()
        os.wait()
        print(checkpoint["b"][...].shape)
    """
    assert run_python(code, url).endswith("the method 'spawn' or 'forkserver'.\n(1000, 1000)\n")


@pytest.mark.slow
def test_the_hub_is_read_by_range(web, tmp_path):
    commit = "c" * 40
    folder = web.folder / "owner/model/resolve" / commit
    tc.save(STATE, folder / "x.tsckpt")
    tc.save(STATE | {"step": 4}, folder / "x.zarr", base=folder / "x.tsckpt")
    np.save(folder / "x.npy", STATE["c"])
    (folder.parent / "main").symlink_to(folder)
    web.headers = {"X-Repo-Commit": commit}
    code = """
        import sys, tensorstore_ckpt as tc
        print(tc.open("hf://owner/model/x.tsckpt")["a"][5].sum(), tc.open("hf://owner/model/x.zarr")["a"][5].sum())
        print(tc.load("hf://owner/model/x.npy"))
        tc.save({"c": tc.open("hf://owner/model/x.tsckpt")["c"]}, sys.argv[1], base="hf://owner/model/x.tsckpt")
    """
    env = {"HF_ENDPOINT": web.url, "HF_HOME": str(tmp_path / "hf"), "HF_TOKEN": "dummy"}
    total = str(STATE["a"][5].sum())
    assert run_python(code, tmp_path / "delta", env=env) == f"{total} {total}\n[0 1 2 3 4]\n"
    assert sum(seen.nbytes for seen in web.seen) < (folder / "x.tsckpt").stat().st_size / 2
    assert {seen.headers["authorization"] for seen in web.seen if "range" in seen.headers} == {"Bearer dummy"}
    assert f'"hint":"hf://owner/model@{commit}/x.tsckpt"'.encode() in (tmp_path / "delta").read_bytes()
    web.seen.clear()
    run_python(code, tmp_path / "other", env=env | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"})
    assert {name.lower() for seen in web.seen for name in seen.headers} & {"range", "authorization"} == {"range"}


def test_a_gs_address_with_options_for_its_scheme(web, url, tmp_path):
    """Google's store answers a read as any web server does."""
    (web.folder / "bucket").mkdir()
    (web.folder / "x.tsckpt").rename(web.folder / "bucket/x.tsckpt")
    account = dict.fromkeys(("client_email", "private_key", "private_key_id"), "")
    account |= {"gcs_base_url": web.url, "disable_oauth": True}
    options = {"gs": {"service_account_key": json.dumps(account), "skip_signature": True}}
    tc.save(STATE, tmp_path / "delta", base="gs://bucket/x.tsckpt", storage_options=options)
    assert_same(tc.load(tmp_path / "delta", storage_options=options), STATE)
    assert {seen.method for seen in web.seen} == {"GET"}


@pytest.fixture
def small_window(monkeypatch):
    for name, kilobytes in {"SPAN_BYTES": 512, "_AHEAD_BYTES": 1024, "_BEHIND_BYTES": 512}.items():
        monkeypatch.setattr(read_ahead, name, kilobytes << 10)


def test_small_tensors_among_large_ones_do_not_run_ahead_of_the_window(web, small_window):
    state = {str(n): random_bits("u1", (25 if n % 2 else 1, 20_000 if n % 2 else 500), seed=n) for n in range(32)}
    tc.save(state, web.folder / "x", chunk_size=40_000)
    web.fault = lambda request: time.sleep(0.01)
    assert_same(tc.load(f"{web.url}/x", threads=2), state)
    assert sum(seen.nbytes for seen in web.seen) < 1.1 * (web.folder / "x").stat().st_size
    assert len(web.seen) < 24


def test_a_reader_that_the_window_left_behind_still_makes_few_requests(web, small_window):
    data = random_bits("u1", 4 << 20)
    (web.folder / "x").write_bytes(data)
    file = addresses.open_file(addresses.resolve(f"{web.url}/x"))
    with read_ahead.ReadAhead([Extent(file, 0, len(data))]):
        file.read(3 << 20, 1)
        parts = [file.read(start, 1 << 14) for start in range(0, 2 << 20, 1 << 14)]
    assert_same(np.concatenate(parts), data[: 2 << 20])
    assert len(web.seen) < 16


def test_a_long_chain_of_deltas_is_fetched_once(web, small_window):
    array = weights((400, 1000))
    for link in range(12):
        array = array + weights(array.shape, seed=link) / 50
        base = web.folder / str(link - 1) if link else None
        tc.save({"w": array}, web.folder / str(link), chunk_size=40_000, base=base)
    assert_same(tc.load(f"{web.url}/11", threads=1), {"w": array})
    assert sum(seen.nbytes for seen in web.seen) < 1.3 * sum(file.stat().st_size for file in web.folder.iterdir())
    assert len(web.seen) < 70
