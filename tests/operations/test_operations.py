"""`convert` and `diff`."""

import math

import ml_dtypes
import numpy as np
import pytest

import tensorstore_ckpt as tc
from support import CODECS, SUFFIXES, assert_same, weights

STATE = {"model": {"w": weights((90, 70)), "b": weights(70)}, "step": 3}


def test_convert_keeps_the_id_across_containers_and_codecs(tmp_path):
    source = tc.dumps(STATE, {"run": "a"}, rules=[tc.Rule("*w", chunks=(40, 9))], chunk_size=100)
    wanted = tc.open(source).id
    for codec in CODECS:
        for suffix in SUFFIXES.values():
            target = tmp_path / f"{codec}{suffix}"
            assert tc.convert(source, target, codec=codec).id == wanted
            source = target
    assert_same(tc.load(source), STATE)
    assert tc.open(source).metadata == {"run": "a"}


def test_convert_picks_and_rechunks(path):
    source = tc.dumps(STATE, {"run": "a"}, chunk_size=999)
    tc.convert(source, path, prefix="model", select="w", metadata={}, rules=[tc.Rule("w", chunks=(None, 8))])
    assert_same(tc.load(path), {"w": STATE["model"]["w"]})
    assert (tc.open(path)["w"].chunks, tc.open(path).metadata) == ((90, 8), {})


def test_diff_names_everything_that_differs():
    changed = STATE["model"]["w"].copy()
    changed[:9] = 0
    other = {"model": {"w": changed, "b": STATE["model"]["b"].astype("f2")}, "step": 3.0, "new": np.ones(1)}
    report = tc.diff(tc.dumps(STATE | {"old": np.ones(1)}, {"k": 1}), tc.dumps(other, chunk_size=500))
    assert (report.added, report.removed, report.values, report.metadata) == (("new",), ("old",), ("step",), ("k",))
    assert [tuple(vars(change).values()) for change in report.changed] == [
        ("model/w", "float32 [90, 70]", "float32 [90, 70]", 0.1, float(np.abs(STATE["model"]["w"][:9]).max()), 0),
        ("model/b", "float32 [70]", "float16 [70]", None, None, 0),
    ]
    assert not report.equal


@pytest.mark.parametrize(
    ("dtype", "old", "new", "difference"),
    [
        ("f4", 0.0, -0.0, 0),
        ("f8", 1, math.inf, math.inf),
        ("i8", -(2**62), 2**62 + 2**61, 2**63 + 2**61),
        ("u8", 2**63 + 1, 2**63, 1),
        ("u1", 1, 255, 254),
        ("?", 0, 1, 1),
        ("c16", 0, 3 + 4j, 5),
        ("c8", complex(math.inf, 0), complex(math.inf, 4), 4),
        (ml_dtypes.int4, -8, 7, 15),
    ],
)
def test_diff_goes_by_bits(dtype, old, new, difference):
    (change,) = tc.diff([np.array([old, 0], dtype)], [np.array([new, 0], dtype)]).changed
    assert (change.changed_fraction, change.max_difference) == (0.5, difference)


def test_a_nan_equals_itself():
    state = {"x": np.array([math.nan]), "loss": math.nan}
    assert tc.diff(state, tc.dumps(state, {"ignored": True})).equal
    assert math.isnan(tc.diff(state, state | {"x": np.ones(1)}).changed[0].max_difference)


def test_diff_reads_only_chunks_whose_digests_differ(path, bytes_read):
    array = weights((1000, 1000))
    tc.save({"x": array}, path, chunk_size=40_000)
    array[500, 500] += 1
    other = tc.dumps({"x": array}, chunk_size=40_000, codec="none")
    bytes_read.clear()
    assert tc.diff(path, other).changed[0].changed_fraction == 1e-6
    assert sum(bytes_read) < 60_000


def test_convert_never_replaces_a_file_that_its_source_needs(tmp_path):
    tc.save(STATE, tmp_path / "base")
    tc.convert(tmp_path / "base", tmp_path / "delta", base=tmp_path / "base")
    with pytest.raises(tc.UsageError, match="it is a base"):
        tc.convert(tmp_path / "delta", tmp_path / "base", select="*w")
    with tc.CheckpointManager(tmp_path / "run") as run:
        run.save(1, STATE)
    with pytest.raises(tc.UsageError, match="other steps of its run"):
        tc.convert(run.path(1), run.path(1), chunk_size=999)
    assert tc.convert(run.path(1), run.path(1), codec="none").id == tc.open(tmp_path / "delta").id


def test_a_diff_is_neither_true_nor_false():
    with pytest.raises(tc.UsageError, match=r"\.equal"):
        bool(tc.diff(STATE, STATE))


def test_an_error_that_a_user_makes_has_its_message():
    assert (str(tc.StorageError("full")), str(tc.StorageError(28, "full"))) == ("full", "full")
