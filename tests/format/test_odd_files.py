"""Inputs with valid checksums that once got past a check, or raised something other than a CheckpointError."""

import subprocess
import types
import zipfile

import numpy as np
import pytest

import tensorstore_ckpt as tc
from support import MANIFEST, assert_same, program, unpacked, weights
from tools.trust.forging import Forge, text_of

TENSOR = {"$tensor": 0}
HUGE = {"$int": "f" * 4000}


def forged(**fields):
    forge = Forge(tc.dumps({"w": np.arange(3)}))
    return forge.with_manifest(text_of(forge.document() | fields))


@pytest.mark.parametrize(
    "tree",
    [
        [TENSOR, {"$complex": [HUGE, 1.0]}],
        {"$namedtuple": {"name": "Pair", "items": [["a", TENSOR], ["ª", 1]]}},
        {"$tensor": False},
        {"$dict": ["ab", ["w", TENSOR]]},
    ],
    ids=["huge real part", "fields that Python reads alike", "false for 0", "a string for a pair"],
)
def test_a_tree_that_is_refused(tree):
    with pytest.raises(tc.CheckpointError):
        tc.loads(forged(tree=tree))


def test_a_key_too_large_for_a_name():
    with pytest.raises(tc.CheckpointError, match="too large an integer"):
        tc.loads(forged(tree={"$dict": [[HUGE, TENSOR]]}), select="*")


@pytest.mark.parametrize("key", ["__class__", "__dict__", "__reduce_ex__", 1])
def test_a_namespace_with_any_key(key):
    state = types.SimpleNamespace(w=np.arange(3))
    vars(state)[key] = 7
    assert_same(vars(tc.loads(tc.dumps(state))), vars(state))


def test_a_line_feed_after_an_id():
    with pytest.raises(tc.CorruptError, match="line feed"):
        tc.open(forged(id="0" * 32 + "\n"))


def test_a_map_does_not_run_past_a_short_entry(tmp_path):
    tc.save({"b": weights(999), "z": np.arange(200, dtype=np.uint8)}, tmp_path / "x", codec="none")
    with unpacked(tmp_path / "x") as folder:
        (folder / "z/c.0").write_bytes(bytes(range(100)))
    with pytest.raises(tc.CorruptError, match="'z'"):
        tc.load(tmp_path / "x", mmap=True)


def test_verify_does_not_inflate_an_entry_of_a_stronger_method(tmp_path):
    tc.save(weights(99), tmp_path / "x")
    with zipfile.ZipFile(tmp_path / "x", "a") as archive:
        archive.writestr("bomb", bytes(1000), zipfile.ZIP_BZIP2)
    assert "'bomb' fails" in tc.verify(tmp_path / "x").problems[0].message


def test_a_real_manifest_is_not_taken_for_a_bomb(tmp_path):
    tc.save({"log": [f"step {step} took a second" for step in range(200_000)]}, tmp_path / "x.zarr")
    with zipfile.ZipFile(tmp_path / "x.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(tmp_path / "x.zarr" / MANIFEST, MANIFEST)
        assert archive.getinfo(MANIFEST).file_size > 4 << 20
    assert len(tc.load(tmp_path / "x.zip")["log"]) == 200_000


def test_hdf5_behind_a_large_user_block(tmp_path):
    state = {"w": weights(1000)}
    tc.save(state, tmp_path / "x.h5", chunk_size=1000)
    (tmp_path / "block").write_bytes(b"x" * (3 << 20))
    subprocess.run([program("h5jam"), "-i", "x.h5", "-u", "block", "-o", "jammed.h5"], cwd=tmp_path, check=True)
    assert_same(tc.load(tmp_path / "jammed.h5"), state)


@pytest.mark.parametrize(("field", "bit"), [(8, 1), (10, 16)], ids=["encrypted", "method"])
def test_a_flipped_bit_in_the_zip_directory_is_damage_to_one_tensor(tmp_path, field, bit):
    tc.save({"a": np.arange(3), "b": np.arange(4)}, tmp_path / "x")
    with zipfile.ZipFile(tmp_path / "x", "a") as archive:
        archive.comment = b"no locator"
    data = bytearray((tmp_path / "x").read_bytes())
    data[data.rindex(b"PK\x01\x02", 0, data.rindex(b"b/c.0")) + field] ^= bit
    assert [problem.tensor for problem in tc.verify(data).problems] == ["b"]
    with pytest.warns(tc.CheckpointWarning, match="headers of its entry 'b/c.0' disagree"):
        tc.convert(data, tmp_path / "copy", skip_damaged=True)
    assert_same(tc.load(tmp_path / "copy"), {"a": np.arange(3)})
