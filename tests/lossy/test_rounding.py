"""`mantissa_bits`, and the rule that finds an optimizer's moments. Any warning that a test does not expect fails it."""

import numpy as np
import pytest
import torch
import zarr

import tensorstore_ckpt as tc
from support import assert_same, weights
from support.writers import forbid_the_thread, large_state
from tensorstore_ckpt.format.tree import leaves, tensor_name
from tools import simulated_ranks

RULE = tc.Rule.for_moments(mantissa_bits=3)
NOTE = "rounded to 3 bits of mantissa"


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rounded(values):
    fractions, exponents = np.frexp(np.asarray(values))
    return np.ldexp(np.rint(fractions * 16) / 16, exponents)


def adam_state(shape=(64, 48)):
    first, second = weights(shape, seed=1), weights(shape, seed=2) ** 2
    moments = {"step": np.array(1001, "f4"), "exp_avg": first, "exp_avg_sq": second}
    return {"model": {"w": weights(shape)}, "optimizer": {"state": {0: moments}, "param_groups": [{"params": [0]}]}}


ADAM = {"optimizer/state/0/exp_avg", "optimizer/state/0/exp_avg_sq"}


def tensors(state):
    found = {tensor_name(keys): leaf for keys, leaf in leaves(state)}
    return {name: np.asarray(leaf) for name, leaf in found.items() if hasattr(leaf, "shape")}


def changed(found, state):
    """The names of the tensors that differ. Each must have been rounded."""
    found, state = tensors(found), tensors(state)
    names = {name for name in state if found[name].tobytes() != state[name].tobytes()}
    for name in names:
        assert_same(found[name], rounded(state[name]))
    return names


def changed_by_rule(state):
    return changed(tc.load(tc.dumps(state, rules=RULE)), tc.load(tc.dumps(state)))


def test_each_container_holds_the_rounded_values(path, tsckpt):
    state = adam_state((300, 200))
    tc.save(state, path, rules=RULE, chunk_size=10_000)
    assert changed(tc.load(path), state) == ADAM
    assert changed(state, adam_state((300, 200))) == set()
    assert f"{NOTE} (2 tensors)" in tsckpt("info", path)
    assert tc.verify(path).ok


def test_it_is_small_and_a_stock_reader_opens_it(tmp_path):
    values = weights((512, 512))
    report = tc.save({"m": values.T}, tmp_path / "a.zarr", rules=tc.Rule("m", mantissa_bits=3))
    assert report.stored_bytes < 0.23 * values.nbytes
    assert_same(zarr.open_group(tmp_path / "a.zarr", mode="r")["m"][...], rounded(values.T.copy()))


def by_writer(state, path):
    with tc.Writer(path, rules=RULE) as writer:
        for name, part in state.items():
            writer.add(name, part)


def by_manager(state, path, **options):
    with tc.CheckpointManager(path, rules=RULE, **options) as run:
        run.save(0, state | {"optimizer": state["optimizer"] | {"state": {}}})  # Before the optimizer's first step
        run.save(1, state | {"optimizer": None})
        run.save(2, state)


def by_ranks(state, path):
    boxes = simulated_ranks.boxes_between([0, 20, 64], [0, 48])
    states = [adam_state() for _ in boxes]
    for rank, own in enumerate(states):
        moments = own["optimizer"]["state"][0]
        moments["exp_avg"] = simulated_ranks.held(moments["exp_avg"], boxes, rank)
    simulated_ranks.save(states, path, rules=RULE)


WAYS = {
    "save_async": lambda state, path: tc.save_async(state, path, rules=RULE).result(),
    "Writer": by_writer,
    "manager": by_manager,
    "background": lambda state, path: by_manager(state, path, background=True),
    "sharded": by_ranks,
    "convert": lambda state, path: tc.convert(tc.dumps(state), path, rules=RULE),
    "again": lambda state, path: tc.convert(tc.dumps(state, rules=RULE), path, rules=RULE),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_save(tmp_path, tsckpt, way):
    WAYS[way](adam_state(), tmp_path / "a")
    assert changed(tc.load(tmp_path / "a"), adam_state()) == ADAM
    assert f"  {NOTE} (2 tensors)" in tsckpt("info", tmp_path / "a")


def test_the_writer_process(tmp_path, monkeypatch):
    forbid_the_thread(monkeypatch.setattr)
    state = large_state() | adam_state()
    by_manager(state, tmp_path, background=True)
    assert changed(tc.load(tmp_path), state) == ADAM


def test_a_delta(tmp_path):
    state = adam_state()
    tc.save(state, tmp_path / "a", rules=RULE)
    state["optimizer"]["state"][0]["exp_avg"][3] *= 1.7
    assert tc.save(state, tmp_path / "b", rules=RULE, base=tmp_path / "a").residual_bytes
    assert changed(tc.load(tmp_path / "b"), state) == ADAM


def test_a_load_of_a_part_that_no_longer_shows_the_optimizer():
    found = tc.load(tc.dumps(adam_state()), prefix="optimizer/state/0", rules=RULE)
    assert changed(found, adam_state()["optimizer"]["state"][0]) == {"exp_avg", "exp_avg_sq"}


def test_the_command(tmp_path, tsckpt):
    tc.save(adam_state(), tmp_path / "a")
    (tmp_path / "rules.toml").write_text('[[rule]]\npattern = "*"\nmoments = true\nmantissa_bits = 3\n')
    for number, flags in enumerate([("--moments", "--mantissa-bits", 3), ("--rules", tmp_path / "rules.toml")]):
        tsckpt("convert", tmp_path / "a", tmp_path / f"{number}.tsckpt", *flags)
        assert changed(tc.load(tmp_path / f"{number}.tsckpt"), adam_state()) == ADAM
    tsckpt("convert", tmp_path / "a", tmp_path / "b.tsckpt", "--moments")
    assert f"{tc.Rule.for_moments().mantissa_bits} bits of mantissa (2 tensors)" in tsckpt(
        "info", tmp_path / "b.tsckpt"
    )


def test_what_only_looks_like_a_moment_stays_exact():
    state, seeds = adam_state(), iter(range(10, 99))

    def named(*names):
        return {name: weights((8,), seed=next(seeds)) for name in names}

    moments = state["optimizer"]["state"][0]
    moments |= named("master_param", "z", "ax")
    state["model"] |= named("exp_avg", "bn.exp_avg_sq") | {"tied": moments["exp_avg"], "state": {0: named("exp_avg")}}
    state["ema"] = {"layer": named("count", "mu", "nu"), "head": named("nu")}
    assert changed_by_rule(state) == {"optimizer/state/0/exp_avg_sq"}


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        ("AdamW", {"amsgrad": True}, {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"}),
        ("NAdam", {}, {"exp_avg", "exp_avg_sq"}),
        ("Adamax", {}, {"exp_avg", "exp_inf"}),
        ("SGD", {"momentum": 0.9}, {"momentum_buffer"}),
        ("SGD", {}, set()),
        ("RMSprop", {}, {"square_avg"}),
        ("Adadelta", {}, {"square_avg", "acc_delta"}),
    ],
)
def test_the_optimizers_of_torch(kind, options, expected):
    assert changed_by_rule(stepped(kind, options)) == {f"optimizer/state/0/{key}" for key in expected}


def stepped(kind, options):
    model = torch.nn.Linear(8, 8, bias=False)
    optimizer = getattr(torch.optim, kind)(model.parameters(), **options)
    model(torch.randn(4, 8)).square().sum().backward()
    optimizer.step()
    return tc.capture(model=model, optimizer=optimizer, gradients=True)


@pytest.mark.parametrize(("kind", "options"), [("RMSprop", {"centered": True}), ("Adagrad", {}), ("ASGD", {})])
def test_state_that_rounding_would_harm_stays_exact_and_the_rule_says_so(kind, options):
    with pytest.warns(tc.CheckpointWarning, match="applies to no tensor. It finds the moments"):
        assert changed_by_rule(stepped(kind, options)) == set()


def test_moments_outside_their_optimizer_stay_exact_and_the_rule_says_so():
    with pytest.warns(tc.CheckpointWarning, match=r"no tensor.*Rule\(pattern, mantissa_bits=\)"):
        assert changed_by_rule(adam_state()["optimizer"]["state"]) == set()


def test_the_states_of_optax():
    import jax
    import optax
    from flax import nnx, serialization

    def noisy(tree):
        return jax.tree.map(lambda leaf: weights(leaf.shape) if leaf.dtype == "f4" and leaf.ndim else leaf, tree)

    parameters = {"head": {"nu": np.ones(8, "f4")}}
    chain = optax.chain(optax.inject_hyperparams(optax.adamw)(1e-3), optax.trace(0.9), optax.ema(0.9))
    free = optax.contrib.schedule_free(optax.scale_by_rms(), 1e-3)
    for optimizer, expected in [
        (chain, ["0/inner_state/0/mu", "0/inner_state/0/nu", "1/trace"]),
        (optax.MultiSteps(optax.lion(1e-3), 2), ["inner_opt_state/0/mu"]),
        (optax.partition({"a": free}, {"head": "a"}), ["inner_states/a/inner_state/base_optimizer_state/nu"]),
    ]:
        state = noisy({"params": parameters, "opt_state": optimizer.init(parameters)})
        for form in (state, serialization.to_state_dict(state)):
            assert changed_by_rule(form) == {f"opt_state/{name}/head/nu" for name in expected}

    centered = optax.rmsprop(1e-3, centered=True, bias_correction=True, momentum=0.9).init(parameters)
    assert changed_by_rule(noisy({"opt_state": centered})) == {"opt_state/2/trace/head/nu"}

    model = nnx.Linear(4, 4, use_bias=False, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
    nnx.update(optimizer, noisy(nnx.state(optimizer)))
    for form in (optimizer, nnx.state(optimizer)):
        names = changed_by_rule({"model": model, "optimizer": form})
        assert names == {f"optimizer/opt_state/0/{key}/kernel/value" for key in ("mu", "nu")}


def test_it_follows_a_cast_and_counts_in_its_loss():
    values = weights((1000,)).astype("f8")
    report = tc.save({"v": values}, "a.tsckpt", rules=tc.Rule("v", dtype="fp32", mantissa_bits=3))
    assert_same(tc.load("a.tsckpt")["v"], rounded(values.astype("f4")))
    assert 0.01 < report.losses["v"].relative_error < 1 / 16


def test_a_type_with_no_more_bits_is_left_alone(tsckpt):
    state = {"v": weights((100,), np.float16)}
    tc.save(state, "a.tsckpt", rules=tc.Rule("v", mantissa_bits=10))
    assert_same(tc.load("a.tsckpt"), state)
    assert "lossy" not in tsckpt("info", "a.tsckpt")


def test_quantizing_a_second_moment_warns():
    state, rule = adam_state(), tc.Rule("*", bits=8)
    optax_like = {"opt_state": {"nu": {"w": weights((8,))}}}
    for save in (
        lambda: tc.dumps(state, rules=rule),
        lambda: tc.dumps(optax_like, rules=rule),
        lambda: simulated_ranks.save([state, state], "sharded", rules=rule),
    ):
        with pytest.warns(tc.CheckpointWarning, match=r"second moments, such as '.*(exp_avg_sq|nu/w)'.*for_moments"):
            save()
    tc.dumps(state, rules=tc.Rule("*", bits=8, exclude="*_sq"))
    tc.dumps(state, rules=[RULE, rule])


@pytest.mark.parametrize(
    "options", [*({"mantissa_bits": n} for n in (0, 53, 2.5, True, "3")), {"mantissa_bits": 3, "bits": 8}], ids=str
)
def test_bad_options(options):
    with pytest.raises(tc.UsageError, match="mantissa_bits (must be an integer from 1|exclude each other)"):
        tc.Rule("*", **options)


def test_a_publisher_refuses_it():
    with pytest.raises(tc.UnsupportedError, match="nor round"):
        tc.Publisher("live", rules=tc.Rule("*", mantissa_bits=3))
