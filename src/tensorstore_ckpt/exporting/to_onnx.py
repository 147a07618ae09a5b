"""An ONNX model with no nodes, whose initializers are the tensors and also its outputs."""

from __future__ import annotations

import os
import re
from typing import Any

from ..foreign.foreign import library
from ..foreign.notes import NOTES_KEY
from ..format.dtypes import from_numpy
from ..storage.commit import remove_quietly
from ..version import __version__
from .job import Job

# A Protobuf message is under 2 GiB.
_MOST_INLINE_BYTES = 2_000_000_000
_PAGE = 4096
# The oldest IR version and operator set with each type, so that older runtimes load what they can.
_USUAL_VERSIONS = (10, 21)
_LATER_VERSIONS = {"float4_e2m1fn": (11, 23), "float8_e8m0fnu": (12, 24), "int2": (13, 25), "uint2": (13, 25)}


def _type_codes(onnx: Any) -> dict[str, int]:
    codes = onnx.helper.get_all_tensor_dtypes()
    dtypes = {code: from_numpy(onnx.helper.tensor_dtype_to_np_dtype(code)) for code in codes}
    return {dtype.name: code for code, dtype in dtypes.items() if dtype is not None and dtype.bits != 6}


def _model_without_values(onnx: Any, job: Job) -> Any:
    codes = _type_codes(onnx)
    job.check_types(codes)
    job.check_names(lambda name: bool(name) or len(job.entries) == 1)
    job.copy_ties()
    job.make_dense()
    versions = [_LATER_VERSIONS.get(entry.dtype.name, _USUAL_VERSIONS) for entry in job.entries]
    ir_version, opset = max(versions, default=_USUAL_VERSIONS)
    model = onnx.ModelProto(ir_version=ir_version, producer_name=NOTES_KEY, producer_version=__version__)
    model.opset_import.add(domain="", version=opset)
    model.graph.name = "weights"
    named = {entry.name or "tensor": entry for entry in job.entries}
    for name, entry in named.items():
        model.graph.initializer.add(name=name, dims=entry.shape, data_type=codes[entry.dtype.name])
        model.graph.output.append(onnx.helper.make_tensor_value_info(name, codes[entry.dtype.name], entry.shape))
    metadata = job.text_metadata()
    if notes := job.notes({name: entry.tensor for name, entry in named.items()}):
        metadata[NOTES_KEY] = notes.decode()
    onnx.helper.set_model_props(model, metadata)
    return model


def _write_external_data(onnx: Any, job: Job, model: Any, path: str) -> None:
    with job.staged(path) as staged:
        output = staged.create()
        for proto, entry in zip(model.graph.initializer, job.entries, strict=True):
            if not entry.nbytes:  # ONNX reads a length of 0 as the rest of the file.
                proto.raw_data = b""
                continue
            output.write(bytes(-output.position % _PAGE))  # So that a runtime can map it.
            proto.data_location = onnx.TensorProto.EXTERNAL
            for key, value in (
                ("location", os.path.basename(path)),
                ("offset", output.position),
                ("length", entry.nbytes),
            ):
                proto.external_data.add(key=key, value=str(value))
            for block in job.packed_blocks(entry):
                output.write(block)


def write(job: Job) -> None:
    onnx = library("onnx", job.path)
    model = _model_without_values(onnx, job)
    folder, name = os.path.split(os.path.realpath(job.path))
    # A new name, so that the model that is being replaced keeps its own data until the last step.
    data_path = os.path.join(folder, f"{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:100]}.{job.write_id[:12]}.data")
    with job.staged() as staged:
        try:
            if model.ByteSize() + sum(entry.nbytes + 16 for entry in job.entries) > _MOST_INLINE_BYTES:
                _write_external_data(onnx, job, model, data_path)
            else:
                for proto, entry in zip(model.graph.initializer, job.entries, strict=True):
                    proto.raw_data = b"".join(block.data for block in job.packed_blocks(entry))
            output = staged.create()
            output.write(model.SerializeToString())
            output.drain()
        except BaseException:
            remove_quietly(data_path)
            raise
