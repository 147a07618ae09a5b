"""`Writer`, with every container."""

import contextlib
import gc
import os

import numpy as np
import pytest

import tensorstore_ckpt as tc
from support import assert_same, run_python, weights


@pytest.mark.parametrize("codec", ["auto", "none"])
@pytest.mark.parametrize("length", [10, 400_000, 2_200_000])
def test_the_caller_may_reuse_its_buffer(path, codec, length):
    buffer = np.empty(length, np.float32)
    with tc.Writer(path, codec=codec) as writer:
        for number in range(3):
            buffer[...] = number
            writer.add(f"layer/{number}", buffer)
        buffer[...] = -1
    state = {f"layer/{number}": np.full(length, number, np.float32) for number in range(3)}
    assert_same(tc.load(path), state)
    assert writer.report.id == tc.open(tc.dumps(state)).id


def test_subtrees_plain_values_and_ties(path):
    array = weights(500)
    with tc.Writer(path, {"run": 1}) as writer:
        writer.add("model", {"embed": array})
        writer.add("step", 7)
        writer.tie("head", "model/embed")
        writer.add("last", tc.open(tc.dumps(array))[""])
    loaded = tc.load(path)
    assert_same(loaded, {"model": {"embed": array}, "step": 7, "head": array, "last": array})
    assert loaded["head"] is loaded["model"]["embed"]
    assert (tc.verify(path).ok, tc.open(path).metadata) == (True, {"run": 1})


def test_a_refused_value_leaves_the_writer_usable(path):
    with tc.Writer(path) as writer:
        writer.add("a", {"b": np.ones(2)})
        with pytest.raises(tc.UsageError, match="added already"):
            writer.add("a", np.ones(2))
        with pytest.raises(tc.UsageError, match="would both be named 'a/b'"):
            writer.add("a/b", np.ones(2))
        with pytest.raises(tc.UnsupportedError, match=r"state\['c'\]\[1\]"):
            writer.add("c", [np.ones(2), object()])
        with pytest.raises(tc.NotFoundError, match="Did you mean 'a/b'"):
            writer.tie("d", "a/bb")
        writer.add("c", np.zeros(2))
    assert_same(tc.load(path), {"a": {"b": np.ones(2)}, "c": np.zeros(2)})


def _interrupted(writer):
    with pytest.raises(KeyboardInterrupt), writer:
        raise KeyboardInterrupt


@pytest.mark.parametrize("ending", [_interrupted, tc.Writer.abort, None])
@pytest.mark.slow
def test_only_a_clean_exit_commits(path, ending):
    tc.save({"old": 1}, path)
    writer = tc.Writer(path)
    writer.add("x", weights(3_000_000))
    assert tc.load(path) == {"old": 1}
    with contextlib.nullcontext(ending(writer)) if ending else pytest.warns(tc.CheckpointWarning, match="never closed"):
        del writer
        gc.collect()
    assert (tc.load(path), os.listdir(path.parent)) == ({"old": 1}, [path.name])


def test_a_swallowed_failure_cannot_be_committed(path):
    def failing(done, total):
        raise RuntimeError("the callback failed")

    writer = tc.Writer(path, progress=failing)
    with pytest.raises(RuntimeError, match="callback"):
        writer.add("x", weights(3_000_000))
    with pytest.raises(tc.UsageError, match="committed nothing"):
        writer.close()
    assert os.listdir(path.parent) == []


@pytest.mark.slow
def test_a_forked_child_leaves_the_write_alone(path):
    code = """
        import os, sys, numpy as np, tensorstore_ckpt as tc
        with tc.Writer(sys.argv[1]) as writer:
            writer.add("a", np.arange(3))
            if os.fork() == 0:
                sys.exit()
            os.wait()
            writer.add("b", np.arange(4))
    """
    run_python(code, path)
    assert_same(tc.load(path), {"a": np.arange(3), "b": np.arange(4)})
    assert tc.verify(path).ok
