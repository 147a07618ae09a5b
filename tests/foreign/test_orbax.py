"""Orbax checkpoints as sources, against Orbax's own restore."""

import json
import pickle
import shutil
import sys
import warnings

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import tensorstore_ckpt as tc
from support import assert_same, random_bits, run_python, weights
from tensorstore_ckpt.foreign import orbax_arrays

LAYOUTS = {
    f"{store}, zarr {version}": {"use_ocdbt": store == "ocdbt", "use_zarr3": version == 3}
    for store in ("ocdbt", "folders")
    for version in (2, 3)
}
PARAMS = {"b": np.zeros(5, "f4"), "w": weights((120, 90))}


def save(path, state, chunk_bytes=None, handler=None, **options):
    arguments = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=chunk_bytes), state) if chunk_bytes else None
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**handler or {})) as checkpointer:
        checkpointer.save(path, ocp.args.PyTreeSave(state, arguments), **options)
    return path


def restore(path):
    with ocp.PyTreeCheckpointer() as checkpointer, warnings.catch_warnings(action="ignore"):
        state = checkpointer.restore(path)
    return jax.tree.map(lambda leaf: np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf, state)


@pytest.fixture(params=LAYOUTS)
def layout(request):
    return LAYOUTS[request.param]


@pytest.fixture(params=["through tensorstore", "in place"])
def decoding(request, monkeypatch):
    if request.param == "in place":
        monkeypatch.setattr(orbax_arrays, "_LARGE_CHUNK_BYTES", 100)
        monkeypatch.setattr(orbax_arrays, "_STEP_BYTES", 5000)
    return request.param


def test_a_training_state(tmp_path, layout):
    narrow = (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn, ml_dtypes.int4, "f2", "c8", "?")
    state = {
        "params": PARAMS | {"a.b": {"c/d": np.arange(3)}},
        "adam": optax.adam(1e-3).init({"w": jnp.ones((2, 3))}),
        "types": [jnp.asarray(weights((3, 4)) * 100).astype(dtype) for dtype in narrow],
        "plain": (3, 0.5, True, "text", None, {}, [], np.float32(2)),
        "by number": {1: random_bits("f8", 4)},
    }
    path = save(tmp_path / "x", state, handler=layout, custom_metadata={"run": "a"})
    expected = restore(path)
    assert_same(tc.load(path), expected)
    tc.convert(path, tmp_path / "x.tsckpt")
    assert_same(tc.load(tmp_path / "x.tsckpt"), expected)
    with tc.open(path) as checkpoint, pickle.loads(pickle.dumps(checkpoint)) as copy:
        assert (checkpoint.metadata, checkpoint["params/w"].shape) == ({"run": "a"}, (120, 90))
        assert_same(copy["params/w"][[3, 100], ::-9], PARAMS["w"][[3, 100], ::-9])


@pytest.mark.parametrize("chunk_bytes", [None, 6000])
def test_chunks(tmp_path, layout, decoding, chunk_bytes, monkeypatch):
    path = save(tmp_path / "x", PARAMS, chunk_bytes, layout)
    with tc.open(path) as checkpoint:
        if decoding == "in place":
            monkeypatch.setattr(checkpoint._source.named("w").dense(), "_usual", None)
        assert_same(checkpoint["w"][50:70, 40:50], PARAMS["w"][50:70, 40:50])
        tc.convert(checkpoint, tmp_path / "x.tsckpt", chunk_size=1000)
    assert_same(tc.load(tmp_path / "x.tsckpt"), PARAMS)


def test_a_template_and_a_random_key(tmp_path):
    state = {"adam": optax.adam(1e-3).init({"w": jnp.ones(3)}), "key": jax.random.key(7)}
    tc.convert(save(tmp_path / "x", state), tmp_path / "x.tsckpt")
    for source in (tmp_path / "x", tmp_path / "x.tsckpt"):
        assert tc.load(source, "jax")["key"] == state["key"]
        assert_same(tc.load(source)["key"], np.array([0, 7], "u4"))
    like = {"adam": state["adam"][:1]}
    assert type(tc.load(tmp_path / "x", prefix="adam/0", like=like["adam"][0])) is optax.ScaleByAdamState


def test_a_manager_s_folder_and_its_steps(tmp_path):
    options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["loss"])
    with ocp.CheckpointManager(tmp_path / "run", options=options, metadata={"a": 1}) as manager:
        for step in (9, 10):
            items = ocp.args.Composite(state=ocp.args.StandardSave(PARAMS), data=ocp.args.JsonSave({"seen": step}))
            manager.save(step, args=items, metrics={"loss": step / 2})
    shutil.copytree(tmp_path / "run/9", tmp_path / "run/11.orbax-checkpoint-tmp")
    assert_same(tc.load(tmp_path / "run/9"), {"data": {"seen": 9}, "state": PARAMS})
    assert_same(tc.load(tmp_path / "run/9/state"), PARAMS)
    tc.convert(tmp_path / "run", tmp_path / "x.tsckpt")
    assert tc.load(tmp_path / "x.tsckpt")["data"] == {"seen": 10}
    assert tc.open(tmp_path / "x.tsckpt").metadata == {"metrics": {"loss": 5.0}}
    with pytest.raises(tc.NotFoundError, match="has not finished"):
        tc.open(tmp_path / "run/11.orbax-checkpoint-tmp")

    (tmp_path / "run/9/data/metadata").rename(tmp_path / "run/9/data/iterator.bin")
    shutil.rmtree(tmp_path / "run/9/metrics")
    with pytest.warns(tc.CheckpointWarning, match=r"without 'metrics' \(an item whose folder is gone.*'data' \(neit"):
        assert_same(tc.load(tmp_path / "run/9"), {"state": PARAMS})


def test_stats_reads_every_step_of_a_manager(tmp_path, tsckpt):
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        for step, value in ((9, np.nan), (10, np.nan), (11, 1.0)):
            manager.save(step, args=ocp.args.StandardSave({"w": np.full(2, value)}))
    assert "NaN first appears at step 9." in tsckpt("stats", tmp_path / "run")


def test_a_manager_s_unnamed_item_and_the_newer_interface(tmp_path):
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        manager.save(0, args=ocp.args.StandardSave(PARAMS))
    assert_same(tc.load(tmp_path / "run/0"), PARAMS)
    from orbax.checkpoint import v1

    v1.save_checkpointables(tmp_path / "new", {"state": PARAMS, "config": {"depth": 2, "name": "a"}})
    tc.convert(tmp_path / "new", tmp_path / "x.tsckpt")
    assert_same(tc.load(tmp_path / "x.tsckpt"), {"config": {"depth": 2, "name": "a"}, "state": PARAMS})


def test_a_lost_or_cut_file_never_gives_other_values(tmp_path, layout, decoding):
    state = PARAMS | {"name": "a", "step": 3}
    path, refused = save(tmp_path / "x", state, handler=layout), 0
    for file in [file for file in path.rglob("*") if file.is_file()]:
        data = file.read_bytes()
        for kept in (None, 0, len(data) // 2, len(data) - 1):
            file.unlink() if kept is None else file.write_bytes(data[:kept])
            try:
                assert_same(tc.load(path), dict(sorted(state.items())))
            except tc.CorruptError:
                refused += 1
        file.write_bytes(data)
    assert refused >= 20


def _edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def test_a_missing_chunk_of_an_early_orbax_is_zeros_with_a_warning(tmp_path, decoding):
    path = save(tmp_path / "x", PARAMS, handler={"use_ocdbt": False})
    _edit(path / "_METADATA", '"store_array_data_equal_to_fill_value": true, ', "")
    (path / "w/0.0").unlink()
    with pytest.warns(tc.CheckpointWarning, match="lacks a chunk of 'w'"):
        assert_same(tc.load(path), restore(path))


@pytest.mark.parametrize(
    ("file", "old", "new", "reason"),
    [
        ("b/.zarray", '"zstd"', '"later"', "a type or a codec"),
        ("b/.zarray", '"<f4"', '"float7"', "a type or a codec"),
        ("_METADATA", '"np.ndarray", "skip_deserialize": false}}, ', '"Mine"}}, ', "the type Mine"),
        ("_METADATA", '"skip_deserialize": false}}, ', '"skip_deserialize": true}}, ', "an early Orbax"),
    ],
)
def test_one_odd_leaf_is_named(tmp_path, file, old, new, reason):
    path = save(tmp_path / "x", PARAMS, handler={"use_ocdbt": False})
    _edit(path / file, old, new)
    with pytest.warns(tc.CheckpointWarning, match=rf"without 'b' \(.*{reason}"):
        assert_same(tc.load(path), {"w": PARAMS["w"]})


def test_refusals(tmp_path, monkeypatch):
    path = save(tmp_path / "x", PARAMS, handler={"use_ocdbt": False})
    with tc.open(path) as checkpoint:
        save(path, {"w": -PARAMS["w"]}, handler={"use_ocdbt": False}, force=True)
        with pytest.raises(tc.ReplacedError):
            checkpoint["w"][0]
    with pytest.raises(tc.UsageError, match="is closed"):
        checkpoint["w"][0]
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "tensorstore", None)
        with pytest.raises(tc.UnsupportedError, match="`pip install tensorstore`"):
            tc.open(path)
    _edit(path / "_METADATA", '"key": "w"', '"key": "../x/w"')
    with pytest.raises(tc.CorruptError, match="outside its folder"):
        tc.open(path)
    (path / "_METADATA").rename(path / "checkpoint")
    with pytest.raises(tc.UnsupportedError, match="so early"):
        tc.open(path)


def test_no_jax_is_imported_and_a_forked_child_is_refused(tmp_path):
    path = save(tmp_path / "x", {"w": jnp.ones(3, jnp.bfloat16), "key": jax.random.key(0)})
    code = """
        import json, os, sys, tensorstore_ckpt as tc
        tc.convert(sys.argv[1], sys.argv[1] + ".tsckpt")
        checkpoint = tc.open(sys.argv[1])
        print(json.dumps([len(tc.load(sys.argv[1])), sorted({"jax", "orbax"} & set(sys.modules))]), flush=True)
        if not os.fork():
            try:
                checkpoint["w"][0]
            except tc.UsageError:
                os._exit(7)
        sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert json.loads(run_python(code, path, status=7)) == [2, []]
