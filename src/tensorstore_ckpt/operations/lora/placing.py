"""Where an adapter's tensors belong in a base, and which way round each update goes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

from ...arrays.source import Source
from ...errors import BaseMismatchError, UnsupportedError
from ...format.grid import Shape
from ...state.matching import NameMatcher, PrefixChange


def name_mapping(weights: Collection[str], base: Source) -> Callable[[str], str]:
    """From the adapter's names to the base's. All differ by one prefix: the one that finds the most of `weights`."""

    # A head may lie outside the prefix, or be absent, so the deepest name is the one to go by.
    deepest = max(weights, key=lambda name: name.count("."), default="")
    changes = [change for change in NameMatcher(base.names).prefix_changes([deepest]) if "." in change(deepest)]
    found = {change: sum(change(name) in base.indexes for name in weights) for change in (PrefixChange(), *changes)}
    best = [change for change, count in found.items() if count == max(found.values())]
    if len(best) > 1 and PrefixChange() not in best:
        fits = [change(deepest) for change in best[:5]]
        raise BaseMismatchError(f"{deepest!r} fits each of {fits}. Open the base with prefix=.")
    return best[0]


def square_is_transposed(weight: str, known: Mapping[str, bool], flag: bool, shapes: Mapping[str, Shape]) -> bool:
    """Whether a square weight is a Conv1D's, stored as (in, out).

    PEFT corrects `fan_in_fan_out` for each layer but saves only the last. `known` has the answer for the updated
    weights that are not square, and `shapes` has all of the base.
    """
    *parent, layer, _ = weight.split(".")
    candidates = {flipped for other, flipped in known.items() if other.split(".")[-2] == layer}
    if not candidates and flag in known.values():  # The flag may be another layer's. A sibling's bias tells more.
        start = "".join(f"{part}." for part in parent)
        for name, shape in shapes.items():
            bias = shapes.get(name.removesuffix("weight") + "bias")
            if name.startswith(start) and name.endswith(".weight") and len(set(shape)) == len(shape) == 2 and bias:
                candidates.add(bias[0] == shape[1])
    if not candidates and weight.removesuffix("weight") + "bias" not in shapes and not flag:
        return False  # A Conv1D always has a bias.
    candidates = candidates or {flag, *known.values()}
    if len(candidates) > 1:
        raise UnsupportedError(
            f"The model mixes Linear and Conv1D layers, and nothing says which the square {weight!r} is. "
            "Merge it with PEFT."
        )
    return candidates.pop()
