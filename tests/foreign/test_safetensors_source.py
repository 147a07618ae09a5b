"""safetensors files, folders and Hub addresses as sources."""

import hashlib
import json
import pickle
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import tensorstore_ckpt as tc
from support import assert_same, random_bits, run_python, strategies, weights

STATE = {"a.weight": weights((40, 30)), "b.weight": weights((9, 5), seed=1), "ids": np.arange(7)}
TORCH_TYPES = [
    *("bool", "uint8", "int8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "float16", "bfloat16"),
    *("float32", "float64", "complex64", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"),
    *("float8_e8m0fnu", "float4_e2m1fn_x2"),
]


def _sorted(state):
    return dict(sorted(state.items()))


def _by_hand(header, data):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


@pytest.fixture
def sharded(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    weight_map = {name: f"model-0000{1 + (name == 'ids')}-of-00002.safetensors" for name in STATE}
    for shard in set(weight_map.values()):
        part = {name: STATE[name] for name in STATE if weight_map[name] == shard}
        safetensors.numpy.save_file(part, folder / shard, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}, indent=1))
    return folder


def test_every_type_that_the_library_writes(path):
    noise = torch.from_numpy(random_bits("u1", (20, 48)))
    state = {name: (noise % 2 if name == "bool" else noise.clone()).view(getattr(torch, name)) for name in TORCH_TYPES}
    state |= {"scalar": torch.tensor(1.5), "empty": torch.ones(0, 2)}
    source = path.with_suffix(".safetensors")
    safetensors.torch.save_file(state, source, {"note": "kept"})
    tc.convert(source, path)
    for found in (tc.load(source, "torch"), tc.load(source, "torch", mmap=True), tc.load(path, "torch")):
        assert_same(_sorted(found), _sorted(state))
    assert (tc.open(path).metadata, tc.open(source).id) == ({"note": "kept"}, None)


@pytest.mark.parametrize("name", ["F6_E2M3", "F6_E3M2"])
def test_six_bit_floats(name):
    stream = (1 | 2 << 6 | 3 << 12 | 63 << 18).to_bytes(3, "little")
    data = _by_hand({"x": {"dtype": name, "shape": [2, 2], "data_offsets": [0, 3]}}, stream)
    assert safetensors.deserialize(data)[0][1]["dtype"] == name
    expected = np.array([[1, 2], [3, 63]], "u1").view(getattr(ml_dtypes, f"float6_{name[3:].lower()}fn"))
    assert_same(tc.loads(tc.dumps(tc.open(data))), {"x": expected})


@given(data=st.data())
def test_indexing(data):
    array = weights((5, 6, 7))
    index = data.draw(strategies.indexes(array.shape))
    try:
        expected = array[index]
    except (IndexError, DeprecationWarning):
        return
    assert_same(tc.open(safetensors.numpy.save({"x": array}))["x"][index], expected)


def test_one_row_reads_one_chunk(tmp_path, bytes_read):
    array = weights((4000, 1000))
    safetensors.numpy.save_file({"x": array}, tmp_path / "x.bin")
    assert_same(tc.open(tmp_path / "x.bin")["x"][2000], array[2000])
    assert sum(bytes_read) < 1.1 * 2**20


def test_shards_by_folder_or_by_index(sharded):
    index = sharded / "model.safetensors.index.json"
    index.write_bytes(b"\xef\xbb\xbf" + index.read_bytes().replace(b"\n", b"\r\n"))
    for source in (sharded, index, pickle.loads(pickle.dumps(tc.open(sharded)))):
        assert_same(_sorted(tc.load(source)), STATE)
    assert tc.verify(sharded) == tc.VerifyReport((), 3, 5036, checksums=False)


def test_broken_folders(sharded):
    index = sharded / "model.safetensors.index.json"
    weight_map = json.loads(index.read_text())["weight_map"]
    for change, message in (
        ({"ids": "gone.safetensors"}, "lacks 'gone.safetensors'"),
        ({"ids": "../outside.safetensors"}, "outside its folder"),
        ({"ids": weight_map["a.weight"]}, "puts 'ids' in .* which lacks it"),
    ):
        index.write_text(json.dumps({"weight_map": weight_map | change}))
        with pytest.raises(tc.CorruptError, match=message):
            tc.open(sharded)
    index.unlink()
    (sharded / weight_map["ids"]).unlink()
    with pytest.raises(tc.UsageError, match="but no model.safetensors.index.json"):
        tc.open(sharded)


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        (safetensors.numpy.save(STATE)[:-1], tc.CorruptError, "cut short"),
        (safetensors.numpy.save(STATE)[:30], tc.CorruptError, "cut short"),
        (safetensors.numpy.save(STATE) + b"x", tc.CorruptError, "bytes after"),
        (_by_hand({"x": {"dtype": "U8", "shape": [3], "data_offsets": [0, 2]}}, b"ab"), tc.CorruptError, "do not fit"),
        (_by_hand({"x": {"dtype": "U8"}}, b""), tc.CorruptError, "header is invalid"),
        (_by_hand({"x": {"dtype": "Q3", "shape": [], "data_offsets": [0, 1]}}, b"a"), tc.UnsupportedError, "'Q3'"),
    ],
    ids=["cut data", "cut header", "trailing", "offsets", "header", "type"],
)
def test_broken_files(data, error, message):
    with pytest.raises(error, match=message):
        tc.open(data)


@pytest.mark.parametrize("padding", [b"\t\r\n ", b" " * 4000], ids=["short", "long"])
def test_white_space_before_the_header(padding):
    data = safetensors.numpy.save({"x": np.arange(5)})
    padded = (int.from_bytes(data[:8], "little") + len(padding)).to_bytes(8, "little") + padding + data[8:]
    assert_same(tc.loads(padded), safetensors.numpy.load(padded))


@pytest.fixture
def hub(sharded, tmp_path):
    """The environment of a process whose Hub is a loopback server with one sharded model, at the revision v1."""
    commit = "c" * 40

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            repo, _, rest = self.path.partition("/resolve/")
            revision, _, name = rest.partition("/")
            missing = {"RepoNotFound": repo != "/owner/model", "RevisionNotFound": revision not in ("v1", commit)}
            missing["EntryNotFound"] = not (sharded / name).is_file()
            reason = next((reason for reason in missing if missing[reason]), None)
            body = b"" if reason else (sharded / name).read_bytes()
            self.send_response(404 if reason else 200)
            headers = {
                "X-Repo-Commit": commit,
                "ETag": f'"{hashlib.sha256(body).hexdigest()}"',
                "Content-Length": len(body),
            }
            for key, value in (headers | ({"X-Error-Code": reason} if reason else {})).items():
                self.send_header(key, str(value))
            self.end_headers()
            return body

        def do_GET(self):
            if not self.path.startswith("/api/models/owner/model/tree/"):
                self.wfile.write(self.do_HEAD())
                return
            body = json.dumps(
                [{"type": "file", "path": file.name, "size": 1, "oid": "0"} for file in sharded.iterdir()]
            )
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
            "HF_TOKEN": "x",
        }
        server.shutdown()


def test_hub_addresses(hub, tmp_path):
    code = """
        import sys, tensorstore_ckpt as tc
        for address in sys.argv[2:]:
            try:
                print(tc.convert(address, sys.argv[1]).tensors)
            except tc.CheckpointError as error:
                print(type(error).__name__, error)
    """
    good, target = "hf://owner/model@v1", tmp_path / "x.tsckpt"
    addresses = [f"{good}/model-00002-of-00002.safetensors", good, "hf://owner/other", "hf://owner/model@v2", "hf://x"]
    lines = run_python(code, target, *addresses, env=hub).splitlines()
    assert lines[:2] == ["1", "3"]
    assert [line.split()[0] for line in lines[2:]] == ["MissingFileError", "MissingFileError", "UsageError"]
    assert_same(_sorted(tc.load(target)), STATE)
    cached, unknown = run_python(code, target, good, "hf://a/b", env=hub | {"HF_HUB_OFFLINE": "1"}).splitlines()
    assert (cached, unknown.startswith("StorageError Cannot download 'hf://a/b'")) == ("3", True)


@pytest.mark.parametrize("format", ["safetensors", "torch"])
def test_only_convert_fetches_the_config_from_the_hub(hub, sharded, tmp_path, format):
    tc.convert(sharded, tmp_path / "weights", format=format, max_shard_size=1000)
    shutil.rmtree(sharded)
    (tmp_path / "weights").rename(sharded)
    (sharded / "config.json").write_text("{}")
    code = """
        import os, pathlib, sys, tensorstore_ckpt as tc
        checkpoint = tc.open("hf://owner/model@v1")
        configs = list(pathlib.Path(os.environ["HF_HOME"]).rglob("config.json"))
        print(len(checkpoint), list(checkpoint.metadata), len(configs))
        tc.convert(checkpoint, sys.argv[1], format="safetensors")
    """
    metadata = ["format"] if format == "safetensors" else []
    assert run_python(code, tmp_path / "online", env=hub) == f"3 {metadata} 0\n"
    run_python(code, tmp_path / "offline", env=hub | {"HF_HUB_OFFLINE": "1"})
    assert [(tmp_path / name / "config.json").read_text() for name in ("online", "offline")] == ["{}", "{}"]
