"""An `LLM` whose model is split between two processes takes the versions that it is told to."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import torch
from vllm import LLM, SamplingParams

import tensorstore_ckpt as tc

from .models import SMALL_ENGINE, State, as_safetensors, damage, publish, tiny_model, trained, without_weights


class Job(NamedTuple):
    llm: Any
    state: State
    folder: Path
    publisher: Any
    first: int

    def update(self, update_info: Any) -> None:
        self.llm.start_weight_update()
        self.llm.update_weights({"update_info": update_info})
        self.llm.finish_weight_update()
        self.llm.reset_prefix_cache()

    def outcome(self) -> tuple[Any, ...]:
        """Each worker's weights, and what they generate."""
        self.llm.reset_prefix_cache()
        (result,) = self.llm.generate({"prompt_token_ids": [5, 6, 7]}, SamplingParams(temperature=0, max_tokens=8))
        return self.llm.collective_rpc("compute_weight_checksums"), list(result.outputs[0].token_ids)


@pytest.fixture(scope="module", params=["qwen3-tensor", "qwen3-pipeline", "llama-tensor"])
def job(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Job]:
    if torch.cuda.device_count() == 1:
        pytest.skip("needs two GPUs, or none")
    kind, split = request.param.split("-")
    folder = tmp_path_factory.mktemp("job")
    state = tiny_model(kind, folder / "original")
    publisher = tc.Publisher(folder / "live")
    first = publisher.publish(state)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
        llm = LLM(
            str(without_weights(folder / "original", folder / "model")),
            load_format="tsckpt",
            model_loader_extra_config={"path": str(folder / "live")},
            weight_transfer_config={"backend": "tsckpt"},
            skip_tokenizer_init=True,
            **{f"{split}_parallel_size": 2},
            **SMALL_ENGINE,
        )
    yield Job(llm, state, folder, publisher, first)
    publisher.close()
    llm.llm_engine.engine_core.shutdown()


def test_an_update_gives_what_a_load_gives(job: Job) -> None:
    at_start = job.outcome()
    new = trained(job.state, 1)
    job.publisher.publish(trained(job.state, 2))
    version = job.publisher.publish(new)
    job.update({})
    updated = job.outcome()
    for before, after in zip(at_start[0], updated[0], strict=True):
        assert [name for name in before if "proj" in name and before[name] == after[name]] == []

    job.update({"version": job.first})
    assert job.outcome() == at_start

    job.llm.init_weight_transfer_engine({"init_info": {"version": version}})
    assert job.outcome() == at_start
    job.update({"version": version})
    assert job.outcome() == updated

    # vLLM's own reload, from another folder than the options name.
    for name, state, expected in (("old", job.state, at_start), ("new", new, updated)):
        tc.convert(as_safetensors(state, job.folder / "original", job.folder / name), job.folder / f"{name}/a.tsckpt")
        job.llm.collective_rpc("reload_weights", kwargs={"weights_path": str(job.folder / name)})
        assert job.outcome() == expected


@pytest.mark.parametrize(
    ("update_info", "message"),
    [
        ({"version": 999}, "There is no version 999"),
        ({"version": "newest"}, "must be a number"),
        ({"versoin": 1}, "Did you mean 'version'"),
        # Each worker gets its own, so only the second fails.
        ([{}, {"version": "newest"}], "must be a number"),
        ([{}, {"versoin": 1}], "Did you mean 'version'"),
        ([{"version": 1}, {"version": 2}], "The workers differ"),
    ],
)
def test_a_refusal_changes_no_worker(job: Job, update_info: Any, message: str) -> None:
    job.update({})
    before = job.outcome()
    job.publisher.publish(trained(job.state, 3))
    with pytest.raises(Exception, match=message):
        job.update(update_info)
    assert job.outcome() == before
    job.publisher.publish(job.state)


def test_another_folder_and_its_bad_versions(job: Job) -> None:
    job.update({"version": job.first})
    before = job.outcome()
    folder = job.folder / "other"
    publisher = tc.Publisher(folder)
    publisher.publish({f"_orig_mod.{name}": tensor for name, tensor in job.state.items()})
    job.update({})
    job.llm.init_weight_transfer_engine({"init_info": {"path": str(folder)}})
    job.update({})
    assert job.outcome() == before

    version = publisher.publish({f"_orig_mod.{name}": tensor for name, tensor in trained(job.state, 4).items()})
    publisher.close()
    damage(*folder.glob(f"*-{version:08}.tsckpt"))
    with pytest.raises(Exception, match="damaged"):
        job.update({"version": version})
    assert job.outcome() == before

    publisher = tc.Publisher(folder)
    publisher.publish(job.state | {"model.norm.weight": torch.ones(3)})
    publisher.close()
    with pytest.raises(Exception, match="not those of the version before"):
        job.update({})
    assert job.outcome() == before


def test_a_good_update_repairs_one_that_failed_halfway(job: Job) -> None:
    def update_from(name: str, state: State) -> None:
        publish(job.folder / name, state)
        job.llm.init_weight_transfer_engine({"init_info": {"path": str(job.folder / name)}})
        job.update({})

    update_from("good", job.state)
    before = job.outcome()
    with pytest.raises(Exception, match="Check that MODEL"):
        update_from("unfit", trained(job.state, 5) | {"stranger.weight": torch.ones(3)})
    update_from("good again", job.state)
    assert job.outcome() == before

    # Of a pipeline, only the second stage misses it. The first must not take that for the model's layout.
    incomplete = trained(job.state, 6)
    del incomplete["model.layers.1.self_attn.k_proj.weight"]
    with pytest.raises(Exception, match="not initialized"):
        update_from("incomplete", incomplete)
    update_from("incomplete", job.state)
    assert job.outcome() == before

    publish(job.folder / "incomplete", trained(job.state, 7))
    job.llm.collective_rpc("reload_weights")
    assert job.outcome() == before
