"""Missing, cut, damaged, foreign and newer files."""

import os
import pickle
import random
import shutil
import struct

import numpy as np
import pytest
import zarr

import tensorstore_ckpt as tc
from support import CODECS, MANIFEST, assert_same, damage_chunk, editing_manifest, flip_bit, unpacked, weights
from tensorstore_ckpt.format.checksums import crc32c
from tensorstore_ckpt.format.table import ROW

STATE = {"a": weights((30, 40)), "group": {"b": weights((20, 50), seed=1)}, "count": np.arange(3), "step": 4}


@pytest.fixture(params=[".tsckpt", ".zarr"])
def zarr_path(request, tmp_path):
    path = tmp_path / f"checkpoint{request.param}"
    tc.save(STATE, path, chunk_size=2000)
    return path


def test_a_missing_file_offers_close_matches(path):
    tc.save(STATE, path)
    with pytest.raises(tc.NotFoundError, match=f"does not exist. Did you mean '{path.name}'") as caught:
        tc.load(path.with_stem("chekpoint"))
    assert isinstance(caught.value, FileNotFoundError)


@pytest.mark.parametrize("codec", CODECS)
def test_a_damaged_chunk_is_named_and_spares_the_rest(path, codec):
    tc.save(STATE, path, codec=codec, chunk_size=2000)
    damage_chunk(path, "group/b", 1)
    with pytest.raises(tc.CorruptError, match=f"'group/b': .*{path.name}' is damaged: chunk 1 .*Restore it") as caught:
        tc.load(path)
    assert pickle.loads(pickle.dumps(caught.value)).tensor == "group/b"
    assert_same(tc.open(path)["group/b"][:10], STATE["group"]["b"][:10])
    assert_same(tc.load(path, prefix="a"), STATE["a"])
    damage_chunk(path, "a")
    report = tc.verify(path)
    assert (bool(report), [problem.tensor for problem in report.problems]) == (False, ["a", "group/b"])
    with pytest.raises(tc.CorruptError):
        tc.convert(path, path.with_name("copy.tsckpt"))
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("codec", ["auto", "none"])
@pytest.mark.slow
def test_flipped_bits_give_the_right_values_or_an_error(path, codec):
    tc.save(STATE, path, codec=codec, chunk_size=2000)
    files = [file for file in sorted((path, *path.rglob("*"))) if file.is_file()]
    chooser, refusals = random.Random(0), 0
    for file in chooser.choices(files, [file.stat().st_size for file in files], k=400):
        place = (file, chooser.randrange(file.stat().st_size), chooser.randrange(8))
        flip_bit(*place)
        try:
            assert_same(tc.load(path), STATE)
            tc.verify(path)
        except tc.CheckpointError:
            refusals += 1
        flip_bit(*place)
    assert refusals > 100


def test_a_file_cut_anywhere_is_called_so():
    data = tc.dumps(STATE)
    for length in (*range(60), *range(60, len(data) - 150, 53)):
        with pytest.raises(tc.CorruptError, match="is cut short"):
            tc.loads(data[:length])


def test_a_file_that_shrinks_while_it_is_open(tmp_path):
    tc.save(STATE, tmp_path / "x", codec="none")
    tensor = tc.open(tmp_path / "x")["a"]
    tensor[0]
    os.truncate(tmp_path / "x", 100)
    for read in (tensor.read, tensor.mmap):
        with pytest.raises(tc.CorruptError, match="'a'.*shrank"):
            read()


@pytest.mark.parametrize("key", ["a/c.0.0", "__tsckpt__/chunks.bin", MANIFEST])
def test_a_missing_object_is_never_a_fill_value(zarr_path, key):
    with unpacked(zarr_path) as folder:
        (folder / key).unlink()
    with pytest.raises(tc.CorruptError, match=f"{key}.* is missing"):
        tc.load(zarr_path)
    assert not tc.verify(zarr_path).ok


def test_a_directory_that_lost_our_folder_is_damaged_not_foreign(tmp_path):
    tc.save(STATE, tmp_path / "x.zarr")
    shutil.rmtree(tmp_path / "x.zarr/__tsckpt__")
    with pytest.raises(tc.CorruptError, match="manifest.json' is missing"):
        tc.open(tmp_path / "x.zarr")


@pytest.mark.parametrize("key", ["a/zarr.json", "group/zarr.json", "zarr.json"])
def test_verify_checks_what_only_stock_readers_need(zarr_path, key):
    with unpacked(zarr_path) as folder:
        (folder / key).unlink()
    assert_same(tc.load(zarr_path), STATE)
    (problem,) = tc.verify(zarr_path).problems
    assert f"'{key}' is missing" in problem.message


def test_verify_checks_shard_indexes_and_zip_records(tmp_path):
    for name in ("x.zarr", "x.tsckpt"):
        tc.save(STATE, tmp_path / name, chunk_size=2000)
    flip_bit(tmp_path / "x.zarr/a/c.0.0", (tmp_path / "x.zarr/a/c.0.0").stat().st_size - 9)
    flip_bit(tmp_path / "x.tsckpt", (tmp_path / "x.tsckpt").read_bytes().index(b'"shape"'))
    assert "'a/c.0.0' is damaged between or after" in tc.verify(tmp_path / "x.zarr").problems[0].message
    assert "'a/zarr.json' fails" in tc.verify(tmp_path / "x.tsckpt").problems[0].message


def test_verify_takes_another_writers_shards_and_levels(tmp_path):
    path, array = tmp_path / "x.zarr", weights((40, 60))
    tc.save({"w": array}, path, codec="gzip", rules=[tc.Rule("*", chunks=(20, 20))])
    table, old = path / "__tsckpt__/chunks.bin", (path / "w/c.0.0").read_bytes()
    rows = [list(row) for row in ROW.iter_unpack(table.read_bytes())]
    for key, slots in (("c.0.0", [0, 1, 3, 4]), ("c.0.1", [2, None, 5, None])):
        body = index = b""
        for row in (None if slot is None else rows[slot] for slot in slots):
            index += struct.pack("<QQ", len(body), row[1] + 4) if row else b"\xff" * 16
            if row:
                row[0], body = len(body), body + old[row[0] :][: row[1] + 4]
        (path / "w" / key).write_bytes(body + index + struct.pack("<I", crc32c(index)))
    table.write_bytes(b"".join(ROW.pack(*row) for row in rows))
    with editing_manifest(path) as manifest:
        manifest["table"]["pages"], manifest["layouts"][0]["shard"] = [crc32c(table.read_bytes())], [2, 2]
    for document in (path / "zarr.json", path / "w/zarr.json"):
        text = document.read_text().replace('"chunk_shape":[40,60]', '"chunk_shape":[40,40]')
        document.write_text(text.replace('"level":6', '"level":9'))
    assert_same(zarr.open_array(path / "w", mode="r")[...], array)
    assert tc.verify(path).ok


@pytest.mark.parametrize(
    "node",
    [
        *({"$int": text} for text in ("0x1f", "1F", " 1", "1_f", "")),
        *({"$complex": parts} for parts in ([1.0, True], [1, 2.0], [{"$complex": [1.0, 2.0]}, 0.0])),
        {"$float": "7f f0 00 00 00 00 00 00"},
        {"$scalar": ["int8", "FF"]},
        {"$path": {"$path": "a"}},
        2**53 + 1,
    ],
    ids=str,
)
def test_a_node_of_another_form_is_refused(zarr_path, node):
    with editing_manifest(zarr_path) as manifest:
        manifest["tree"]["step"] = node
    with pytest.raises(tc.CorruptError, match="its tree is invalid"):
        tc.load(zarr_path)


def test_a_named_tuple_may_have_any_label(zarr_path):
    with editing_manifest(zarr_path) as manifest:
        manifest["tree"]["step"] = {"$namedtuple": {"name": "a.b c", "items": [["n", 4]]}}
    assert tc.load(zarr_path)["step"].n == 4


def test_a_map_confirms_where_its_object_lies(tmp_path):
    tc.save({"a": weights(500), "b": weights(500, seed=1)}, tmp_path / "x", codec="none")
    data = (tmp_path / "x").read_bytes()
    at = data.index(b"chunks.bin") + len("chunks.bin") + 40
    (tmp_path / "x").write_bytes(data[:at] + data[at + 48 : at + 56] + data[at + 8 :])
    with pytest.raises(tc.CorruptError, match="'a'.*chunk table fails"):
        tc.load(tmp_path / "x", mmap=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2, "tensors": "anything"}, "format version 2.*Upgrade"),
        ({"features": ["holograms"]}, "holograms.*Upgrade"),
    ],
)
def test_a_newer_file_asks_for_an_upgrade(zarr_path, change, message):
    with editing_manifest(zarr_path) as manifest:
        manifest |= change
    with pytest.raises(tc.UnsupportedError, match=message):
        tc.open(zarr_path)


def test_unknown_optional_fields_are_ignored(zarr_path):
    with editing_manifest(zarr_path) as manifest:
        manifest["colour"] = manifest["layouts"][0]["colour"] = manifest["tensors"]["colour"] = ["red"]
    assert_same(tc.load(zarr_path), STATE)


@pytest.mark.parametrize("escape", ["../outside", "/etc", "a/../../outside", "a\\..\\b", "", "__tsckpt__", "a\n"])
def test_no_path_reaches_outside(zarr_path, escape):
    with editing_manifest(zarr_path) as manifest:
        manifest["arrays"]["path"][0] = escape
    with pytest.raises(tc.CorruptError, match="forbidden path"):
        tc.load(zarr_path)


@pytest.mark.parametrize(
    ("keys", "value"),
    [
        (("layouts", 0, "shape"), [2**40, 2**12]),
        (("layouts", 0, "shape"), [30, -1]),
        (("layouts", 0, "chunks"), [0, 40]),
        (("layouts", 0, "dtype"), "float64"),
        (("layouts", 0, "dtype"), "object"),
        (("layouts", 0, "codec"), "gzip"),
        (("arrays", "row", 0), 10**6),
        (("arrays", "layout", 0), 99),
        (("tensors", "array"), []),
        (("tensors", "name", 0), {"$str": "?"}),
        (("kinds", 0, "encoding"), {"type": "coo", "shape": [3], "coalesced": True}),
        (("table", "pages"), []),
        (("tree", "a"), {"$tensor": 99}),
        (("tree", "step"), {"$pickle": "gA=="}),
        (("tree", "step"), {"$dict": [[[], 1]]}),
    ],
)
def test_an_invalid_manifest_with_a_valid_checksum(zarr_path, keys, value):
    with editing_manifest(zarr_path) as node:
        for key in keys[:-1]:
            node = node[key]
        node[keys[-1]] = value
    with pytest.raises(tc.CorruptError):
        tc.load(zarr_path)
    assert not tc.verify(zarr_path).ok


def test_verify_recomputes_the_id(zarr_path):
    with editing_manifest(zarr_path) as manifest:
        manifest["id"] = "0" * 32
    assert "its id is not the hash" in tc.verify(zarr_path).problems[0].message


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer.*git lfs pull"),
        (b"\n<!DOCTYPE html><title>404</title>", "web page"),
        (pickle.dumps([1, 2, 3]), "a pickle"),
        (b"Dear diary, today I trained.", "not a checkpoint"),
    ],
)
def test_a_foreign_file_is_named_as_what_it_is(tmp_path, content, message):
    (tmp_path / "x.tsckpt").write_bytes(content)
    with pytest.raises(tc.UnsupportedError, match="x.tsckpt' is .*" + message):
        tc.open(tmp_path / "x.tsckpt")


def test_other_things_that_are_not_checkpoints(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(tc.UnsupportedError, match="not a regular file"):
        tc.open(tmp_path / "pipe")
    with pytest.raises(tc.UnsupportedError, match="folder with no checkpoint"):
        tc.open(tmp_path)
    with pytest.raises(tc.UnsupportedError, match="ftp:// address") as caught:
        tc.open("ftp://user:secret@127.0.0.1/x")
    assert "secret" not in str(caught.value)
    with pytest.raises(tc.UsageError, match="from a dict"):
        tc.load({})
