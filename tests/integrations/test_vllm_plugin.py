"""The parts of the vLLM plugin that need no vLLM. `make vllm` checks the rest against the real one."""

import shutil
import sys
import tomllib

import pytest
import torch

import tensorstore_ckpt as tc
from support import ROOT, assert_same
from tensorstore_ckpt.integrations.vllm.origin import Origin, has_own_head, stream
from tensorstore_ckpt.integrations.vllm.plugin import register
from tensorstore_ckpt.integrations.vllm.versions import Versions, requested

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def model_state(value=1.0):
    embedding = torch.full((8, 4), value, dtype=torch.bfloat16)
    return {EMBEDDING: embedding, HEAD: embedding, "model.norm.weight": torch.full((4,), value, dtype=torch.bfloat16)}


def streamed(model, tied=False, **options):
    origin = Origin().with_options(options, "the options")
    with origin.choose(str(model)).open() as weights:
        return dict(stream(weights, tied))


def publish(folder, *states):
    publisher = tc.Publisher(folder)
    versions = [publisher.publish(state) for state in states]
    publisher.close()
    return versions


def test_the_entry_point_names_a_function():
    (point,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"].values()
    module, function = point["tsckpt"].split(":")
    assert f"def {function}()" in (ROOT / "src" / f"{module.replace('.', '/')}.py").read_text()


def test_an_older_vllm_is_left_in_peace(monkeypatch, caplog, capsys):
    monkeypatch.setitem(sys.modules, "vllm.distributed.weight_transfer", None)
    register.__wrapped__()
    assert (caplog.text, *capsys.readouterr()) == ("", "", "")


def test_a_folder_must_hold_one_checkpoint(tmp_path):
    with pytest.raises(tc.NotFoundError, match="is no folder.*path"):
        streamed(tmp_path / "organization/name")
    with pytest.raises(tc.NotFoundError, match="tsckpt convert"):
        streamed(tmp_path)
    tc.save(model_state(), tmp_path / "a.tsckpt")
    assert_same(streamed(tmp_path), model_state())
    tc.save(model_state(2), tmp_path / "b.tsckpt")
    with pytest.raises(tc.UsageError, match="a.tsckpt.*b.tsckpt"):
        streamed(tmp_path)
    assert_same(streamed(tmp_path, path=str(tmp_path / "b.tsckpt")), model_state(2))


def test_a_training_state_loses_its_prefix_and_its_wrappers(path):
    wrapped = {f"module._orig_mod.{name}": tensor for name, tensor in model_state().items()}
    tc.save({"model": wrapped, "average": model_state(2), "step": 3}, path)
    assert_same(streamed("name", path=str(path)), model_state())
    assert_same(streamed("name", path=str(path), prefix="average"), model_state(2))
    with pytest.raises(tc.UsageError, match="no tensors"):
        streamed("name", path=str(path), prefix="step")


def test_a_published_folder_in_a_bucket(s3, monkeypatch):
    publish(f"{s3.url}/live", model_state(1), model_state(2))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    options = {"path": f"{s3.url}/live", "storage_options": s3.options}
    assert_same(streamed("name", **options), model_state(2))
    versions = Versions(Origin(**options), "name")
    versions.fetch(versions.choose())
    assert_same(dict(versions.stream()), model_state(2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "must be an object"),
        ({"pth": "a"}, "Did you mean 'path'"),
        ({"prefix": 3}, "'prefix' must be a string"),
        ({"storage_options": "secret"}, "'storage_options' must be an object"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(tc.UsageError, match=message) as caught:
        Origin().with_options(options, "the options")
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("head", "own"), [(lambda tied: tied, False), (torch.clone, False), (torch.neg, True)], ids=["tie", "copy", "own"]
)
def test_a_head_is_its_own_only_with_other_values(head, own, path):
    state = model_state()
    tc.save(state | {HEAD: head(state[HEAD])}, path)
    with Origin().open(str(path)) as weights:
        assert has_own_head(weights) == own
        assert HEAD not in dict(stream(weights, tied=True))


def test_versions_go_either_way_and_give_copies(tmp_path):
    numbers = publish(tmp_path, *map(model_state, (0, 1, 2)))
    versions = Versions(Origin(), str(tmp_path))
    assert versions.choose().version == numbers[2]
    for index in (1, 1, 2, 0):
        versions.fetch(versions.choose(numbers[index]))
        found = dict(versions.stream())
        assert_same(found, model_state(index))
        found[EMBEDDING].add_(5)
        versions.note_loaded()
    with pytest.raises(tc.NotFoundError, match="no version 99"):
        versions.choose(99)


@pytest.mark.filterwarnings("ignore:.*published into anew")
@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize(("old", "new", "wanted"), [(1, 1, 1), (1, 2, 1), (1, 2, 2), (2, 3, 2), (3, 1, 1)])
def test_a_folder_that_is_published_into_anew(old, new, wanted, is_loaded, tmp_path):
    folder = tmp_path / "live"
    publish(folder, *(model_state(1 + index) for index in range(old)))
    versions = Versions(Origin(), str(folder))
    versions.fetch(before := versions.choose())
    if is_loaded:
        versions.note_loaded()
    shutil.rmtree(folder)
    publish(folder, *(model_state(101 + index) for index in range(new)))
    versions.fetch(after := versions.choose(wanted))
    assert after != before
    assert_same(dict(versions.stream()), model_state(100 + wanted))
    # As for a worker that comes to the folder later than the one that chose.
    with pytest.raises(tc.ReplacedError, match="with the id"):
        Versions(Origin(), str(folder)).fetch(before)


def test_a_fetched_version_needs_no_folder_if_its_id_is_named(tmp_path):
    publish(tmp_path / "live", model_state())
    versions = Versions(Origin(), str(tmp_path / "live"))
    versions.fetch(choice := versions.choose())
    shutil.rmtree(tmp_path / "live")
    versions.fetch(versions.choose(choice.version, choice.id))
    assert_same(dict(versions.stream()), model_state())


def test_a_choice_gives_its_values_or_none(tmp_path):
    folder = tmp_path / "live"
    publish(folder, model_state(1))
    choice = Origin().choose(str(folder))
    publish(folder, model_state(2))
    with choice.open() as weights:
        assert_same(dict(stream(weights, tied=False)), model_state(1))
    shutil.rmtree(folder)
    with pytest.raises(tc.NotFoundError, match="no longer a version 1"), choice.open():
        pass
    publish(folder, model_state(3))
    with pytest.raises(tc.ReplacedError, match="other values"), choice.open():
        pass


@pytest.mark.parametrize(
    ("change", "message"),
    [({"model.norm.weight": torch.ones(5)}, "model.norm.weight"), ({HEAD: torch.zeros(8, 4)}, "lm_head of its own")],
)
def test_a_version_that_would_not_fit_is_refused_beforehand(change, message, tmp_path):
    versions = Versions(Origin(), str(tmp_path), tied=True)
    with pytest.raises(tc.NotFoundError, match="no published version"):
        versions.choose()
    versions.fetch(versions.choose(*publish(tmp_path, model_state())))
    versions.note_loaded()
    with pytest.raises(tc.UsageError, match=message):
        versions.fetch(versions.choose(*publish(tmp_path, model_state() | change)))


@pytest.mark.parametrize("version", ["3", 1.0, True, 0])
def test_a_version_is_a_number(version):
    with pytest.raises(tc.UsageError, match="must be a number"):
        requested({"version": version})


@pytest.mark.parametrize("info", [{"id": "a"}, {"version": 1, "id": 2}])
def test_an_id_is_a_string_beside_a_version(info):
    with pytest.raises(tc.UsageError, match="must be a string"):
        requested(info)
