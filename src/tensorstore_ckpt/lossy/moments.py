"""Finds the moments of optimizers by the structure around them. A name alone proves nothing: a weight may have it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from ..arrays.source import Source
from ..format.tree import Children, is_named_tuple, is_scalar_list, nodes, ref_indexes, tensor_name, tensor_refs

Order: TypeAlias = Literal[1, 2]

# Moving averages of the gradient, and of its square or magnitude. Sums such as Adagrad's are not listed: they never
# forget an error, and soon grow by less than the rounding takes away.
_TORCH: dict[str, Order] = {
    **dict.fromkeys(("exp_avg", "momentum_buffer"), 1),
    **dict.fromkeys(("exp_avg_sq", "max_exp_avg_sq", "exp_inf", "square_avg", "acc_delta"), 2),
}
_OPTAX: dict[str, Order] = {"mu": 1, "trace": 1, "nu": 2, "nu_max": 2, "e_g": 2, "e_x": 2}
_OPTAX_STATES = {
    "ScaleByAdamState": {"count", "mu", "nu"},
    "ScaleByBeliefState": {"count", "mu", "nu"},
    "ScaleByAmsgradState": {"count", "mu", "nu", "nu_max"},
    "ScaleByLionState": {"count", "mu"},
    "MuonState": {"count", "mu", "ns_coeffs"},
    "ScaleByRmsState": {"nu"},
    "ScaleByRmsWithCountState": {"count", "nu"},
    "ScaleByAdaDeltaState": {"e_g", "e_x"},
    "TraceState": {"trace"},
}
# From Flax's key through chains and wrappers alone. Any other field may hold a copy of the weights, under their names.
_TO_OPTAX_STATE = re.compile(
    r"(^|/)opt_state(/(\d+|inner_(opt_)?state|inner_states/[^/]+|base_optimizer_state|fast_state))*/$"
)
# Only decides whether to warn that nothing was found.
_HINT = re.compile("optim|opt_state|exp_avg")


class Moments(NamedTuple):
    # By the tensor's name.
    orders: dict[str, Order]
    # Whether the state seems to hold an optimizer's tensors. Before the first step torch's have none.
    expected: bool


def find_moments(source: Source) -> Moments:
    """A view may have left out what shows an optimizer, so the search is of the whole."""
    whole = source.whole
    orders: dict[int, Order] = {}
    expected = any(map(_HINT.search, whole.names))
    for _, node, items in nodes(whole.tree(), is_scalar_list):
        if isinstance(node, Mapping) and isinstance(node.get("state"), Mapping) and "param_groups" in node:
            orders.update(_of_torch(node["state"]))
            expected |= bool(ref_indexes(node["state"]))
        elif items and len(items) <= len(_OPTAX):
            orders.update(_of_optax(node, items, whole.names))
    in_whole = ((name, source.index_in_whole(index)) for index, name in enumerate(source.names))
    return Moments({name: orders[index] for name, index in in_whole if index in orders}, expected or bool(orders))


def _of_torch(states: Mapping[Any, Any]) -> Iterator[tuple[int, Order]]:
    for state in states.values():
        # Centered RMSprop takes the root of a difference of two moments, which rounding can make negative.
        if isinstance(state, Mapping) and "grad_avg" not in state:
            for key in state.keys() & _TORCH.keys():
                yield from ((index, _TORCH[key]) for index in ref_indexes(state[key]))


def _of_optax(node: Any, items: Children, names: list[str]) -> Iterator[tuple[int, Order]]:
    """Flax turns the named tuples into dicts, which count only where an optimizer's state would stand."""
    fields, is_typed = {key for key, _ in items}, is_named_tuple(node)
    if fields == _OPTAX_STATES.get(type(node).__name__) if is_typed else fields in _OPTAX_STATES.values():
        for key, child in items:
            for keys, ref in tensor_refs(child, (key,)) if key in _OPTAX else ():
                # By the name, since the tree of one part of a `Writer` lacks the keys above it.
                if is_typed or _TO_OPTAX_STATE.search(names[ref.index].removesuffix(tensor_name(keys))):
                    yield ref.index, _OPTAX[key]
