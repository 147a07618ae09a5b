"""Classes that are registered with JAX, as states and as templates."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.core import FrozenDict

import tensorstore_ckpt as tc


class Net(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.List([nnx.Linear(2, 2, rngs=rngs)])
        self.dropout = nnx.Dropout(0.5, rngs=rngs)


@jax.tree_util.register_pytree_node_class
class Scaled:
    def __init__(self, values, extra, function):
        assert values.shape
        self.values, self.extra, self.function = values, extra, function

    def tree_flatten(self):
        return (self.values, self.extra), self.function

    @classmethod
    def tree_unflatten(cls, function, children):
        return cls(*children, function)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    weight: jax.Array
    setting: object = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_pytree_with_keys_class
class Labelled(Mapping):
    def __init__(self, label, entries):
        self.label, self.entries = label, entries

    def __getitem__(self, key):
        return self.entries[key]

    def __iter__(self):
        return iter(self.entries)

    def __len__(self):
        return len(self.entries)

    def tree_flatten_with_keys(self):
        return [(jax.tree_util.DictKey(key), value) for key, value in self.items()], (self.label, tuple(self))

    @classmethod
    def tree_unflatten(cls, static, children):
        return cls(static[0], dict(zip(static[1], children, strict=True)))


def bits(tree):
    leaves, definition = jax.tree.flatten(tree)
    is_key = [jax.dtypes.issubdtype(getattr(leaf, "dtype", int), jax.dtypes.prng_key) for leaf in leaves]
    arrays = [np.asarray(jax.random.key_data(leaf) if key else leaf) for leaf, key in zip(leaves, is_key, strict=True)]
    return definition, is_key, [(array.dtype, array.shape, array.tobytes()) for array in arrays]


def names(state):
    with tc.open(tc.dumps(state)) as checkpoint:
        return list(checkpoint)


def training(seed):
    model = Net(seed)
    return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)


def test_nnx_states_return_through_a_template(tmp_path):
    model, optimizer = training(0)
    model.dropout(jnp.ones(2))
    optimizer.update(model, nnx.state(model, nnx.Param))
    state = {"model": nnx.state(model), "optimizer": nnx.state(optimizer)}
    tc.save_async(state, tmp_path / "a").result()
    assert {"model/layers/0/kernel/value", "optimizer/opt_state/0/mu/layers/0/bias/value"} < set(names(state))
    fresh, fresh_optimizer = training(1)
    template = {"model": nnx.state(fresh), "optimizer": nnx.state(fresh_optimizer)}
    for like in (template, jax.eval_shape(lambda: template)):
        loaded = tc.load(tmp_path / "a", like=like)
        assert bits(loaded) == bits(state)
    nnx.update(fresh, loaded["model"])
    assert bits(fresh.dropout(jnp.ones(64))) == bits(model.dropout(jnp.ones(64)))
    assert tc.load(tmp_path / "a")["optimizer"]["step"] == {"value": 1}


def test_an_nnx_module_is_a_state_itself():
    assert bits(tc.loads(tc.dumps(Net(0)), like=Net(1))) == bits(Net(0))


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda x: Scaled(x, {"b": x + 1, "none": None}, jnp.tanh), ["0", "1/b"]),
        (lambda x: Layer(x, jnp.tanh), ["weight"]),
        (lambda x: Labelled("label", {"z": x, "a": x + 1}), ["z", "a"]),
        (lambda x: FrozenDict({"z": {"y": x}, "a": x + 1}), ["z/y", "a"]),
    ],
)
def test_a_registered_class_takes_its_static_data_from_the_template(make, expected):
    state = make(jnp.arange(3.0))
    assert names(state) == expected
    assert bits(tc.loads(tc.dumps(state), like=make(jnp.zeros(3)))) == bits(state)


def test_a_static_field_that_is_data_is_saved():
    assert tc.loads(tc.dumps(Layer(jnp.ones(1), "relu")))["setting"] == "relu"


def test_a_template_of_another_form_is_refused():
    data = tc.dumps(Scaled(jnp.ones(2), jnp.ones(1), None))
    with pytest.raises(tc.UsageError, match=r"like\[0\] has the shape \(3,\)"):
        tc.loads(data, like=Scaled(jnp.ones(3), jnp.ones(1), None))
    with pytest.raises(tc.UsageError, match=r"like\['weight'\] is not in the checkpoint"):
        tc.loads(data, like=Layer(jnp.ones(2), jnp.tanh))


def filled(template, state, folder):
    with tc.CheckpointManager(folder) as run:
        run.save(1, state)
        return run.load(into=template)


def test_nnx_objects_are_filled_in_place(tmp_path):
    (model, optimizer), (fresh, fresh_optimizer) = training(0), training(1)
    optimizer.update(model, nnx.state(model, nnx.Param))
    # Under `jit` a number becomes an array.
    model.counts, fresh.counts = (nnx.data([nnx.Variable(count)]) for count in (jnp.asarray(3), 0))
    model.scale, fresh.scale = jnp.ones(1), jnp.zeros(1)
    kernel = fresh.layers[0].kernel
    filled((fresh, fresh_optimizer), (model, optimizer), tmp_path)
    assert bits(nnx.state((fresh, fresh_optimizer))) == bits(nnx.state((model, optimizer)))
    assert fresh.layers[0].kernel is kernel


def test_a_variable_in_two_places_stays_one_and_takes_only_one_value(tmp_path):
    pair = [nnx.Param(jnp.zeros(2))] * 2
    with pytest.raises(tc.UsageError, match=r"state\[1\] is shared"):
        filled(pair, [nnx.Param(jnp.full(2, value)) for value in (1.0, 2.0)], tmp_path / "apart")
    assert pair[0][...].tolist() == [0, 0]
    filled(pair, [nnx.Param(jnp.ones(2))] * 2, tmp_path / "tied")
    assert (pair[0] is pair[1], pair[0][...].tolist()) == (True, [1, 1])


def test_a_dataclass_whose_children_have_no_names_is_filled_in_place(tmp_path):
    kind = dataclasses.make_dataclass("Activated", ["weight", "function"])
    jax.tree_util.register_pytree_node(kind, lambda x: ([x.weight], x.function), lambda f, parts: kind(*parts, f))
    filled(template := kind(jnp.zeros(1), jnp.tanh), kind(jnp.ones(1), jnp.tanh), tmp_path)
    assert template.weight.tolist() == [1]
