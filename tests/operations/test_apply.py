"""`apply`: a delta written into live tensors."""

import copy

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import tensorstore_ckpt as tc
from support import assert_same, damage_chunk, weights


def _pair():
    old = {"a": weights((300, 200)), "b": weights((200, 300), seed=1).T, "frozen": weights(900), "n": np.array(1)}
    return old, {"a": old["a"] + 1e-5, "b": old["b"] - 1e-5, "frozen": old["frozen"].copy(), "n": np.array(2)}


def test_arrays_are_updated_in_place(path):
    old, new = _pair()
    tc.save(new, path, base=old, chunk_size=50_000)
    old["frozen"].flags.writeable = False
    extra = np.ones(3)
    tc.apply(path, into=old | {"extra": extra})
    assert_same((old, extra), (new, np.ones(3)))


def test_a_model_with_tied_weights_follows_its_trainer():
    trainer = torch.nn.Sequential(torch.nn.Embedding(90, 40), torch.nn.Linear(40, 90)).bfloat16()
    trainer[1].weight = trainer[0].weight
    worker, optimizer = copy.deepcopy(trainer), torch.optim.AdamW(trainer.parameters())
    addresses = [parameter.data_ptr() for parameter in worker.parameters()]
    for _ in range(3):
        before = copy.deepcopy(trainer.state_dict())
        trainer(torch.arange(20)).float().square().mean().backward()
        optimizer.step()
        tc.apply(tc.dumps({"model": trainer.state_dict()}, base=before), into=worker)
        assert_same(worker.state_dict(), trainer.state_dict())
    assert [parameter.data_ptr() for parameter in worker.parameters()] == addresses


def test_tensors_that_read_each_others_memory():
    shared = weights((200, 200))
    old = {"a": shared[:, :100], "interleaved": shared[:, 100:], "b": shared[:, :100].copy()}
    moved = old["a"] + 1e-5
    new = {"a": moved, "interleaved": old["interleaved"] - 1e-5, "b": moved}
    tc.apply(tc.dumps(new, base=old, chunk_size=9000), into=old)
    assert_same(old, new)


@pytest.mark.parametrize(("alias", "message"), [(np.asarray, "tied in `into`"), (np.transpose, "overlap in memory")])
def test_memory_that_cannot_hold_both_new_values(alias, message):
    shared = weights((50, 50))
    old = {"a": shared, "b": alias(shared)}
    with pytest.raises(tc.CheckpointError, match=message):
        tc.apply(tc.dumps({"a": shared + 1e-5, "b": old["b"].copy()}, base=old), into=old)
    assert_same(shared, weights((50, 50)))


def _read_only(old):
    old["b"].flags.writeable = False


def _one_bit_off(old):
    old["frozen"].view("u1")[-4] ^= 1


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (_one_bit_off, tc.BaseMismatchError, "'frozen' has other values"),
        (lambda old: old.pop("n"), tc.BaseMismatchError, "no place for 'n'"),
        (lambda old: old.update(n=np.array(1.0)), tc.BaseMismatchError, "no place for 'n'"),
        (_read_only, tc.UsageError, "'b' in place: it is read-only"),
        (lambda old: old.update(b=jnp.asarray(old["b"])), tc.UsageError, "JAX arrays cannot be changed"),
    ],
)
def test_a_refusal_changes_nothing(spoil, error, message):
    old, new = _pair()
    delta = tc.dumps(new, base=old)
    spoil(old)
    before = [np.array(array) for array in old.values()]
    with pytest.raises(error, match=message):
        tc.apply(delta, into=old)
    assert_same([np.array(array) for array in old.values()], before)


def test_a_damaged_delta_or_a_second_application_changes_nothing(path):
    old, new = _pair()
    tc.save(new, path, base=old)
    damage_chunk(path, "n")
    with pytest.raises(tc.CorruptError):
        tc.apply(path, into=old)
    assert_same(old, _pair()[0])
    with pytest.raises(tc.BaseMismatchError):
        tc.apply(tc.dumps(new, base=old), into=new)
    assert_same(new, _pair()[1])


def test_a_half_applied_delta_is_finished():
    old, new = _pair()
    delta = tc.dumps(new, base=old, chunk_size=50_000)
    rows = tc.open(delta, base=old)["a"].chunks[0]
    old["a"][:rows] = new["a"][:rows]
    tc.apply(delta, into=old)
    assert_same(old, new)


def test_a_new_tensor_never_lands_in_one_that_only_ends_alike():
    old = {"body.weight": weights(500), "first_head.bias": weights(90)}
    delta = tc.dumps(
        {"body.weight": old["body.weight"] + 1e-6, "other_head.bias": old["first_head.bias"] + 1e-6}, base=old
    )
    with pytest.raises(tc.BaseMismatchError, match="no place for 'other_head.bias'"):
        tc.apply(delta, into=old)
    assert_same(old["first_head.bias"], weights(90))


@pytest.mark.parametrize(
    "views", [lambda z: [z[:1].expand(4, 256)], lambda z: [z, z.conj()]], ids=["expanded", "conjugate"]
)
def test_torch_views_that_overlap(views):
    roots = torch.randn(4, 256, dtype=torch.complex64)
    old, before = views(roots), roots.clone()
    with pytest.raises(tc.UsageError, match="overlap in memory"):
        tc.apply(tc.dumps([view + torch.rand(4, 256) * 1e-5 for view in old], base=old), into=old)
    assert_same(roots, before)


def test_a_quantized_delta_is_refused_as_such():
    base = tc.dumps({"w": weights(900)}, rules=tc.Rule("*", bits=8))
    with pytest.raises(tc.UnsupportedError, match="'w' is quantized"):
        tc.apply(tc.dumps({"w": weights(900)}, rules=tc.Rule("*", bits=8), base=base), into=tc.loads(base))


def test_copies_that_a_state_dict_makes_are_refused():
    model = torch.nn.Linear(64, 64)
    model.register_state_dict_post_hook(lambda _, state, *rest: state.update(weight=state["weight"].double()))
    old = copy.deepcopy(model.state_dict())
    update = tc.dumps({name: value.nextafter(value + 1) for name, value in old.items()}, base=old)
    with pytest.raises(tc.UsageError, match="'weight' in place: state_dict"):
        tc.apply(update, into=model)
    assert_same(model.state_dict(), old)
