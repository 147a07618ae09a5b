"""ZeRO checkpoints that DeepSpeed wrote on three ranks, against what its own script makes of them."""

import os
import shutil

import pytest
import torch

import tensorstore_ckpt as tc
from support import run_python
from tools.deepspeed_job import PACKAGES, Setup, train
from tools.gloo_ranks import on_ranks

SETUPS = [
    Setup("stage-1", 1),
    Setup("stage-2", 2, bf16=True, zero={"round_robin_gradients": True}),
    Setup("stage-3", 3, bf16=True, zero={"sub_group_size": 20}),
    Setup("stage-3-no-frozen", 3, saves_frozen=False),
]
FROZEN = {"3.weight", "3.bias"}
# Of the module that has a second name. Stage 3 does not record whose its parameters are.
BUFFERS, PARAMETERS = ("running_mean", "running_var", "num_batches_tracked"), ("weight", "bias")

pytestmark = pytest.mark.filterwarnings("ignore:.*has no values for '4.again.weight', '4.again.bias', which")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    if not PACKAGES.exists() and not os.environ.get("CI"):
        pytest.skip("needs DeepSpeed, which `make test` installs")
    folder = tmp_path_factory.mktemp("deepspeed")
    on_ranks(3, train, folder, SETUPS)
    return folder


def test_the_weights_are_those_of_deepspeeds_own_script(saved, tmp_path):
    for setup in SETUPS:
        theirs = torch.load(saved / f"{setup.name}.pt")
        ours = tc.load(saved / setup.name)
        # Its script leaves out a module's second name, and in stage 1 the frozen layer.
        again = {f"4.again.{name}" for name in BUFFERS + (PARAMETERS if setup.stage < 3 else ())}
        assert ours.keys() == theirs.keys() | again | (FROZEN if setup.stage == 1 else set())
        assert all(ours[name] is ours[name.replace("again", "first")] for name in again)
        assert FROZEN.issubset(ours) == setup.saves_frozen
        assert all(torch.equal(ours[name].to(value.dtype), value) for name, value in theirs.items())
        assert (ours["1.weight"].dtype, ours["scale"].shape) == (torch.float32, ())
        assert ours["4.weight"] is ours["0.weight"]
        with tc.open(saved / setup.name / "global_step2", "torch") as lazy:
            assert torch.equal(lazy["0.weight"][2:9, 1::2], theirs["0.weight"][2:9, 1::2])
            with pytest.warns(tc.CheckpointWarning, match="nothing else of its training"):
                tc.convert(lazy, tmp_path / "whole.tsckpt", chunk_size=64)
        assert tc.diff(tmp_path / "whole.tsckpt", ours).equal
        assert not tc.diff(saved / setup.name / "global_step1", ours).equal


def test_a_parameter_with_no_values_is_named(saved):
    with pytest.warns(tc.CheckpointWarning, match="has no values for '4.again.weight', '4.again.bias'"):
        tc.open(saved / "stage-3").close()


def test_they_are_read_with_no_torch(saved):
    code = "import sys, tensorstore_ckpt as tc; tc.load(sys.argv[1], 'numpy'); print('torch' in sys.modules)"
    assert run_python(code, saved / "stage-3") == "False\n"


def test_a_trainers_config_goes_along_and_its_model_file_comes_first(saved, tmp_path):
    folder = shutil.copytree(saved / "stage-3", tmp_path / "checkpoint-2")
    (folder / "config.json").write_text("{}")
    with pytest.warns(tc.CheckpointWarning, match="nothing else of its training|separate copy|has no values"):
        tc.convert(folder, tmp_path / "model", format="safetensors")
    assert sorted(os.listdir(tmp_path / "model")) == ["config.json", "model.safetensors"]
    tc.convert(tc.dumps({"w": torch.ones(1)}), folder / "model.safetensors")
    assert list(tc.load(folder)) == ["w"]


def test_what_is_not_whole_is_refused_by_name(saved, tmp_path):
    def changed(name):
        shutil.rmtree(tmp_path / "copy", ignore_errors=True)
        return shutil.copytree(saved / name, tmp_path / "copy") / "global_step2"

    (changed("stage-1") / "zero_pp_rank_2_mp_rank_00_optim_states.pt").unlink()
    with pytest.raises(tc.NotFoundError, match=r"3 ranks.*\[0, 1\]"):
        tc.open(tmp_path / "copy")
    (changed("stage-3") / "zero_pp_rank_1_mp_rank_00_model_states.pt").unlink()
    with pytest.raises(tc.NotFoundError, match="lacks 'zero_pp_rank_1"):
        tc.open(tmp_path / "copy")
    (changed("stage-1") / "zero_pp_rank_0_mp_rank_01_optim_states.pt").touch()
    with pytest.raises(tc.UnsupportedError, match="split by tensors"):
        tc.open(tmp_path / "copy")
    shutil.rmtree(changed("stage-1"))
    with pytest.raises(tc.NotFoundError, match="names 'global_step2'"):
        tc.open(tmp_path / "copy")
    step = changed("stage-1")
    torch.save({"module": {}, "param_shapes": [{"w": (9,)}, {}]}, step / "mp_rank_00_model_states.pt")
    with pytest.raises(tc.UnsupportedError, match="of one save"):
        tc.open(step)
