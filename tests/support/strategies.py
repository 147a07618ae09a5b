"""Hypothesis strategies for arrays, names, trees and indexes."""

import datetime
from collections import Counter, OrderedDict, deque
from zoneinfo import ZoneInfo

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from support import ALL_TYPES, CODECS, random_bits

shapes = st.one_of(
    hnp.array_shapes(min_dims=0, max_dims=5, min_side=0, max_side=4),
    hnp.array_shapes(min_dims=1, max_dims=2, min_side=20, max_side=90),
    hnp.array_shapes(min_dims=3, max_dims=3, min_side=5, max_side=14),
    st.tuples(st.integers(300, 9000)),
)

save_options = st.fixed_dictionaries(
    {"codec": st.sampled_from(CODECS), "chunk_size": st.sampled_from([None, 300, 777, 4096, 10_000])}
)


@st.composite
def arrays(draw, shapes=shapes):
    dtype, shape = draw(st.sampled_from(ALL_TYPES)), draw(shapes)
    array = random_bits(dtype, shape, draw(st.integers(0, 99)), draw(st.sampled_from([1, 3, 256])))
    if shape and draw(st.booleans()):
        array = array[tuple(slice(None, None, draw(st.sampled_from([1, -1, 2, -3]))) for _ in shape)]
        array = array.transpose(draw(st.permutations(range(len(shape)))))
    return np.broadcast_to(array, (2, *array.shape)) if draw(st.integers(0, 9)) == 0 else array


_AWKWARD = ["", "a", "A", "a/b", "a/B", "a/b/c", "/", "a/", "/a", ".", "..", "../up", "zarr.json", "a/zarr.json"]
_AWKWARD += ["__tsckpt__", "__tsckpt__/manifest.json", "a/c.0", "c", ".zarray", "x.__lock", "$tensor", "7", "a\\b"]
_AWKWARD += ["x" * 300, "d/" * 500, "\0", "\ud800", "PK\x05\x06", "é", "e\u0301", "a b", "%41", "\n"]
names = st.one_of(st.sampled_from(_AWKWARD), st.text(st.characters(), max_size=12))

_ZONES = [datetime.UTC, datetime.timezone(datetime.timedelta(hours=-3, seconds=7)), ZoneInfo("Europe/Paris")]
_keys = st.one_of(names, st.integers(), st.none(), st.binary(max_size=3), st.tuples(st.integers(), st.booleans()))
plain_values = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**130), 2**130),
    st.floats(),
    st.complex_numbers(),
    names,
    st.binary(max_size=20),
    st.builds(lambda array: array[()], arrays(st.just(())).filter(lambda array: not array.ndim)),
    st.frozensets(st.integers(), max_size=3),
    st.builds(Counter, st.lists(st.integers(0, 5), max_size=4)),
    st.one_of(
        st.dates(),
        st.timedeltas(),
        st.datetimes(timezones=st.none() | st.sampled_from(_ZONES)),
        st.times(timezones=st.none() | st.sampled_from(_ZONES)),
        st.builds(range, st.integers(), st.integers(), st.integers().filter(bool)),
        st.builds(deque, st.lists(st.integers(), max_size=3), st.none() | st.integers(0, 3)),
        st.sampled_from(ALL_TYPES),
    ),
)


def trees(leaves):
    def branches(children):
        mappings = st.dictionaries(_keys, children, max_size=4)
        sequences = st.lists(children, max_size=4)
        return st.one_of(sequences, sequences.map(tuple), mappings, mappings.map(OrderedDict))

    return st.recursive(leaves, branches, max_leaves=12)


@st.composite
def indexes(draw, shape):
    """Any mix of what NumPy takes, valid for the shape or not."""
    items, axis = [], 0
    points = draw(st.sampled_from([(0,), (1,), (3,), (5,), (2, 3), (2, 1)]))
    for _ in range(draw(st.integers(0, len(shape) + 2))):
        length = shape[axis] if axis < len(shape) else 1
        positions = st.integers(-length, max(0, length - 1))
        kind = draw(st.sampled_from(["int", "slice", "slice", "list", "array", "mask", "None", "...", "bool"]))
        if kind == "int":
            items.append(draw(positions | st.integers(-length - 1, length)))
        elif kind == "slice":
            bound = st.none() | st.integers(-length - 2, length + 2)
            items.append(slice(draw(bound), draw(bound), draw(st.sampled_from([None, None, 1, 2, 5, -1, -2, -7]))))
        elif kind in ("list", "array"):
            chosen = draw(hnp.arrays(np.int64, points, elements=positions))
            items.append(chosen.tolist() if kind == "list" else chosen)
        elif kind == "mask":
            items.append(draw(hnp.arrays(bool, shape[axis : axis + draw(st.integers(1, 2))])))
            axis += items[-1].ndim - 1
        else:
            items.append({"None": None, "...": ..., "bool": draw(st.booleans())}[kind])
            axis -= 1
        axis += 1
    return items[0] if len(items) == 1 and draw(st.booleans()) else tuple(items)
