"""Updates and reloads of a model in this process, by the calls that vLLM's worker makes."""

import shutil
from pathlib import Path
from typing import Any

import pytest
import torch
from safetensors.torch import save_file
from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.model_executor.model_loader.reload.direct import reloads_directly
from vllm.model_executor.model_loader.reload.inplace import reload_weights

import tensorstore_ckpt as tc

from .models import State, as_safetensors, publish, trained
from .test_loader import Tiny, assert_equal, built, parameters, tiny  # noqa: F401

pytestmark = pytest.mark.usefixtures("stock")
HEAD = "lm_head.weight"


class Worker:
    def __init__(self, model: Tiny) -> None:
        self.tiny, self.state, self.live = model, model.state, model.folder.with_name("live")
        publish(self.live, self.state)

    def start(self, load_format: str = "tsckpt") -> None:
        extra = {"path": str(self.live)} if load_format == "tsckpt" else {}
        transfer = {"backend": "tsckpt"}
        self.config, self.model = built(self.tiny.original, load_format, extra, weight_transfer_config=transfer)
        assert type(self.model).__name__ == self.tiny.class_name
        device = self.config.device_config.device
        self.engine = WeightTransferEngineFactory.create_engine(
            self.config.weight_transfer_config, self.config, device, self.model
        )
        self.engine.init_transfer_engine({"path": str(self.live)})

    def update(self, state: State) -> None:
        with set_current_vllm_config(self.config):
            self.engine.receive_weights({"version": publish(self.live, state)})

    def reload(self, path: Path | None = None) -> None:
        with set_current_vllm_config(self.config):
            reload_weights(self.config, self.model, None, path and str(path), True)

    def assert_has(self, state: State) -> None:
        folder = as_safetensors(state, self.tiny.original, self.live.with_name("expected"))
        assert_equal(dict(self.model.named_parameters()), parameters(folder, self.tiny.class_name, "safetensors"))
        shutil.rmtree(folder)


@pytest.fixture
def worker(tiny: Tiny) -> Worker:  # noqa: F811
    return Worker(tiny)


@pytest.mark.parametrize(
    ("load_format", "mode"), [("tsckpt", "direct"), ("tsckpt", "layerwise"), ("auto", "direct"), ("dummy", "direct")]
)
@pytest.mark.parametrize("name", ["layers.1.self_attn.k_proj", "layers.0.mlp.down_proj"])
def test_a_first_update_must_be_complete(
    worker: Worker, name: str, load_format: str, mode: str, monkeypatch: Any
) -> None:
    monkeypatch.setitem(vars(envs), "VLLM_RELOAD_MODE", mode)
    worker.start(load_format)
    assert reloads_directly(worker.model) == (mode == "direct")
    incomplete = trained(worker.state, 1)
    del incomplete[f"model.{name}.weight"]
    with pytest.raises(tc.UsageError, match="not initialized"):
        worker.update(incomplete)
    worker.update(new := trained(worker.state, 2))
    worker.assert_has(new)


@pytest.mark.parametrize("load_format", ["tsckpt", "auto"])
def test_an_own_head_is_refused_where_model_has_a_copy(worker: Worker, load_format: str) -> None:
    copies = {name: tensor.clone() for name, tensor in worker.state.items()}
    save_file(copies, worker.tiny.original / "model.safetensors")
    worker.start(load_format)
    with pytest.raises(tc.UsageError, match="lm_head of its own"):
        worker.update(worker.state | {HEAD: -worker.state[HEAD]})
    worker.assert_has(worker.state)
    worker.update(new := trained(worker.state, 1))
    worker.assert_has(new)


def test_a_reload_refuses_an_own_head(worker: Worker, tmp_path: Path) -> None:
    worker.start()
    tc.save(trained(worker.state, 1) | {HEAD: torch.ones_like(worker.state[HEAD])}, tmp_path / "own.tsckpt")
    with pytest.raises(tc.UsageError, match="lm_head of its own"):
        worker.reload(tmp_path / "own.tsckpt")
    worker.assert_has(worker.state)
    worker.reload()
    worker.assert_has(worker.state)


def test_a_plain_reload_gives_the_version_last_loaded(worker: Worker) -> None:
    def assert_reloads(state: State) -> None:
        publish(worker.live, trained(worker.state, 9))
        # As after a sleep that discards the weights.
        for parameter in worker.model.parameters():
            parameter.data.zero_()
        worker.reload()
        worker.assert_has(state)

    worker.start()
    assert_reloads(worker.state)
    worker.update(new := trained(worker.state, 1))
    assert_reloads(new)

    shutil.rmtree(worker.live)
    with pytest.raises(tc.NotFoundError, match="no longer a version 3"):
        worker.reload()
    for _ in range(3):
        publish(worker.live, worker.state)
    with pytest.raises(tc.ReplacedError, match="version 3.*other values"):
        worker.reload()
    worker.assert_has(new)


def test_a_file_is_reloaded_as_it_is_now(worker: Worker, tmp_path: Path) -> None:
    worker.start()
    tc.save(saved := trained(worker.state, 1), path := tmp_path / "a.tsckpt")
    worker.reload(path)
    worker.update(trained(worker.state, 2))
    worker.reload(path)
    worker.assert_has(saved)
    tc.save(saved := trained(worker.state, 3), path)
    worker.reload()
    worker.assert_has(saved)
