"""A torch whose restricted loader can be got round. Only its version number is old here."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.torch_version import TorchVersion

import tensorstore_ckpt as tc
from support import assert_same
from tensorstore_ckpt.foreign import torch_pickle

STATE = {"w": torch.ones(3), "step": 1}
WRITERS = {
    "archive": torch.save,
    "legacy": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "distributed": lambda state, path: dcp.save(state, checkpoint_id=path, no_dist=True),
}


@pytest.fixture
def torch_is(monkeypatch):
    torch_pickle._warn_of_old_torch.cache_clear()
    return lambda version: monkeypatch.setattr(torch, "__version__", TorchVersion(version))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("kind", WRITERS)
def test_reading_a_pickle_warns_before_2_10(tmp_path, torch_is, kind):
    WRITERS[kind](STATE, path := tmp_path / "a")
    torch_is("2.10.0+cpu")
    assert_same(tc.load(path), STATE)
    torch_is("2.5.1")
    with pytest.raises(tc.UnsupportedError, match="2.10 to be read safely"):
        tc.load(path)
    torch_is("2.9.1+cu128")
    for _ in range(2):  # Warnings are errors here.
        with pytest.raises(tc.CheckpointWarning):
            tc.load(path)
    with pytest.warns(tc.CheckpointWarning, match=r"torch 2\.9\.1.*CVE-2026-24747") as caught:
        assert_same(tc.load(path), STATE)
    assert len(caught) == 1


def test_writing_a_pickle_does_not_warn(tmp_path, torch_is):
    torch_is("2.9.1")
    assert tc.convert(tc.dumps(STATE), tmp_path / "a.pt").tensors == 1
