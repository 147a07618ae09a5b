"""A source as it is after the lossy steps of some rules. Each tensor is computed when it is first read."""

from __future__ import annotations

import math
import threading
from collections.abc import Hashable
from functools import partial
from typing import Any

from ..arrays.array import Array, DeferredArray
from ..arrays.source import Source, tied_names
from ..arrays.tensor_data import TensorData
from ..codecs.mantissa import MANTISSA_BITS
from ..errors import UnsupportedError, UsageError, naming_tensor
from ..foreign.gguf_blocks import as_floats
from ..format.dtypes import NDArray, cast_target
from ..format.encodings import CAST_FROM, Kind, Quantized
from ..parallel import Workers
from .pruning import Cut, find_cut
from .rounding import RoundedArray
from .rules import Rule, RuleList, is_lossy
from .transform import Steps, TensorLoss, transform

_DEFAULT_GROUP = 64
# float16 zeroes a few values of most models' weights, but nearly all of Adam's second moments.
NEGLIGIBLE_UNDERFLOW = 0.01


def can_change(data: TensorData) -> bool:
    """Integers, booleans, complex numbers, 0-d counters, sparse and packed tensors are left alone."""
    dense = data.kind.encoding is None or isinstance(data.kind.encoding, Quantized)
    return (
        dense
        and data.dtype.kind == "float"
        and data.dtype.name != "float8_e8m0fnu"
        and bool(data.shape and data.nbytes)
    )


class LossySource(Source):
    def __init__(self, source: Source, rules: RuleList, threads: int | None = None, whole: bool = True) -> None:
        """`whole` says that `source` is all of the state, and not one part that a Writer was given."""
        self.format, self.label, self.names = source.format, source.label, source.names
        # By the first name of each tensor that has been computed.
        self.losses: dict[str, TensorLoss] = {}
        self._source = source
        self._threads = threads
        self._lock = threading.Lock()
        # Only the latest tensor is kept.
        self._computed: tuple[str, list[NDArray]] | None = None
        self._model_cuts: dict[Rule, Cut] = {}
        self._members: dict[Rule, list[Array]] = {}
        self._changed: dict[str, TensorData] = {}
        rules.survey(source)
        tensors = tied_names(source)
        self._ties = [names for names, _ in tensors if names[1:]]
        for names, data in tensors:
            rule = rules.rule_for(names, data)
            data = as_floats(data) if rule and rule.dtype else data
            if rule is None or not is_lossy(rule) or not can_change(data):
                continue
            if rule.bits:
                rules.note_quantized(names[0])
            if rule.prune_scope == "model" and not whole:
                raise UsageError(
                    "A Writer cannot prune over the whole model, which it never sees. Use save or convert."
                )
            rules.mark_effective(rule)
            self._members.setdefault(rule, []).append(data.dense())
            self._changed |= dict.fromkeys(names, self._describe(names[0], data, rule))

    def _describe(self, name: str, data: TensorData, rule: Rule) -> TensorData:
        dtype, shape, quantized = cast_target(rule.dtype) or data.dtype, data.shape, None
        changes = []
        if rule.prune is not None:
            changes.append(f"pruned to {rule.prune:g} of the {rule.prune_scope}")
        if rule.prune_below is not None:
            changes.append(f"pruned below {rule.prune_below:g}")
        if dtype is not data.dtype:
            changes.append(CAST_FROM + data.dtype.name)
        if rule.bits is not None:
            per_channel = math.prod(shape[1:] or shape)
            group = per_channel if rule.group_size == "channel" else int(rule.group_size or _DEFAULT_GROUP)
            quantized = Quantized(dtype.name, shape, rule.bits, min(group, math.prod(shape)))
            if quantized != data.kind.encoding or changes:
                changes.append(f"quantized to {rule.bits} bits")
        kept = rule.mantissa_bits if (rule.mantissa_bits or 64) < MANTISSA_BITS.get(dtype.name, 0) else None
        rounded = f"rounded to {kept} bit{'s' * (kept != 1)} of mantissa"
        identity: Hashable = (id(self), name)
        if not changes:
            if kept is None or data.kind.lossy[-1:] == (rounded,):
                return data
            kind = Kind(data.kind.framework, None, (*data.kind.lossy, rounded))
            return TensorData(kind, (RoundedArray(data.dense(), kept),), identity)
        if kept is not None:
            changes.append(rounded)
        steps = Steps(dtype, quantized, None, rule.prune_below, kept)
        arrays = tuple(
            DeferredArray(partial(self._fetch, name, data, rule, steps, number), array_shape, array_dtype)
            for number, (array_shape, array_dtype) in enumerate(steps.stored_arrays(shape))
        )
        return TensorData(Kind(data.kind.framework, quantized, (*data.kind.lossy, *changes)), arrays, identity)

    def _fetch(self, name: str, data: TensorData, rule: Rule, steps: Steps, number: int) -> NDArray:
        with self._lock:
            if self._computed is None or self._computed[0] != name:
                self._computed = None
                with Workers(self._threads) as workers:
                    array = data.dense().resident()
                    steps = steps._replace(cut=self._cut(array, rule, workers))
                    try:
                        outputs, self.losses[name] = transform(array, steps, workers)
                    except UnsupportedError as error:
                        raise naming_tensor(error, "quantize", name) from None
                self._computed = (name, outputs)
            return self._computed[1][number]

    def _cut(self, array: Array, rule: Rule, workers: Workers) -> Cut | None:
        if rule.prune is None:
            return None
        if rule.prune_scope == "tensor":
            return find_cut([array], rule.prune, workers)
        if rule not in self._model_cuts:
            self._model_cuts[rule] = find_cut(self._members[rule], rule.prune, workers)
        return self._model_cuts[rule]

    def tensor(self, index: int) -> TensorData:
        return self._changed.get(self.names[index]) or self._source.tensor(index)

    def part_names(self) -> set[str]:
        return self._source.part_names()

    def ties(self) -> list[list[str]]:
        return self._ties

    def tree(self) -> Any:
        return self._source.tree()

    def stored_bytes(self) -> int:
        return self._source.stored_bytes()

    def paths(self) -> set[str]:
        return self._source.paths()

    def close(self) -> None:
        self._computed = None


def cast_warnings(losses: dict[str, TensorLoss]) -> list[str]:
    """Of values that left the range of their new type, at either end."""
    messages = []
    if clamped := {name: loss.overflowed for name, loss in losses.items() if loss.overflowed}:
        messages.append(
            f"{sum(clamped.values()):,} values in {list(clamped)[:5]} overflowed their new type, and were clamped to "
            "its largest. Exclude those tensors from the rule, or cast to a wider type."
        )
    if zeroed := {name: loss for name, loss in losses.items() if loss.underflowed_fraction > NEGLIGIBLE_UNDERFLOW}:
        worst = sorted(zeroed, key=lambda name: -zeroed[name].underflowed_fraction)
        more = f" and {len(worst) - 5:,} more tensors" if worst[5:] else ""
        messages.append(
            f"{sum(loss.underflowed for loss in zeroed.values()):,} values in {worst[:5]}{more} underflowed their new "
            f"type and became zero, up to {zeroed[worst[0]].underflowed_fraction:.0%} of a tensor's nonzero values. "
            "Exclude those tensors from the rule, or cast to a type with a wider range, such as bfloat16."
        )
    return messages
