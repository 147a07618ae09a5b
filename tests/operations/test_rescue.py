"""`convert` rescues the whole tensors of a damaged checkpoint, and leaves its source alone."""

import os

import numpy as np
import pytest

import tensorstore_ckpt as tc
from support import assert_same, damage_chunk, weights

TIED = weights(300, seed=3)
STATE = {"a[0]": weights(900), "only": {"b": weights(800, seed=1)}, "list": [TIED, np.arange(3)], "tie": TIED, "n": 4}


def test_exactly_the_damaged_tensors_are_left_out(path, tmp_path):
    tc.save(STATE, path, {"note": "kept"}, chunk_size=1000)
    for name in ("only/b", "tie"):
        damage_chunk(path, name, 1)
    with pytest.warns(tc.CheckpointWarning, match=r"damaged tensors \['only/b', 'list/0', 'tie'\].*checksum") as caught:
        report = tc.convert(path, tmp_path / "copy", skip_damaged=True)
    assert (report.tensors, caught[0].filename) == (2, __file__)
    assert_same(tc.load(tmp_path / "copy"), {"a[0]": STATE["a[0]"], "only": {}, "list": [None, np.arange(3)], "n": 4})
    assert tc.open(tmp_path / "copy").metadata == {"note": "kept"}
    assert tc.verify(tmp_path / "copy").ok


def test_a_part_is_warned_of_under_its_own_names_only(path, tmp_path):
    tc.save(STATE, path)
    damage_chunk(path, "only/b")
    tc.convert(path, tmp_path / "copy", prefix="list", skip_damaged=True)
    assert_same(tc.load(tmp_path / "copy"), STATE["list"])
    with pytest.warns(tc.CheckpointWarning, match="no tensor at all"), pytest.warns(match=r"tensors \['b'\]"):
        tc.convert(path, tmp_path / "copy", prefix="only", skip_damaged=True)
    with pytest.raises(tc.CorruptError, match="Nothing can be rescued"):
        tc.convert(path, tmp_path / "copy", prefix="only/b", skip_damaged=True)


def test_damage_in_a_base_costs_only_the_tensors_that_need_it(path, tmp_path):
    old = {"same": weights(900), "moved": weights(900, seed=1), "spared": weights(900, seed=2)}
    tc.save(old, path)
    tc.save(old | {"moved": np.nextafter(old["moved"], 1)}, tmp_path / "delta", base=path)
    for name in ("same", "moved"):
        damage_chunk(path, name)
    with pytest.warns(tc.CheckpointWarning, match=r"\['same', 'moved'\]"):
        tc.convert(tmp_path / "delta", tmp_path / "copy.npz", skip_damaged=True)
    assert_same(dict(tc.load(tmp_path / "copy.npz")), {"spared": old["spared"]})
    with pytest.raises(tc.UsageError, match="only trace"):
        tc.convert(tmp_path / "delta", path, skip_damaged=True)


def test_the_source_is_never_replaced(path):
    tc.save(STATE, path)
    damage_chunk(path, "tie")
    link = path.with_stem("link")
    link.symlink_to(path)
    files = {file: file.read_bytes() for file in (path, *path.rglob("*")) if file.is_file()}
    for target in (path, link, path.parent, path / "a/c.0"):
        with pytest.raises(tc.UsageError, match="only trace.*Choose another name"):
            tc.convert(path, target, skip_damaged=True)
    assert {file: file.read_bytes() for file in (path, *path.rglob("*")) if file.is_file()} == files


def test_where_warnings_are_errors_nothing_is_written(path):
    tc.save(STATE, path)
    damage_chunk(path, "tie")
    with pytest.raises(tc.CheckpointWarning):
        tc.convert(path, path.with_stem("copy"), skip_damaged=True)
    assert os.listdir(path.parent) == [path.name]


def test_in_a_bucket_with_options(s3, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    options, (base, delta) = {"storage_options": s3.options}, (f"{s3.url}/{name}" for name in ("base.zarr", "delta"))
    tc.convert(tc.dumps(STATE), base, **options)
    tc.convert(base, delta, base=base, **options)
    tc.convert(delta, f"{s3.url}/x.msgpack", select="only/*", **options)
    assert_same(tc.load(f"{s3.url}/x.msgpack", **options)["only"], STATE["only"])
    for target in (delta, base, f"{base}/tie/c.0"):
        with pytest.raises(tc.UsageError, match="only trace"):
            tc.convert(delta, target, skip_damaged=True, **options)
    with pytest.raises(tc.UsageError, match="it is a base"):
        tc.convert(delta, f"{base}/", **options)
    tc.convert(delta, delta, **options)
    assert tc.open(delta, **options)._source.depth() == 0


@pytest.mark.filterwarnings("default::tensorstore_ckpt.CheckpointWarning")
def test_the_command(tmp_path, tsckpt):
    source, copy = tmp_path / "source", tmp_path / "copy"
    tc.save(STATE, source)
    damage_chunk(source, "a[0]")
    tsckpt("convert", source, copy, status=1)
    assert "warning: The copy of" in tsckpt("convert", source, copy, "--skip-damaged")
    assert list(tc.open(copy)) == ["only/b", "list/0", "list/1", "tie"]
    tsckpt("convert", source, source, "--skip-damaged", status=2)
