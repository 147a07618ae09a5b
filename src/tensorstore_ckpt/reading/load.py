"""`load` and `loads`: a whole state in memory."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from ..arrays.source import Source, flattened
from ..arrays.tensor_data import TensorData
from ..errors import UsageError, check_options, warn
from ..foreign.gguf_blocks import as_floats
from ..format.dtypes import DType, cast_target
from ..format.encodings import Packed, RandomKey
from ..format.tree import Keys, fill_refs, ref_indexes
from ..frameworks.base import Framework
from ..frameworks.registry import framework_named, framework_of
from ..lossy.rules import RuleList, Rules
from ..lossy.source import LossySource, cast_warnings
from ..progress import Progress, ProgressArgument
from ..state.reviving import has_stand_ins, revived
from ..storage.urls import StorageOptions
from .checkpoint import AnySource, opened
from .engine import Request, read_tensors, request_for
from .small_tensors import read_small
from .template import Beside, check_shape, restore
from .views import narrowed

# A process may hold about 65,000 mappings, so the small tensors of a very long list are read instead.
_MANY_MAPPINGS = 16_384
_WORTH_A_MAPPING = 1 << 20
# More than a stream holds, so that the threads do not run dry before each large tensor.
_AHEAD_BYTES = 256 << 20


def load(
    path: AnySource,
    framework: str | None = None,
    *,
    device: Any = None,
    dtype: Any = None,
    prefix: str | None = None,
    select: str | Iterable[str] | None = None,
    like: Any = None,
    mmap: bool = False,
    skip_unknown: bool = False,
    base: Any = None,
    rules: Rules = (),
    threads: int | None = None,
    progress: ProgressArgument = None,
    storage_options: StorageOptions = None,
) -> Any:
    """Read a saved state.

    Each tensor returns as the kind that was saved, on the CPU, unless `framework`, `device` or `like` says otherwise.
    `dtype` casts floating tensors with at least one axis. `prefix` picks a subtree, and `select` then keeps the tensors
    that match any of its patterns. `like` is a template whose NamedTuples, dataclasses and devices the result takes.
    With `mmap`, uncompressed tensors are copy-on-write views of the file and skip the checksums, but
    thousands of small ones are read, which is quicker.
    An object of an unknown class in a torch file is refused, or with `skip_unknown` left out with a warning.
    `base` and `storage_options` are as in `open`. The lossy options of `rules` apply as in `save`.
    """
    target = cast_target(dtype)
    if framework is not None:
        framework_named(framework)
    with (
        opened(path, base, storage_options=storage_options) as whole,
        with_rules(
            narrowed(flattened(whole) if whole.renamed else whole, prefix, select, skip_unknown), rules, threads
        ) as source,
    ):
        tree = source.tree()
        loading = _Loading(source, framework, device, target, mmap)
        if like is not None:
            # For each leaf in turn, the request that fills it.
            requests: list[int] = []
            restore(
                like,
                tree,
                lambda keys, ref, template: requests.append(loading.add(ref.index, template, keys)),
                build=lambda branch, items: None,  # The caller's classes may check what they are given.
            )
            in_turn = map(loading.read(threads, progress).__getitem__, requests)
            state = restore(like, tree, lambda keys, ref, template: next(in_turn))
        else:
            indexes = ref_indexes(tree)
            castable = [index for index in indexes if index not in loading.uncast] if loading.uncast else indexes
            values = read_small(source, castable, loading.destination, target)
            rest = {index: loading.add(index) for index in indexes if index not in values}
            read = loading.read(threads, progress, sum([value.nbytes for value in values.values()]) if progress else 0)
            values.update({index: read[request] for index, request in rest.items()})
            state = fill_refs(tree, values)
        return revived(state, like, source.label) if has_stand_ins(tree) else state


@contextmanager
def with_rules(source: Source, rules: Rules, threads: int | None = None) -> Iterator[Source]:
    """With the lossy steps of `rules` applied. A clean exit warns of overflow and of rules with no effect."""
    listed = RuleList(rules)
    if not listed:
        yield source
        return
    with closing(LossySource(source, listed, threads)) as changed:
        yield changed
    warn(listed.warnings() + cast_warnings(changed.losses), stacklevel=4)


class _Loading:
    """The requests of one load. Tied tensors share one."""

    def __init__(self, source: Source, framework: str | None, device: Any, dtype: DType | None, mmap: bool) -> None:
        self._source, self._framework, self._device, self._dtype, self._mmap = source, framework, device, dtype, mmap
        self._requests: list[Request] = []
        self._request_numbers: dict[Hashable, int] = {}
        self._devices: dict[str, Any] = {}
        self.uncast = {source.indexes[name] for name in source.part_names()} if dtype else set()

    def destination(self, saved_as: str) -> tuple[Framework, Any]:
        kind = framework_named(self._framework or saved_as)
        if kind.name not in self._devices:
            # NumPy arrays beside the tensors, such as an RNG state, stay where they can be.
            beside = kind.name == "numpy" and self._framework is None
            self._devices[kind.name] = None if beside else kind.device(self._device)
        return kind, self._devices[kind.name]

    def add(self, index: int, template: Any = None, keys: Keys = ()) -> int:
        """Returns the number of the tensor's request."""
        has_shape = not isinstance(template, Beside)
        template = template if has_shape else template.tensor
        data, template_kind = self._source.tensor(index), framework_of(template)
        kind, where = self.destination(template_kind.name if template_kind else data.kind.framework)
        if template_kind is not None:
            if has_shape:
                check_shape(keys, template, _shapes(as_floats(data) if self._dtype else data))
            where = kind.device_of(template) if self._device is None and kind is template_kind else where
        dtype = None if index in self.uncast else self._dtype
        key = (data.identity or index, kind.name, where, dtype)
        request = self._request_numbers.setdefault(key, len(self._requests))
        if request == len(self._requests):
            name = self._source.names[index]
            mapped = self._mmap and (request < _MANY_MAPPINGS or data.nbytes >= _WORTH_A_MAPPING)
            self._requests.append(request_for(name, data, kind, dtype, where, mapped))
        return request

    def read(self, threads: int | None, progress: ProgressArgument, done: int = 0) -> list[Any]:
        """`done` is the bytes that were read before, and count towards the progress."""
        if done:
            total = done + sum([request.nbytes for request in self._requests])
            with Progress(progress, "Loading", total) as counter:
                counter.advance(done)
                return self.read(threads, lambda more, _: counter.move_to(done + more, total))
        if list(self._devices) == ["numpy"]:
            framework_named("numpy").device(self._device)
        return [value for _, value in read_tensors(self._requests, threads, progress, "Loading", _AHEAD_BYTES)]


def loads(data: bytes | bytearray | memoryview, framework: str | None = None, **options: Any) -> Any:
    """`load` from the bytes that `dumps` returned."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise UsageError(f"loads takes bytes, not a {type(data).__name__}. For a path, use load.")
    check_options(options, load.__kwdefaults__ or {}, "loads")
    return load(data, framework, **options)


def _shapes(data: TensorData) -> tuple[tuple[int, ...], ...]:
    """The shapes that the frameworks give this tensor."""
    shape, encoding = data.shape, data.kind.encoding
    if isinstance(encoding, RandomKey):
        return shape[:-1], shape
    if isinstance(encoding, Packed) and shape:
        return shape, (*shape[:-1], shape[-1] // 2)
    return (shape,)
