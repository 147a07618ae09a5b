"""A delta finds a base of any name, or its save says that it will not."""

import os

import numpy as np
import pytest

import tensorstore_ckpt as tc
from support import assert_same, weights
from tensorstore_ckpt.sharded.collective import save_sharded
from tensorstore_ckpt.sharded.group import Group

OLD = {"w": weights(5000)}
NEW = {"w": OLD["w"] + np.float32(1e-6)}
NEEDS_BASE = "does not record where its base .* will need base="
UNRECORDED = ["a\\b.tsckpt", "a\\b/c.tsckpt", os.fsdecode(b"caf\xe9.tsckpt")]


def saved_base(folder, name):
    (folder / name).parent.mkdir(exist_ok=True)
    tc.save(OLD, folder / name)
    return folder / name


@pytest.mark.parametrize("name", ["c:b", "s3:/b", "~", " a ", "a\nb\n", "%41#?*", "é𝄞", "-", "...", "a" * 255])
def test_odd_names_are_found(path, name):
    assert tc.save(NEW, path, base=saved_base(path.parent, name)).residual_bytes
    assert_same(tc.load(path), NEW)


@pytest.mark.parametrize("name", UNRECORDED, ids=ascii)
def test_a_name_that_the_format_cannot_record(path, name):
    base = saved_base(path.parent, name)
    with pytest.warns(tc.CheckpointWarning, match=NEEDS_BASE):
        tc.save(NEW, path, base=base)
    assert_same(tc.load(path, base=base), NEW)


def test_an_odd_folder_that_holds_both_is_no_part_of_the_hint(tmp_path):
    base = saved_base(tmp_path, os.fsdecode(b"a\\\xff/base"))
    tc.save(NEW, base.with_name("delta"), base=base)
    assert_same(tc.load(base.with_name("delta")), NEW)


def test_every_way_to_save_says_so(tmp_path):
    base = saved_base(tmp_path, UNRECORDED[0])
    with pytest.warns(tc.CheckpointWarning, match=NEEDS_BASE), tc.Writer(tmp_path / "writer", base=base) as writer:
        writer.add("w", NEW["w"])
    with pytest.warns(tc.CheckpointWarning, match=NEEDS_BASE):
        tc.convert(tc.dumps(NEW), tmp_path / "converted", base=base)
    with pytest.warns(tc.CheckpointWarning, match=NEEDS_BASE):
        tc.save_async(NEW, tmp_path / "async", base=base).result()
    with pytest.warns(tc.CheckpointWarning, match=NEEDS_BASE), tc.CheckpointManager(tmp_path / "run", base=base) as run:
        run.save(1, NEW)
    (complaint,) = save_sharded(NEW, tmp_path / "sharded", Group(), base=base)[1]
    assert "will need base=" in complaint
    assert_same(tc.load(tmp_path / "sharded", base=base), NEW)


def test_a_delta_with_no_path_of_its_own(tmp_path):
    base = saved_base(tmp_path, "base")
    with pytest.warns(tc.CheckpointWarning, match=NEEDS_BASE), open(tmp_path / "delta", "wb") as file:
        tc.save(NEW, file, base=base)
    assert_same(tc.load(tmp_path / "delta", base=base), NEW)


def test_in_a_bucket(s3, tmp_path):
    tc.save(OLD, f"{s3.url}/a\\b")
    tc.save(NEW, f"{s3.url}/delta", base=f"{s3.url}/a\\b")
    assert_same(tc.load(f"{s3.url}/delta"), NEW)
    with pytest.warns(tc.CheckpointWarning, match=NEEDS_BASE):
        tc.save(NEW, f"{s3.url}/delta", base=saved_base(tmp_path, "base"))
