"""Files that other libraries wrote, whole and broken."""

import argparse
import io
import json
import os
import pickle
import random
import sys
import warnings
import zipfile
from pathlib import Path

import blosc2
import flax.serialization
import lightning
import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
from onnx import helper, numpy_helper

import tensorstore_ckpt as tc
from support import assert_same, flip_bit, run_python, weights

STATE = {"a": weights((40, 30)), "b": np.arange(7)}


def onnx_model(state):
    graph = helper.make_graph([], "g", [], [], [numpy_helper.from_array(array, name) for name, array in state.items()])
    return helper.make_model(graph)


def torch_state():
    return {name: torch.from_numpy(array) for name, array in STATE.items()}


WRITERS = {
    "x.safetensors": lambda path: safetensors.numpy.save_file(STATE, path),
    "x.pt": lambda path: torch.save(torch_state(), path),
    "legacy.pt": lambda path: torch.save(torch_state(), path, _use_new_zipfile_serialization=False),
    "x.npz": lambda path: np.savez(path, **STATE),
    "deflated.npz": lambda path: np.savez_compressed(path, **STATE),
    "x.npy": lambda path: np.save(path, STATE["a"]),
    "x.b2nd": lambda path: blosc2.asarray(STATE["a"], chunks=(16, 16), urlpath=str(path)),
    "x.msgpack": lambda path: path.write_bytes(flax.serialization.to_bytes(STATE)),
    "x.onnx": lambda path: onnx.save(onnx_model(STATE), path),
    "x.json": lambda path: tc.convert(tc.dumps(STATE), path),
}


@pytest.fixture(params=WRITERS)
def written(request, tmp_path):
    WRITERS[request.param](tmp_path / request.param)
    return tmp_path / request.param


def test_each_library_s_file_is_read_by_content(written):
    expected = STATE["a"] if written.suffix in (".npy", ".b2nd") else STATE
    path = written.rename(written.with_name("weights.tsckpt"))
    tc.convert(path, path.with_name("copy.tsckpt"))
    for source in (path, path.read_bytes(), path.with_name("copy.tsckpt"), pickle.loads(pickle.dumps(tc.open(path)))):
        found = tc.load(source, "numpy")
        assert_same(dict(sorted(found.items())) if isinstance(found, dict) else found, expected)
    assert tc.open(path)._source.paths() == {str(path)}


def test_a_cut_download_is_called_so_and_leaves_no_target(written):
    data = written.read_bytes()
    for length in (40, 100, *range(200, len(data), 397), len(data) - 1 - (written.suffix == ".json")):
        written.write_bytes(data[:length])
        with pytest.raises(tc.CorruptError, match="is cut short"):
            tc.convert(written, written.with_name("out.tsckpt"))
    assert os.listdir(written.parent) == [written.name]


def test_damage_never_surfaces_as_another_library_s_error(written):
    if written.suffix == ".b2nd":
        written.write_bytes(written.read_bytes()[:24] + bytes(written.stat().st_size - 24))
        with pytest.raises(tc.CorruptError, match="blosc2 cannot read it"):
            tc.load(written)
        return
    chooser, size, refusals = random.Random(0), written.stat().st_size, 0
    for _ in range(120):
        place = (written, chooser.randrange(-200, 200) % size, chooser.randrange(8))
        flip_bit(*place)
        try:
            with warnings.catch_warnings(action="ignore"):
                tc.load(written.read_bytes())
        except tc.CheckpointError:
            refusals += 1
        flip_bit(*place)
    assert refusals > 0


@pytest.mark.parametrize(("name", "package"), [("x.pt", "torch"), ("x.onnx", "onnx"), ("x.b2nd", "blosc2")])
def test_a_missing_package_is_named(tmp_path, monkeypatch, name, package):
    WRITERS[name](tmp_path / name)
    monkeypatch.setitem(sys.modules, package, None)
    reading = [] if package == "torch" else [(tmp_path / name, "out.tsckpt")]
    for source, target in (*reading, (tc.dumps(STATE["a"]), f"out.{name}")):
        with pytest.raises(tc.UnsupportedError, match=f"`pip install {package}`"):
            tc.convert(source, tmp_path / target)


def test_only_the_library_that_a_file_needs_is_imported(tmp_path):
    names = ("x.safetensors", "x.npz", "x.msgpack", "x.json")
    for name in names:
        WRITERS[name](tmp_path / name)
    code = """
        import sys, tensorstore_ckpt as tc
        print(sum(len(tc.load(path)) for path in sys.argv[1:]), {"torch", "onnx", "blosc2", "flax"} & set(sys.modules))
    """
    assert run_python(code, *(tmp_path / name for name in names)) == "8 set()\n"


def test_nested_torch_state_with_the_harmless_types(tmp_path):
    model = torch.nn.Linear(3, 3).bfloat16()
    state = {
        "model": model.state_dict(),
        "tied": model.weight.detach(),
        "view": torch.arange(12.0).view(3, 4).T[1:],
        "rng": np.random.RandomState(0).get_state(),
        "args": argparse.Namespace(lr=np.float64(0.1), out=Path("runs/a"), layers=frozenset({1})),
    }
    torch.save(state, tmp_path / "x.pth")
    with torch.serialization.safe_globals([argparse.Namespace]):
        before = set(torch.serialization.get_safe_globals())
        loaded = tc.load(tmp_path / "x.pth")
        assert set(torch.serialization.get_safe_globals()) == before
    assert_same(loaded, state)
    assert (loaded["tied"] is loaded["model"]["weight"], loaded["model"]._metadata) == (True, {"": {"version": 1}})


def test_torch_types_are_read_as_they_are(tmp_path):
    torch.save({"dtype": torch.float16, "shape": torch.Size([2])}, tmp_path / "x.pt")
    assert tc.load(tmp_path / "x.pt") == {"dtype": torch.float16, "shape": (2,)}


def test_a_torch_file_that_was_zipped_again(tmp_path):
    WRITERS["x.pt"](tmp_path / "x.pt")
    with (
        zipfile.ZipFile(tmp_path / "x.pt") as old,
        zipfile.ZipFile(tmp_path / "y.pt", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert_same(tc.load(tmp_path / "y.pt", "numpy", mmap=True), STATE)


def test_a_mapped_torch_tensor_is_a_range_of_its_file(tmp_path):
    whole = torch.arange(24.0).view(4, 6)
    state = {"rows": whole[1:3], "columns": whole.T, "other": torch.ones(24), "empty": torch.ones(0)}
    torch.save(state, tmp_path / "x.pt")
    with tc.open(tmp_path / "x.pt", "torch") as checkpoint:
        assert_same(checkpoint["rows"].mmap().add_(1), state["rows"] + 1)
        assert_same(tc.load(checkpoint, mmap=True), state)
        os.truncate(tmp_path / "x.pt", 0)
        with pytest.raises(tc.CorruptError, match="shrank"):
            checkpoint["other"].read()


def test_a_big_endian_torch_file(tmp_path):
    torch.save({"w": torch.from_numpy(STATE["a"].byteswap())}, tmp_path / "x.pt")
    with zipfile.ZipFile(tmp_path / "x.pt") as old, zipfile.ZipFile(tmp_path / "y.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, b"big" if name.endswith("/byteorder") else old.read(name))
    assert_same(tc.load(tmp_path / "y.pt", "numpy"), {"w": STATE["a"]})


class Regression(lightning.LightningModule):
    def __init__(self, width=4):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(width, 1)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


@pytest.mark.filterwarnings("ignore:::lightning", "ignore::FutureWarning")
def test_a_lightning_checkpoint_goes_in_and_out(tmp_path):
    trainer = lightning.Trainer(max_steps=2, accelerator="cpu", barebones=True, default_root_dir=tmp_path)
    trainer.fit(Regression(5), torch.utils.data.DataLoader(torch.ones(4, 5)))
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    tc.convert(tmp_path / "a.ckpt", tmp_path / "a.tsckpt")
    tc.convert(tmp_path / "a.tsckpt", tmp_path / "b.ckpt")
    assert_same(*(torch.load(tmp_path / name, weights_only=True) for name in ("b.ckpt", "a.ckpt")))
    assert_same(Regression.load_from_checkpoint(tmp_path / "b.ckpt").state_dict(), trainer.model.state_dict())


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pickle_that_needs_code_is_named_and_not_run(tmp_path):
    code, path = MakesAFolder(tmp_path / "ran"), tmp_path / "x"
    for write, message in (
        (lambda file: torch.save(code, file), "needs code: .*mkdir"),
        (lambda file: torch.save(code, file, _use_new_zipfile_serialization=False), "needs code: .*mkdir"),
        (lambda file: torch.save(torch.nn.Linear(1, 1), file), "needs code: .*Linear"),
        (lambda file: torch.save(np.array([code]), file), "needs code: .*numpy.dtype"),
        (lambda file: torch.save(code, file, pickle_protocol=4), "needs code: .*mkdir"),
        (lambda file: np.save(file, np.array([code])), "pickle of Python objects"),
        (lambda file: np.savez(file, w=np.array([code])), "'w' as a pickle"),
        (lambda file: pickle.dump(code, file), "a pickle, which could run code"),
    ):
        with path.open("wb") as file:
            write(file)
        with pytest.raises(tc.UnsupportedError, match=message):
            tc.convert(path, tmp_path / "out.tsckpt")
    assert os.listdir(tmp_path) == ["x"]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_numpy_s_orders_and_text(tmp_path, save):
    big = weights((700, 500))
    state = {"f": np.asfortranarray(big), "swapped": (big[:9] * 1j).astype(">c8"), "both": big[:5].astype(">f4").T}
    save(tmp_path / "x.npz", **state, labels=np.array(["cat", "dog"]))
    expected = {name: array.astype(array.dtype.newbyteorder("<")) for name, array in state.items()}
    for source in (tmp_path / "x.npz", tc.dumps(tc.open(tmp_path / "x.npz"))):
        assert_same(tc.load(source), expected | {"labels": ["cat", "dog"]})
    assert_same(tc.open(tmp_path / "x.npz")["f"][5:600, ::7], big[5:600, ::7])


def test_an_npz_entry_is_checked_against_its_checksum(tmp_path):
    np.savez(tmp_path / "x.npz", **STATE)
    flip_bit(tmp_path / "x.npz", 2000)
    with pytest.raises(tc.CorruptError, match="'a.npy' fails its checksum"):
        tc.open(tmp_path / "x.npz")["a"][0]
    assert_same(tc.open(tmp_path / "x.npz")["b"][...], STATE["b"])


def test_an_npy_that_lost_its_type_is_not_guessed():
    np.save(stream := io.BytesIO(), np.ones(2, ml_dtypes.bfloat16))
    with pytest.raises(tc.UnsupportedError, match="V2.*bfloat16"):
        tc.open(stream.getvalue())


@pytest.mark.parametrize(
    ("version", "descr", "shape", "data", "error"),
    [
        (4, "<f4", (0,), b"", "version 4.0"),
        (1, "<f4", (1,) * 33, bytes(4), "over 32 axes"),
        (1, "<U1", (10**12, 0), b"", "<U1"),
        (1, ">U1", (1,), b"\1\0\0\0", "not Unicode"),
    ],
)
def test_odd_npy_headers(version, descr, shape, data, error):
    header = repr({"descr": descr, "fortran_order": False, "shape": shape}).encode()
    with pytest.raises(tc.CheckpointError, match=error):
        tc.load(b"\x93NUMPY" + bytes([version, 0, len(header), 0]) + header + data)


def test_an_npz_from_another_zip_tool():
    np.save(array := io.BytesIO(), STATE["a"])
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.mkdir("sub")
        archive.writestr("sub/??.npy", array.getvalue())
    data = stream.getvalue().replace(b"??.npy", "é.npy".encode())  # With no flag for UTF-8.
    with np.load(io.BytesIO(data)) as theirs:
        assert_same(tc.load(data), {theirs.files[1]: STATE["a"]})


def test_blosc2_metadata_threads_and_recipes(tmp_path):
    array = weights((3000, 1000))
    stored = blosc2.asarray(array, chunks=(300, 1000), urlpath=str(tmp_path / "x.b2nd"))
    stored.vlmeta["unit"] = "volt"
    assert_same(tc.load(tmp_path / "x.b2nd", threads=4), array)
    assert tc.open(tmp_path / "x.b2nd").metadata == {"unit": "volt"}
    (stored + 1).save(str(tmp_path / "recipe.b2nd"))
    with pytest.raises(tc.UnsupportedError, match="no array of its own"):
        tc.open(tmp_path / "recipe.b2nd")


def test_flax_s_scalars_and_split_arrays(monkeypatch):
    monkeypatch.setattr(flax.serialization, "MAX_CHUNK_SIZE", 1000)
    state = {"p": {"w": weights((40, 30), ml_dtypes.bfloat16)}, "n": np.int32(3), "z": 1 + 2j, "name": "x", "no": None}
    data = flax.serialization.to_bytes(state)
    assert_same(tc.load(data), state)
    assert_same(tc.open(data)["p/w"][15:35, 3], state["p"]["w"][15:35, 3])
    assert_same(tc.load(flax.serialization.to_bytes(STATE["a"][:2])), STATE["a"][:2])


def test_onnx_typed_fields_subgraphs_and_the_graph(tmp_path):
    model = onnx_model({})
    model.graph.initializer.append(helper.make_tensor("half", onnx.TensorProto.FLOAT16, [2], [1.5, -2]))
    model.graph.node.append(helper.make_node("Loop", [], [], body=onnx_model({"inner": STATE["b"]}).graph))
    helper.set_model_props(model, {"author": "me"})
    onnx.save(model, tmp_path / "x.onnx")
    with pytest.warns(tc.CheckpointWarning, match="subgraphs: 'inner'"):
        checkpoint = tc.open(tmp_path / "x.onnx")
    assert_same((tc.load(checkpoint), checkpoint.metadata), ({"half": np.float16([1.5, -2])}, {"author": "me"}))
    with pytest.raises(tc.UsageError, match="in place: it holds objects that no copy can"):
        tc.convert(checkpoint, tmp_path / "x.onnx")
    onnx.save(onnx_model({"b": STATE["b"]}), whole := tmp_path / "whole.onnx")
    with pytest.raises(tc.UsageError, match="graph would be lost"):
        tc.convert(whole, whole)


def test_onnx_external_data_stays_in_its_folder(tmp_path):
    (tmp_path / "model").mkdir()
    path, data = tmp_path / "model/x.onnx", tmp_path / "model/x.data"
    onnx.save(onnx_model(STATE), path, save_as_external_data=True, location="x.data", size_threshold=0)
    assert_same(tc.load(path), STATE)
    with pytest.raises(tc.UnsupportedError, match="Open it by its path"):
        tc.open(path.read_bytes())
    (tmp_path / "outside").write_bytes(data.read_bytes())
    (tmp_path / "model/link").symlink_to(tmp_path / "outside")
    os.truncate(data, 100)
    for location, message in (
        ("x.data", "x.data' is cut short"),
        ("gone", "lacks 'gone', its external data"),
        *((name, "outside its folder") for name in ("../outside", str(tmp_path / "outside"), "link")),
    ):
        model = onnx.load(path, load_external_data=False)
        next(entry for entry in model.graph.initializer[0].external_data if entry.key == "location").value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(tc.CheckpointError, match=message):
            tc.open(path)


@pytest.mark.parametrize(
    "change", [{"values": [1.5] * 7}, {"values": [2**63] * 7}, {"values": [1]}, {"dtype": "text"}, {"tied_to": 0}]
)
def test_an_edited_json_tensor_must_fit(tmp_path, change):
    WRITERS["x.json"](tmp_path / "x.json")
    document = json.loads((tmp_path / "x.json").read_text())
    assert_same(tc.load(json.dumps(document, indent=2, sort_keys=True).encode("utf-16")), STATE)
    document["tensors"][1] |= change
    with pytest.raises(tc.CorruptError, match="tensor 1 is invalid"):
        tc.load(json.dumps(document).encode())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<html><body>403</body></html>", "web page"),
        (b"Entry not found", "server's message"),
        (b'{"error":"Invalid credentials"}', "server's message"),
        (b'{"model_type": "llama"}', "JSON, but neither a state"),
    ],
)
def test_a_failed_download_is_named_whatever_its_suffix(tmp_path, content, message):
    for name in WRITERS:
        (tmp_path / name).write_bytes(content)
        with pytest.raises(tc.UnsupportedError, match=message):
            tc.convert(tmp_path / name, tmp_path / "out", format="safetensors")
    assert not (tmp_path / "out").exists()
