"""`make demo`: convert a real model, read one tensor lazily, verify the file, and open it with stock zarr-python."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import zarr

import tensorstore_ckpt as tc

MODEL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
TENSOR = "model.embed_tokens.weight"


def tsckpt(*arguments: str) -> None:
    print(f"\n$ tsckpt {' '.join(arguments)}", flush=True)
    subprocess.run([sys.executable, "-m", "tensorstore_ckpt", *arguments], check=True)


def fetch(folder: Path) -> str:
    print(f"Fetching {MODEL} (269 MB, kept in the Hub's cache).", flush=True)
    try:
        tc.open(MODEL).close()
        return MODEL
    except (tc.StorageError, tc.NotFoundError) as error:
        print(f"{error}\nOffline: the demo goes on with made-up weights.")
    random = np.random.default_rng(0)
    shapes = {TENSOR: (8192, 576)} | {f"model.layers.{layer}.mlp.up_proj.weight": (1536, 576) for layer in range(8)}
    path = str(folder / "made-up.tsckpt")
    state = {name: random.normal(0, 0.02, shape).astype(ml_dtypes.bfloat16) for name, shape in shapes.items()}
    tc.save(state, path, codec="none")
    return path


def main() -> None:
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "build/demo")
    source, path = fetch(folder), str(folder / "model.tsckpt")
    tsckpt("convert", source, path)
    tsckpt("info", path)

    print("\nOpening it lazily and reading one row of one tensor:")
    with tc.open(path) as checkpoint:
        print(checkpoint[TENSOR])
        row = checkpoint[TENSOR][1000]
        print(row[:6])

    tsckpt("verify", path)
    tsckpt("diff", source, path)

    print(f"\nThe same row through zarr-python {zarr.__version__}, with no code of ours:")
    with zarr.storage.ZipStore(path) as store:
        stock = zarr.open_group(store, mode="r")[TENSOR][1000].view(ml_dtypes.bfloat16)
    print(stock[:6])
    if stock.tobytes() != row.tobytes():
        raise SystemExit("zarr-python read other values.")
    print("Both agree bit for bit.")


if __name__ == "__main__":
    main()
