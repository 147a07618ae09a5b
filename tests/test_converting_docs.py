"""The examples in the guide to converting run as written."""

import re

import numpy as np

import tensorstore_ckpt as tc
from support import ROOT

GUIDE = (ROOT / "docs/converting.md").read_text()


def _examples(language):
    return re.findall(rf"```{language}\n(.*?)```", GUIDE, re.DOTALL)


def test_the_python_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(_examples("python")), {})
    assert tc.diff("adam.onnx", "adam.tsckpt").equal


def test_the_json_example():
    state = tc.load(_examples("json")[0].encode())
    assert (state["w"].tolist(), bool(np.isnan(state["b"])), state["step"]) == ([0.5, -1.0], True, 7)
