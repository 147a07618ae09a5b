"""Fills a torch module as its `load_state_dict` would: through its hooks where it has any, and else as a stream."""

from __future__ import annotations

import copy
import sys
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from ..errors import UnsupportedError, UsageError
from ..format.grid import Shape
from ..state.fit import FitReport, compare
from ..state.live import describe_tensor, is_tensor
from ..state.matching import NameMatcher
from ..state.modules import (
    backup,
    entries_of,
    hooked_parts,
    is_offloaded,
    may_be_data_parallel,
    replace_tensors,
    shape_of,
)
from .fill import UNCHANGED, Fill, FillPlan, conflict


class ModuleFill:
    """Made, it has changed nothing. `run_hooks` can still be undone, and `plan.run` then writes the rest."""

    def __init__(
        self, model: Any, saved: Mapping[str, Any], read: Callable[[Any], Any], all_saved: Collection[str] = ()
    ) -> None:
        """The tensors in `saved` may be lazy, and `read` gives their values. `all_saved` is before any prefix."""
        self._model, self._read, self._all_saved = model, read, all_saved
        self._entries, self._parts = entries_of(model), hooked_parts(model)
        names = NameMatcher(self._entries).rewrapped(saved, may_be_data_parallel(model))
        self._saved = {names[name]: value for name, value in saved.items()}
        self._versions = getattr(saved, "_metadata", None) if list(self._saved) == list(saved) else None
        own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
        # The names of each distinct tensor. Other entries are computed, and only the model can take them back.
        self._ties: dict[int, list[str]] = {}
        for name, value in self._entries.items():
            if id(value) in own and shape_of(value) is not None:
                self._ties.setdefault(id(value), []).append(name)
        self.report = self._compare(self._entries)
        # One saved name serves all the names of a tied tensor.
        self._served = {
            name: self._saved[found]
            for names in self._ties.values()
            for found in names
            if found in self._saved and found not in self.report.misshapen
            for name in names
        } | self._saved
        self.plan = FillPlan()
        self._streamed: set[str] = set()
        self._new: dict[int, Any] = {}
        self.undo: Callable[[], None] = lambda: None

    def _compare(self, entries: Mapping[str, Any]) -> FitReport:
        wanted = {name: None if _is_extra_state(name) else shape_of(value) for name, value in entries.items()}
        saved = {name: _saved_shape(value) for name, value in self._saved.items()}
        saved |= {name: () for name, shape in saved.items() if shape == (1,) and wanted.get(name) == ()}  # As in torch.
        return compare(wanted, saved, self._ties.values(), self._all_saved)

    def _is_hooked(self, name: str) -> bool:
        return name.startswith(tuple(self._parts))

    @property
    def certain_report(self) -> FitReport:
        """The misfits that no hook can mend."""
        report = self.report
        return replace(
            report,
            missing=tuple(name for name in report.missing if not self._is_hooked(name)),
            unexpected=tuple(name for name in report.unexpected if not self._is_hooked(name)),
            misshapen={name: shapes for name, shapes in report.misshapen.items() if not self._is_hooked(name)},
        )

    @property
    def loads_anything(self) -> bool:
        return not self._entries or bool(self._entries.keys() - {*self.report.missing, *self.report.misshapen})

    def prepare(self, device: Any, refuse: bool) -> None:
        """Plan the stream. Without `refuse`, values that torch would lose in silence give warnings and not errors."""
        if is_offloaded(self._model):
            raise UnsupportedError(
                f"accelerate has offloaded the model, and would go on using its old weights. {UNCHANGED} "
                "Load before you offload, or call accelerate.hooks.remove_hook_from_module(model, recurse=True)."
            )
        for names in self._ties.values():
            found = [name for name in names if name in self._saved and name not in self.report.misshapen]
            tensor = self._entries[names[0]]
            if not found:
                continue
            if tensor.is_meta:
                tensor = self._new.setdefault(id(tensor), _made_like(tensor, device))
            streams = not (tensor.is_sparse or any(map(self._is_hooked, names)))
            streams &= all(_saved_shape(self._saved[name]) == shape_of(tensor) for name in found)
            self._streamed.update(names if streams else ())
            for name in found if streams or len(found) > 1 else ():
                self._add(name, tensor, streams, refuse)

    def _add(self, name: str, tensor: Any, streams: bool, refuse: bool) -> None:
        try:
            fill = Fill.of(repr(name), describe_tensor(self._saved[name]), tensor, writes=streams)
        except UnsupportedError as error:
            if not streams:
                return
            raise UnsupportedError(f"Cannot load {name!r} in place: {error} {UNCHANGED}") from None
        if streams and not fill.type_fits():
            cause = f"{name!r} was saved as {fill.saved.dtype.name}, which the model's {tensor.dtype} cannot hold."
            if refuse:
                raise UsageError(f"{cause} {UNCHANGED}")
            self.plan.warnings.append(f"{cause} Give it another type.")
        if earlier := self.plan.add(fill):
            if refuse:
                raise UsageError(
                    f"{earlier.name} and {name!r} are one tensor in the model, but were saved with different values. "
                    f"{UNCHANGED} Untie them in the model."
                )
            self.plan.warnings.append(conflict(earlier.name, fill.name))

    def run_hooks(self) -> None:
        """Give `load_state_dict` all that is not streamed, and bring `report` up to date. On an error, call `undo`."""
        skipped = {*self._streamed, *self.certain_report.misshapen, *self.certain_report.unexpected}
        rest = {name: value for name, value in self._served.items() if name not in skipped}
        values = self._read(rest) if rest else {}
        if not (values or self._new):
            return
        others = {name.rpartition(".")[0] for name in values if not (self._is_hooked(name) or _is_extra_state(name))}
        self.undo = backup(self._model, [*self._parts.values(), *map(self._model.get_submodule, others)])
        replace_tensors(self._model, self._new)
        if values:
            self._hand_over(values)

    def _hand_over(self, values: dict[str, Any]) -> None:
        try:
            keys, misshapen = self._load_state_dict(values), {}
        except Exception as error:
            # torch tells of shapes only in words. By now the hooks have resized what they can.
            misshapen = {n: s for n, s in self._compare(entries_of(self._model)).misshapen.items() if n in values}
            if not misshapen:
                raise UsageError(f"The model's load_state_dict fails. {UNCHANGED} {error}") from error
            values = {name: value for name, value in values.items() if name not in misshapen}
            keys = self._load_state_dict(values)
        unexpected = list(getattr(keys, "unexpected_keys", ()))
        if ignored := [name for name in unexpected if name in self._entries]:
            raise UsageError(
                f"The model's load_state_dict does not take {ignored[:3]}, which its state_dict gives. {UNCHANGED} "
                "Pass the module that has these weights, or build the model anew from them."
            )
        missing = getattr(keys, "missing_keys", self.report.missing)
        certain = self.certain_report
        self.report = replace(
            certain,
            missing=(*certain.missing, *(name for name in missing if self._is_hooked(name) and name not in misshapen)),
            unexpected=(*certain.unexpected, *unexpected),
            misshapen=certain.misshapen | misshapen,
        )
        if not self.report.missing:
            self.report = replace(self.report, suggested_prefix=None, suggested_submodule=None)
        for name, tensor in entries_of(self._model).items():
            if _are_cast(values.get(name), tensor):
                self.plan.note_cast(repr(name), values[name], tensor)

    def _load_state_dict(self, values: dict[str, Any]) -> Any:
        state: Any = OrderedDict(values)
        state._metadata = self._versions
        if self._versions is None:
            # With no version a module takes its oldest layout, which suits one whose entries are not all there.
            lacking = {name.rpartition(".")[0] for name in self.report.missing}
            state._metadata = {n: v for n, v in getattr(self._entries, "_metadata", {}).items() if n not in lacking}
        return self._model.load_state_dict(state, strict=False)

    def try_hooks(self) -> FitReport:
        """The report that `run_hooks` would give. The hooks run on a copy, and only if the names or shapes differ."""
        if self.report == self.certain_report:
            return self.report
        plain = {id(t): t for t in (*self._model.parameters(), *self._model.buffers())}
        for part in self._parts.values():
            for tensor in (*part.parameters(), *part.buffers()):
                plain.pop(id(tensor), None)
        trial = copy.copy(self)
        try:
            trial._model = copy.deepcopy(self._model, plain)
            trial._streamed = {name for name in self._entries if not self._is_hooked(name)}
            trial.run_hooks()
        except Exception:  # It cannot be copied, or the base is missing. The names and shapes stand.
            return self.report
        return trial.report


def _is_extra_state(name: str) -> bool:
    return name.rpartition(".")[2] == "_extra_state"


def _saved_shape(value: Any) -> Shape | None:
    torch = sys.modules["torch"]
    return describe_tensor(value).shape if is_tensor(value) and not torch.is_tensor(value) else shape_of(value)


def _are_cast(values: Any, tensor: Any) -> bool:
    if shape_of(values) is None or shape_of(values) != shape_of(tensor) or values.dtype == tensor.dtype:
        return False
    torch = sys.modules["torch"]
    return all(
        type(t.data) is torch.Tensor and not (t.is_meta or t.is_sparse or t.is_quantized) for t in (values, tensor)
    )


def _made_like(template: Any, device: Any) -> Any:
    torch = sys.modules["torch"]
    tensor = torch.empty_like(template, device=device or "cpu", requires_grad=False)
    if isinstance(template, torch.nn.Parameter):
        tensor = torch.nn.Parameter(tensor, template.requires_grad)
    vars(tensor).update(vars(template))
    return tensor
