"""`merge_lora`: a base with an adapter's updates added, computed as it is read."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection, Hashable
from typing import Any, NamedTuple

import numpy as np

from ...arrays.array import Array
from ...arrays.cast import cast, convert
from ...arrays.source import Source
from ...arrays.tensor_data import TensorData, same_values
from ...caching import cached_property
from ...errors import BaseMismatchError, CorruptError, MissingFileError, UnsupportedError
from ...foreign.folder import Folder, HasFolder, folder_of, home_of
from ...foreign.model_files import ADAPTER_CONFIG, FILES_KEY, is_model_file, is_tokenizer_file, unpack_files
from ...format.dtypes import NDArray
from ...format.encodings import Kind
from ...format.grid import Box
from ...format.tree import TensorRef, rebuild
from ...frameworks.registry import framework_named
from ...reading.checkpoint import AnySource, Checkpoint, open_any, opened
from ...reading.views import model_part
from ...storage.text import decode_text
from ..kept_files import folder_for, kept_metadata
from .config import LoraConfig, parse_config
from .placing import name_mapping, square_is_transposed
from .step import adapter_of_step

_PEFT_PREFIX = "base_model.model."
_WORD_EMBEDDING = re.compile(r"(?:^|[./])(?:embed_tokens|wte|word_embeddings|embed_in|shared|tok_embeddings)\.weight$")
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?:(?P<linear>[AB])\.weight|embedding_(?P<embedding>[AB]))")


class _Update(NamedTuple):
    """`scale * b @ a`, for a weight of the shape (out, in)."""

    a: Array
    b: Array
    scale: float
    embedding: bool

    @property
    def shape(self) -> tuple[int, int]:
        return self.b.shape[0], self.a.shape[1]


def _doubles(array: Array, box: Box | None = None) -> NDArray:
    return convert(array.values(box).view(array.dtype.numpy), np.dtype(np.float64))


class _MergedArray(Array):
    """It works in doubles, so that a slice rounds as the whole tensor does, whatever BLAS makes of its shape."""

    def __init__(self, weight: Array, update: _Update, transposed: bool) -> None:
        self.dtype, self.grid = weight.dtype, weight.grid
        self._weight = weight
        self._update = update
        self._transposed = transposed

    @cached_property
    def _parts(self) -> tuple[Array, NDArray, NDArray]:
        a, b = _doubles(self._update.a), _doubles(self._update.b) * self._update.scale
        return (self._weight.resident(), a.T, b.T) if self._transposed else (self._weight.resident(), b, a)

    def read_box(self, box: Box, out: NDArray) -> None:
        weight, left, right = self._parts
        merged = _doubles(weight, box) + left[box[0]] @ right[:, box[1]]
        out[...] = convert(merged, self.dtype.numpy).view(self.dtype.carrier)


class _MergedSource(Source, HasFolder):
    format = "merged"

    def __init__(
        self, base: Source, adapter: Source, config: LoraConfig, close: Callable[[], None] | None = None
    ) -> None:
        """Without `close` it owns both sources, as after it was sent to another process."""
        self._base, self._adapter, self._close = base, adapter, close
        factors = adapter_of_step(adapter) or model_part(adapter)
        self._is_step = factors is not adapter
        self.label = f"{base.label} + {adapter.label}"
        self.names, self.renamed = list(base.names), base.renamed
        self.home = home_of(base)
        self.reopen = (_MergedSource, (base, adapter, config))
        # Whole tensors from the adapter, by index. They break a tie, as PEFT's modules_to_save does.
        self._replaced: dict[int, TensorData] = {}
        # By the identity of the weight. A tied one changes under all its names.
        self._updates: dict[Hashable, list[tuple[_Update, bool]]] = {}
        # Names that the base's file left out because they were tied, each with the index of what it was tied to.
        self._hidden_ties: dict[str, int] = {}
        updates, saved = self._read_adapter(factors, config)
        to_base = name_mapping([f"{module}.weight" for module in updates], self._base)
        for name, data in sorted(
            saved.items(), key=lambda item: to_base(_unwrapped(item[0])) not in self._base.indexes
        ):
            self._replace(to_base(_unwrapped(name)), data, wrapped=name != _unwrapped(name))
        self._check_hidden_head([to_base(name) for name in saved], config)
        self._add_updates({to_base(f"{module}.weight"): update for module, update in updates.items()}, config)

    def _read_adapter(self, adapter: Source, config: LoraConfig) -> tuple[dict[str, _Update], dict[str, TensorData]]:
        """The update of each module, and the whole tensors."""
        saved = {}
        factors: dict[tuple[str, bool], dict[str, Array]] = {}
        for index, key in enumerate(adapter.names):
            name = key.removeprefix(_PEFT_PREFIX)
            if match := _FACTOR.fullmatch(name):
                pair = factors.setdefault((match["module"], bool(match["embedding"])), {})
                pair[match["linear"] or match["embedding"]] = adapter.tensor(index).dense()
            elif "lora_" in name or name == key:
                raise UnsupportedError(
                    f"{self._adapter.label!r} has {key!r}, which is no part of a plain LoRA. Merge it with PEFT."
                )
            else:
                saved[name] = adapter.tensor(index)
        if not factors:
            raise UnsupportedError(f"{self._adapter.label!r} has no LoRA factors. Check how the adapter was saved.")
        updates = {}
        for (module, embedding), pair in factors.items():
            if any(len(factor.shape) != 2 for factor in pair.values()):
                raise UnsupportedError(
                    f"The LoRA of {module!r} is for a convolution, which we do not compute. Merge it with PEFT."
                )
            if len(pair) != 2 or not pair["A"].shape[0] == pair["B"].shape[1] == config.rank(module) > 0:
                raise CorruptError(
                    f"{self._adapter.label!r} lacks two factors of rank {config.rank(module)} for {module!r}. "
                    f"Check that {ADAPTER_CONFIG} belongs to these weights."
                )
            updates[module] = _Update(pair["A"], pair["B"], config.scale(module), embedding)
        return updates, saved

    def _replace(self, name: str, data: TensorData, wrapped: bool) -> None:
        index = self._base.indexes.get(name)
        if index is None and wrapped:  # A layer of the base that its file lacks, so tied to one with these values.
            twins = (n for n in range(len(self._base.names)) if same_values(self._unmerged(n), data))
            if (twin := next(twins, None)) is None:
                raise BaseMismatchError(
                    f"{self._base.label!r} has no {name!r}, nor a tensor that it could be tied to. "
                    "Pass the model that the adapter was trained on."
                )
            self._hidden_ties[name] = twin
            return
        if index is None:  # A new head, or one that now breaks its tie.
            self._replaced[len(self.names)] = data
            self.names.append(name)
            return
        old = self._base.tensor(index)
        values = cast(data.dense(), old.dtype if old.dtype.kind == "float" else None)
        new = TensorData(Kind(old.kind.framework), (values,), (id(self), index))
        # A wrapped layer is the base's own module, so its ties hold, unless the adapter has other values for one.
        tied = [
            n
            for n in range(len(self._base.names))
            if wrapped and old.identity and self._base.tensor(n).identity == old.identity
            if n not in self._replaced or same_values(self._replaced[n], new)
        ]
        self._replaced |= dict.fromkeys([index, *tied], new)

    def _check_hidden_head(self, saved: list[str], config: LoraConfig) -> None:
        """PEFT leaves a tied head the old embedding. If the base's file has no head, we have no name for that."""
        files = unpack_files(self.metadata(), self._base.label)
        settings = files.get("config.json", b"")
        predicts_tokens = "LM" in (config.task_type or "") or re.search(rb'"\w+(LM|LMHeadModel|Generation)"', settings)
        if not predicts_tokens or re.search(rb'"tie_word_embeddings":\s*false', settings):
            return
        for name in saved:
            if name in self._base.indexes and _WORD_EMBEDDING.search(name):
                shape = self._base.tensor(self._base.indexes[name]).shape
                heads = (self._unmerged(n).shape for n, other in enumerate(self.names) if other != name)
                if not {shape, self._unmerged(self._base.indexes[name]).shape} & set(heads):
                    raise UnsupportedError(
                        f"The adapter replaces {name!r}, which is also the output head that {self._base.label!r} "
                        "leaves out. Pass the model's state_dict() as the base."
                    )

    def _add_updates(self, updates: dict[str, _Update], config: LoraConfig) -> None:
        indexes = {name: index for index, name in enumerate(self.names)} | self._hidden_ties
        shapes = {name: self._unmerged(index).shape for name, index in indexes.items()}
        for name, update in updates.items():
            data = self._unmerged(indexes[name]) if name in indexes else None
            if data is None or data.dtype.kind != "float" or data.shape not in (update.shape, update.shape[::-1]):
                found = "no such tensor" if data is None else f"{data.dtype.name} {data.shape}"
                raise BaseMismatchError(
                    f"{self._adapter.label!r} updates {name!r} by a matrix of {update.shape}, but {self._base.label!r} "
                    f"has {found}. Pass the model that the adapter was trained on."
                )
        linear = {name: update for name, update in updates.items() if not update.embedding}
        known = {name: shapes[name] != update.shape for name, update in linear.items() if len(set(update.shape)) == 2}
        for name, update in updates.items():
            if name in linear and name not in known:
                transposed = square_is_transposed(name, known, config.fan_in_fan_out, shapes)
            else:
                transposed = known.get(name, True)
            identity = self._unmerged(indexes[name]).identity or indexes[name]
            self._updates.setdefault(identity, []).append((update, transposed))

    def _unmerged(self, index: int) -> TensorData:
        return self._replaced.get(index) or self._base.tensor(index)

    def tensor(self, index: int) -> TensorData:
        data = self._unmerged(index)
        updates = self._updates.get(data.identity or index)
        if not updates:
            return data
        array = data.dense()
        for update, transposed in updates:
            array = _MergedArray(array, update, transposed)
        return TensorData(
            Kind(data.kind.framework, None, data.kind.lossy), (array,), (id(self), "merged", data.identity or index)
        )

    def tree(self) -> Any:
        tree, first = self._base.tree(), len(self._base.names)
        if len(self.names) == first:
            return tree
        if not isinstance(tree, dict):
            raise UnsupportedError(
                f"The adapter adds {self.names[first]!r}, but the base is no mapping. Open it with prefix=."
            )
        added = {name: TensorRef(index) for index, name in enumerate(self.names[first:], first)}
        for name in added.keys() & tree.keys():
            raise BaseMismatchError(f"The adapter adds {name!r}, but the base has a plain value or a branch there.")
        return rebuild(tree, [*tree.items(), *added.items()])

    def metadata(self) -> dict[Any, Any]:
        """A training step brings the tokenizer that it was trained with, which may have a new template or tokens."""
        metadata = kept_metadata(self._base)
        trained = kept_metadata(self._adapter)[FILES_KEY] if self._is_step else {}
        if files := {name: data for name, data in trained.items() if name != ADAPTER_CONFIG}:
            has_tokenizer = any(map(is_tokenizer_file, files))
            kept = metadata.get(FILES_KEY, {}).items()
            metadata[FILES_KEY] = {n: data for n, data in kept if not (has_tokenizer and is_tokenizer_file(n))} | files
        return metadata

    def folder(self) -> Folder:
        in_metadata = self.metadata().get(FILES_KEY, ())
        folder = folder_for(self._base, exact=False).without(in_metadata.__contains__, asked=True)
        has_tokenizer = self._is_step and any(map(is_tokenizer_file, kept_metadata(self._adapter)[FILES_KEY]))
        return folder.without(lambda name: has_tokenizer and is_model_file(name) and is_tokenizer_file(name))

    def left_out(self, kept: Collection[str]) -> list[str]:
        # PEFT writes a model card beside every adapter, and the merged model has no use for it.
        of_adapter = self._adapter.left_out([ADAPTER_CONFIG, "README.md"])
        return self._base.left_out([*kept, *folder_of(self._base).files]) + of_adapter

    def stored_bytes(self) -> int:
        return self._base.stored_bytes() + self._adapter.stored_bytes()

    def paths(self) -> set[str]:
        return self._base.paths() | self._adapter.paths()

    def close(self) -> None:
        for close in [self._close] if self._close else [self._base.close, self._adapter.close]:
            close()


def _unwrapped(name: str) -> str:
    return name.replace(".base_layer.", ".")


def merge_lora(base: Any, adapter: AnySource, *, framework: str | None = "numpy") -> Checkpoint:
    """Open `base` as if the PEFT LoRA `adapter` had been merged into it, and return a `Checkpoint`.

    Nothing is computed until it is read: pass it to `convert` or `save` to merge as a stream, or to `load`. `base` is
    any source or a state in memory. `adapter` is an adapter's folder, a checkpoint converted from one, or a training
    step or run, whose tokenizer and trained weights then replace the base's. `framework` is what reads return.

    It handles Linear, Conv1D and embedding layers, rank and alpha patterns, rsLoRA, trained biases and
    `modules_to_save`. Other variants, convolutions, unknown settings, and a saved embedding whose tied head the base
    leaves out are refused by name. An adapter for another base raises `BaseMismatchError`.

    As in PEFT, an update to a tied weight changes it under all its names, while a saved module breaks the tie. So does
    a base that holds the two as separate copies, as our safetensors export does. In both cases set
    `tie_word_embeddings` to false in the merged config. For a resized vocabulary, the base's config needs the new
    `vocab_size`.
    """
    if framework is not None:
        framework_named(framework)
    sources = contextlib.ExitStack()
    try:
        factors, weights = sources.enter_context(opened(adapter)), sources.enter_context(open_any(base, "base"))
        return Checkpoint(_MergedSource(weights, factors, _config_of(factors), sources.close), framework)
    except BaseException:
        sources.close()
        raise


def _config_of(adapter: Source) -> LoraConfig:
    label = adapter.label
    files = unpack_files(kept_metadata(adapter), label)
    if ADAPTER_CONFIG not in files:
        raise MissingFileError(f"{label!r} comes with no {ADAPTER_CONFIG}. Pass an adapter's whole folder or step.")
    return parse_config(decode_text(files[ADAPTER_CONFIG], f"{label}/{ADAPTER_CONFIG}"), label)
