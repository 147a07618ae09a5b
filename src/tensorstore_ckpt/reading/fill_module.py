"""Fills a torch module as its `load_state_dict` would: as a stream where it is plain, and else through its hooks."""

from __future__ import annotations

import sys
import warnings
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from ..errors import CheckpointError, UnsupportedError, UsageError
from ..format.composites import SUBCLASS, Composite, composite_of, is_wrapper
from ..format.grid import Shape
from ..state import modules
from ..state.fit import FitReport, compare
from ..state.live import describe_tensor, is_tensor
from ..state.matching import NameMatcher, bare_module_name, unwrapped
from ..state.modules import shape_of
from ..state.reviving import Reviver, has_stand_ins
from .fill import PARTLY_OVERWRITTEN, UNCHANGED, Fill, FillPlan, conflict, part_fills

_UNWRITTEN = 0xA5
_RETYPE = " Give it another type."


class ModuleFill:
    """`check` and `prepare` leave the model as it is. Then the plan is run, and `finish` does the rest."""

    def __init__(
        self, model: Any, saved: Mapping[str, Any], read: Callable[[Any], Any], all_saved: Collection[str] = ()
    ) -> None:
        """The tensors in `saved` may be lazy, and `read` gives their values. `all_saved` is before any prefix."""
        self._model, self._read, self._all_saved = model, read, all_saved
        self._entries = modules.entries_of(model)
        names = NameMatcher(self._entries).rewrapped(saved, modules.may_be_data_parallel(model))
        self._saved = {names[name]: value for name, value in saved.items()}
        # A subclass's tensor takes a saved record part by part. Anything else it must convert.
        dense = {id(self._entries.get(name)) for name, value in self._saved.items() if type(value) is not Composite}
        in_place = {id(value) for value in self._entries.values() if is_wrapper(value)} - dense
        self._converting, self._forgiving = modules.converting_parts(model, in_place), modules.forgiving_parts(model)
        self._versions = getattr(saved, "_metadata", None)
        if self._versions is not None and list(self._saved) != list(saved):
            bare = {bare_module_name(name): version for name, version in self._versions.items()}
            ours = (name for name, _ in model.named_modules(remove_duplicate=False))
            self._versions = {name: bare.get(bare_module_name(name), {}) for name in ours}
        own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
        # The names of each distinct tensor. Other entries are computed, and only the model can take them back.
        self._ties: dict[int, list[str]] = {}
        for name, value in self._entries.items():
            if id(value) in own and shape_of(value) is not None:
                self._ties.setdefault(id(value), []).append(name)
        self.report = self._by_names = self._compare(self._entries)
        # The entries that `load_state_dict` need not fill, because the stream does or nothing fits them.
        self._streamed = {
            name for names in self._ties.values() if not any(map(self._is_converted, names)) for name in names
        }
        # What takes the place of the tensors on the meta device, by their ids.
        self._new: dict[int, Any] = {}
        # Those of them that only a hook can fill, each with its version and the tensor that it replaces.
        self._blank: list[tuple[Any, int, Any]] = []

    def _compare(self, entries: Mapping[str, Any]) -> FitReport:
        wanted = {name: None if _is_extra_state(name) else shape_of(value) for name, value in entries.items()}
        saved = {name: _saved_shape(value) for name, value in self._saved.items()}
        saved |= {name: () for name, shape in saved.items() if shape == (1,) and wanted.get(name) == ()}  # As in torch.
        return compare(wanted, saved, self._ties.values(), self._all_saved)

    def _is_converted(self, name: str) -> bool:
        return name.startswith(tuple(self._converting))

    @property
    def loads_anything(self) -> bool:
        return not self._entries or bool(self._entries.keys() - {*self.report.missing, *self.report.misshapen})

    def check(self) -> FitReport:
        """Where names and shapes cannot tell what the model takes, its `load_state_dict` is tried, and undone."""
        report, parts = self.report, self._converting | self._forgiving
        misfits = (*report.missing, *report.unexpected, *report.misshapen)
        tied = {name for names in self._ties.values() for name in names}
        computed = [
            name for name in self._saved if name in self._entries and not (name in tied or _is_extra_state(name))
        ]
        renamed = set(unwrapped(tied).values()) - set(unwrapped(modules.tensor_names(self._model)).values())
        if computed or renamed or any(name.startswith(tuple(parts)) for name in misfits):
            tried = [*self._converting.values(), *self._forgiving.values()]
            with modules.undone(self._model, tried), warnings.catch_warnings(action="ignore"):
                self.report = self._try(self._values(trial=True))
        return self.report

    def _try(self, values: dict[str, Any]) -> FitReport:
        try:
            return self._hand_over(values, {}, UNCHANGED)
        except CheckpointError:
            raise
        except Exception as error:
            # torch tells of shapes only in words. By now the hooks have resized what they can.
            now = modules.entries_of(self._model)
            if misshapen := {n: s for n, s in self._compare(now).misshapen.items() if n not in self._streamed}:
                return self._hand_over(values | {name: now[name] for name in misshapen}, misshapen, UNCHANGED)
            if self.report.ok:
                raise UsageError(f"The model's load_state_dict fails. {UNCHANGED} {error}") from error
            return self.report

    def prepare(self, plan: FillPlan, label: Callable[[str], str], device: Any = None, refuse: bool = True) -> None:
        """Without `refuse`, values that torch would lose in silence give warnings and not errors."""
        if modules.is_offloaded(self._model):
            raise UnsupportedError(
                f"accelerate has offloaded the model, and would go on using its old weights. {UNCHANGED} "
                "Load before you offload, or call accelerate.hooks.remove_hook_from_module(model, recurse=True)."
            )
        self._plan, unfilled = plan, {*self.report.missing, *self.report.misshapen}
        for names in self._ties.values():
            found = [name for name in names if name in self._saved and name not in unfilled]
            tensor, streams = self._entries[names[0]], names[0] in self._streamed
            if tensor.is_meta and (found or not (streams or unfilled.intersection(names))):
                tensor = self._new.setdefault(id(tensor), _made_like(tensor, device))
                if not streams and not is_wrapper(tensor):
                    _bytes_of(tensor).fill_(_UNWRITTEN)
                    self._blank.append((tensor, _version(tensor), self._entries[names[0]]))
            alike = [name for name in found if _saved_shape(self._saved[name]) == shape_of(tensor)]
            records = {name: self._saved[name] for name in alike if type(self._saved[name]) is Composite}
            streams = streams and alike == found and not tensor.is_sparse
            streams = streams and all(record.kind == SUBCLASS for record in records.values())
            parts = [fill for n, record in records.items() for fill in part_fills(label(n), record, tensor, streams)]
            whole = [name for name in alike if name not in records]
            try:
                fills = [Fill.of(label(n), describe_tensor(self._saved[n]), tensor, writes=streams) for n in whole]
            except UnsupportedError as error:
                if refuse:
                    raise UnsupportedError(f"Cannot load {alike[0]!r} in place: {error} {UNCHANGED}") from None
                fills, streams = [], False
            if not streams:
                self._streamed.difference_update(names)
            for fill in (*fills, *parts):
                _add(plan, fill, refuse)

    def finish(self) -> None:
        """After the stream, so that every hook sees the new weights."""
        modules.replace_tensors(self._model, self._new)
        if not (self._converting or modules.post_hooks(self._model) or self._entries.keys() - self._streamed):
            return
        try:
            values = self._values(trial=False)
            report = self._hand_over(values, self.report.misshapen, "The checkpoint is loaded only in part.")
        except Exception as error:
            error.add_note(PARTLY_OVERWRITTEN)
            raise
        blank = {id(new): old for new, version, old in self._blank if _is_unwritten(new, version)}
        modules.replace_tensors(self._model, blank)
        untaken = {*report.unexpected, *(name for name in report.missing if name in self._entries)}
        if news := untaken - {*self.report.missing, *self.report.unexpected}:
            self._plan.warnings.append(f"The model's load_state_dict did not take {sorted(news)}. Check its hooks.")
        for name, tensor in modules.entries_of(self._model).items():
            if name not in self._streamed and _are_cast(values.get(name), tensor):
                self._plan.note_cast(repr(name), values[name], tensor)
                if _dropped_fractions(values[name], tensor):
                    self._plan.warnings.append(_cannot_hold(repr(name), values[name].dtype, tensor.dtype) + _RETYPE)

    def _values(self, trial: bool) -> dict[str, Any]:
        """The whole state, as torch would get it. A streamed entry is the model's own tensor, and is not read."""
        ties = self._ties.values()
        saved = {name: self._saved[n] for names in ties for n in names if n in self._saved for name in names}
        saved |= self._saved
        kept = self._streamed | (set() if trial else self.report.misshapen.keys())
        own = {name: self._new.get(id(self._entries[name]), self._entries[name]) for name in kept if name in saved}
        wanted = (name for name in saved if name not in own and (name in self._entries or self._is_converted(name)))
        read = self._read({name: saved[name] for name in wanted})
        if has_stand_ins(read):
            read = Reviver(self._entries).revived(read)
        if trial:  # A hook may change in place what it is given, which it will be given again.
            read = {name: _cloned(value) for name, value in read.items()}
        return {**saved, **own, **read}

    def _hand_over(self, values: dict[str, Any], misshapen: dict[str, tuple[Shape, Shape]], outcome: str) -> FitReport:
        state: Any = OrderedDict(values)
        state._metadata, before = self._versions, self._by_names
        if self._versions is None:
            # With no version a module takes its oldest layout. torch's own need it only if entries are lacking.
            lacking = {name.rpartition(".")[0] for name in before.missing}
            state._metadata = {n: v for n, v in modules.versions_of_torch(self._model).items() if n not in lacking}
        keys = modules.load_leniently(self._model, state)
        missing = list(getattr(keys, "missing_keys", before.missing))
        missing = list(NameMatcher(self._entries).rewrapped(missing, may_add_module=False).values())
        unexpected = getattr(keys, "unexpected_keys", before.unexpected)
        if ignored := [name for name in unexpected if name in self._entries]:
            raise UsageError(
                f"The model's load_state_dict does not take {ignored[:3]}, which its state_dict gives. {outcome} "
                "Pass the module that has these weights, or build the model anew from them."
            )
        unexpected = [*unexpected, *(name for name in before.unexpected if name not in values)]
        misshapen = {name: shapes for name, shapes in before.misshapen.items() if name in self._streamed} | misshapen
        return replace(
            before if missing else FitReport(),
            missing=tuple(missing),
            unexpected=tuple(unexpected),
            misshapen=misshapen,
        )


def _add(plan: FillPlan, fill: Fill, refuse: bool) -> None:
    if fill.writes and not fill.type_fits():
        cause = _cannot_hold(fill.name, fill.framework.dtype(fill.saved.dtype), fill.target.dtype)
        if refuse:
            raise UsageError(f"{cause} {UNCHANGED}")
        plan.warnings.append(cause + _RETYPE)
    if earlier := plan.add(fill):
        if refuse:
            raise UsageError(
                f"{earlier.name} and {fill.name} are one tensor in the model, but were saved with different values. "
                f"{UNCHANGED} Untie them in the model."
            )
        plan.warnings.append(conflict(earlier.name, fill.name))


def _cloned(value: Any) -> Any:
    """torch cannot clone the weights of a quantized embedding."""
    return value if shape_of(value) is None or value.is_quantized else value.clone()


def _cannot_hold(name: str, saved: Any, live: Any) -> str:
    return f"{name} was saved as {saved}, which the model's {live} cannot hold."


def _dropped_fractions(values: Any, tensor: Any) -> bool:
    """As torch's `copy_` does, and not a hook that quantizes."""
    if tensor.is_floating_point() or tensor.is_complex() or not values.is_floating_point():
        return False
    return bool(values.float().frac().any()) and values.to(tensor.device, tensor.dtype).equal(tensor.data)


def _is_extra_state(name: str) -> bool:
    return name.rpartition(".")[2] == "_extra_state"


def _saved_shape(value: Any) -> Shape | None:
    if type(value) is Composite:
        return value.shape
    torch = sys.modules["torch"]
    return describe_tensor(value).shape if is_tensor(value) and not torch.is_tensor(value) else shape_of(value)


def _are_cast(values: Any, tensor: Any) -> bool:
    if shape_of(values) is None or shape_of(values) != shape_of(tensor) or values.dtype == tensor.dtype:
        return False
    torch = sys.modules["torch"]
    dense = (type(t.data) is torch.Tensor and t.layout == torch.strided for t in (values, tensor))
    return all(dense) and not any(t.is_meta or t.is_quantized for t in (values, tensor))


def _made_like(template: Any, device: Any) -> Any:
    torch = sys.modules["torch"]
    if is_wrapper(template) and (record := composite_of(template)):
        from ..frameworks.torch_composites import built_like

        tensor = built_like(template, {name: _made_like(part, device) for name, part in record.parts.items()})
    else:
        tensor = torch.empty_like(template, device=device or "cpu", requires_grad=False)
    if isinstance(template, torch.nn.Parameter):
        tensor = torch.nn.Parameter(tensor, template.requires_grad)
    vars(tensor).update(vars(template) | vars(tensor))
    return tensor


def _bytes_of(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _version(tensor: Any) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def _is_unwritten(tensor: Any, version: int) -> bool:
    """A write through `.data` leaves the version as it is."""
    return tensor.numel() > 0 and _version(tensor) == version and bool(_bytes_of(tensor).eq(_UNWRITTEN).all())
