"""Sound files with a member that we do not read. It is named, the others are read, and nothing is called damaged."""

import io
import json
import shutil
import zipfile

import blosc2
import flax.serialization
import h5py
import msgpack
import numpy as np
import onnx
import pytest
import tensorstore
import zarr
from h5py import h5a, h5d, h5s, h5t
from onnx import helper, numpy_helper

import tensorstore_ckpt as tc
from support import assert_same, flip_bit, run_python, weights

W = weights((6, 5))


def assert_read_without(path, *patterns, state=None):
    with pytest.warns(tc.CheckpointWarning, match=".*".join(["is read without ", *patterns])):
        assert_same(tc.load(tc.dumps(tc.open(path))), state or {"w": W})


def _resized(base, size):
    kind = base.copy()
    kind.set_size(size)
    kind.set_precision(8 * size)
    return kind


def _quad():
    kind = _resized(h5t.IEEE_F64LE, 32)
    kind.set_fields(255, 236, 19, 0, 236)
    return kind


def _tagged():
    kind = h5t.create(h5t.OPAQUE, 4)
    kind.set_tag(b"mine")
    return kind


def _record_of(member):
    kind = h5t.create(h5t.COMPOUND, member.get_size())
    kind.insert(b"field", 0, member)
    return kind


ODD_TYPES = {
    "128-bit integer": lambda: _resized(h5t.STD_I64LE, 16),
    "24-bit integer": lambda: _resized(h5t.STD_I16LE, 3),
    "256-bit float": _quad,
    "time": lambda: h5t.UNIX_D32LE,
    "opaque with a tag": _tagged,
    "record": lambda: _record_of(_resized(h5t.STD_I64LE, 16)),
}


@pytest.mark.parametrize("kind", ODD_TYPES)
def test_hdf5_types_that_numpy_lacks(tmp_path, kind):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["w"], file.attrs["epochs"] = W, 3
        for node in (file["/"], file["w"]):
            h5a.create(node.id, b"id", ODD_TYPES[kind](), h5s.create(h5s.SCALAR))
        h5d.create(file.id, b"odd", ODD_TYPES[kind](), h5s.create_simple((2,)))
    assert_read_without(tmp_path / "x.h5", "attribute 'id' of '/'", "'odd'", "attribute 'id' of 'w'")
    with pytest.warns(tc.CheckpointWarning):
        tc.convert(tmp_path / "x.h5", tmp_path / "x.tsckpt")
    assert tc.open(tmp_path / "x.tsckpt").metadata == {"epochs": 3}


def test_hdf5_layouts_that_are_not_read(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["w"], file["circle"], file["dangling"] = W, h5py.SoftLink("/circle"), h5py.SoftLink("/none")
        file.create_dataset("filtered", (4,), "f4", compression=300, allow_unknown_filter=True)
        file["long"], file["null"] = np.ones(2, np.longdouble), h5py.Empty("f4")
        file.create_dataset("ragged", (1,), h5py.vlen_dtype("i4"))[0] = [1, 2]
        file["reference"] = file["w"].ref
    names = ("'circle'", "'dangling'", "'filtered' .*filter 300", "'long'", "'null' .*no values", "'ragged'", "'refer")
    assert_read_without(tmp_path / "x.h5", *names)


def test_every_numeric_array_that_h5py_reads(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("of arrays", (2,), np.dtype((">f4", (3, 5))))[...] = W.reshape(2, 3, 5)
        file.create_dataset("one array", (), np.dtype(("i2", (3,))))
        file.create_dataset("enum", data=[0, 1], dtype=h5py.enum_dtype({"a": 0, "b": 1}, "i1"))
        file.create_dataset("unwritten", (3,), "f2", fillvalue=2)
        file.create_dataset("packed", data=np.arange(99), scaleoffset=0)
        h5d.create(file.id, b"bits", h5t.STD_B16LE, h5s.create_simple((2,)))
        file["g/w"], file["first"], file["second"] = W, h5py.SoftLink("./g"), h5py.SoftLink("first/w")
        file[b"caf\xe9"], file["type"] = W, np.dtype("f4")
        file.attrs.update({b"\xff": 1, "empty": h5py.Empty("f4"), "ref": file["g"].ref, "long": np.longdouble(1)})
        file.attrs.create("text", b"\xff", dtype=h5py.string_dtype())
    tc.convert(tmp_path / "x.h5", tmp_path / "x.tsckpt")
    with h5py.File(tmp_path / "x.h5") as file, tc.open(tmp_path / "x.tsckpt") as copy:
        assert (len(copy), len(copy.metadata)) == (10, 5)
        for name, tensor in copy.items():
            theirs = np.asarray(file[b"caf\xe9" if name == "caf\\xe9" else name][()])
            assert_same(tensor[...], theirs.astype(theirs.dtype.name))
    assert_same(tc.open(tmp_path / "x.h5")["of arrays"][1, 1:, ::2], W.reshape(2, 3, 5)[1, 1:, ::2])


def test_a_stream_outlives_its_hdf5_source(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["w"] = W
    assert_same(dict(tc.open(tmp_path / "x.h5").stream()), {"w": W})


def test_a_damaged_hdf5_chunk_is_still_damage(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        offset = file.create_dataset("w", data=W, fletcher32=True).id.get_chunk_info(0).byte_offset
    flip_bit(tmp_path / "x.h5", offset)
    with pytest.raises(tc.CorruptError):
        tc.load(tmp_path / "x.h5")


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("version", [2, 3])
def test_zarr_types_and_codecs_that_zarr_python_lacks(tmp_path, version, zipped):
    group, document = zarr.create_group(tmp_path / "x", zarr_format=version), ".zarray" if version == 2 else "zarr.json"
    for name in ("w", "inner/codec"):
        group.create_array(name, data=W, compressors={"id": "zstd"} if version == 2 else "auto")
    file = tmp_path / "x/inner/codec" / document
    file.write_text(file.read_text().replace('"zstd"', '"later"'))
    spec = {"driver": "zarr" if version == 2 else "zarr3", "kvstore": f"file://{tmp_path}/x/bf16/"}
    tensorstore.open(spec, create=True, dtype="bfloat16", shape=[3]).result()
    group.create_array("when", shape=(2,), dtype="M8[s]")
    (tmp_path / "x/notes.txt").touch()
    path = shutil.make_archive(tmp_path / "x", "zip", tmp_path / "x") if zipped else tmp_path / "x"
    assert_read_without(path, "'bf16'", "'inner/codec' .*later", "'when'", state={"inner": {}, "w": W})
    with pytest.raises(tc.UnsupportedError, match="zarr-python lacks.*bfloat16"):
        tc.open(tmp_path / "x/bf16")
    for text in (file.read_text()[:50], file.read_text().replace('"shape"', '"shapd"')):
        file.write_text(text)
        with pytest.raises(tc.CorruptError):
            tc.open(tmp_path / "x")


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("version", [2, 3])
def test_zarr_whose_consolidated_metadata_is_stale(tmp_path, version):
    group = zarr.create_group(tmp_path, zarr_format=version)
    group.create_array("gone", data=W)
    zarr.consolidate_metadata(tmp_path)
    group.create_array("w", data=W)
    shutil.rmtree(tmp_path / "gone")
    assert_read_without(tmp_path, "'gone'")


def test_npz(tmp_path):
    odd = {"object": np.array([{}]), "records": np.zeros(1, "f4," * 900), "when": np.zeros(2, "M8[s]")}
    np.savez(tmp_path / "x.npz", w=W, **odd)
    with zipfile.ZipFile(tmp_path / "x.npz", "a") as archive:
        archive.writestr("info.json", json.dumps({}))
    assert_read_without(tmp_path / "x.npz", "'object' .*pickle", "'records'", "'when'", "'info.json'")
    data = (tmp_path / "x.npz").read_bytes()
    with pytest.raises(tc.CorruptError, match="fails its checksum"):
        tc.open(data.replace(b"'<f4', 'fortran", b"'<V4', 'fortran"))


def test_several_arrays_in_one_npy():
    stream = io.BytesIO()
    for array in (W, np.arange(3)):
        np.save(stream, array)
    assert_same(tc.load(stream.getvalue()), [W, np.arange(3)])
    with pytest.raises(tc.CorruptError, match="bytes after"):
        tc.open(stream.getvalue() + b"other bytes")


def test_msgpack():
    odd = {"text": np.array(["a"]), "list": [msgpack.ExtType(9, b"x"), 1]}
    data = msgpack.packb(odd | {"w": W}, default=flax.serialization._msgpack_ext_pack)
    assert_read_without(data, "'text'", "'list/0' .*extension 9", state={"list": [None, 1], "w": W})


def test_onnx(tmp_path):
    later, segment = numpy_helper.from_array(W, "later"), numpy_helper.from_array(W, "segment")
    later.data_type, segment.segment.end = 99, 3
    text = onnx.TensorProto(name="text", data_type=onnx.TensorProto.STRING, dims=[2], string_data=[b"a", b"\xff"])
    graph = helper.make_graph([], "g", [], [], [later, segment, text, numpy_helper.from_array(W, "w")])
    onnx.save(helper.make_model(graph), tmp_path / "x.onnx")
    assert_read_without(tmp_path / "x.onnx", "'later' .*type 99", "'segment'", state={"text": ["a", b"\xff"], "w": W})


def test_blosc2(tmp_path):
    array = blosc2.asarray(W, urlpath=str(tmp_path / "x.b2nd"))
    array.vlmeta["unit"], array.vlmeta["odd"] = "volt", msgpack.ExtType(5, b"a")
    with pytest.warns(tc.CheckpointWarning, match="without the metadata 'odd'"):
        checkpoint = tc.open(tmp_path / "x.b2nd")
    assert_same((tc.load(checkpoint), checkpoint.metadata), (W, {"unit": "volt"}))
    code = """
        import sys, blosc2, numpy as np
        blosc2.register_codec("mine", 200, lambda *_: 8, lambda *_: 0)
        alone = {"nthreads": 1}
        blosc2.asarray(np.arange(6000), urlpath=sys.argv[1], cparams={"codec": 200, **alone}, dparams=alone)
    """
    run_python(code, tmp_path / "plugin.b2nd")
    with pytest.raises(tc.UnsupportedError, match="codec or filter 200"):
        tc.load(tmp_path / "plugin.b2nd")


@pytest.mark.filterwarnings("ignore:.*is read without")
def test_a_file_with_an_unread_member_is_not_replaced_by_its_copy(tmp_path):
    records = np.zeros(2, [("a", "i4")])
    np.savez(tmp_path / "npz.npz", w=W, records=records)
    (tmp_path / "msgpack").write_bytes(msgpack.packb({"step": 1, "odd": msgpack.ExtType(9, b"x")}))
    with h5py.File(tmp_path / "hdf5", "w") as file:
        file["w"], file["records"] = W, records
    for path in list(tmp_path.iterdir()):
        before = path.read_bytes()
        with pytest.raises(tc.UsageError, match="in place: it holds objects that no copy can"):
            tc.convert(path, path, format="msgpack")
        assert path.read_bytes() == before


@pytest.mark.filterwarnings("ignore:.*is read without", "ignore::zarr.errors.UnstableSpecificationWarning")
def test_a_new_file_may_lie_in_a_folder_with_an_unread_member(tmp_path):
    group = zarr.open_group(folder := tmp_path / "x.zarr")
    group["w"], group["records"] = W, np.zeros(2, [("a", "i4")])
    tc.convert(folder, folder / "copy.npz")
    assert_same(tc.load(folder / "copy.npz"), {"w": W})
