"""Safetensors files for tests: written by the library, or put together byte by byte."""

import json

import numpy as np
from safetensors.numpy import save_file

INDEX = "model.safetensors.index.json"
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"


def write_set(folder):
    """Two files and their index. Gives the arrays."""
    rng = np.random.default_rng(0)
    files = {
        FIRST: {"embed.weight": rng.standard_normal((16, 8), np.float32), "step": np.array(7)},
        SECOND: {
            "layers.0.weight": rng.standard_normal((8, 8)).astype(np.float16),
            "layers.0.weight.scale": rng.integers(0, 255, 8, np.uint8),
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, arrays in files.items():
        save_file(arrays, folder / name, {"format": "pt", "licence": "MIT"})
    weight_map = {key: name for name, arrays in files.items() for key in arrays}
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2))
    return files[FIRST] | files[SECOND]


def edit_index(folder, change):
    document = json.loads((folder / INDEX).read_text())
    change(document["weight_map"])
    (folder / INDEX).write_text(json.dumps(document))


def raw(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(dtype, shape, start, stop):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


def contents(arrays):
    """A form in which `==` compares dtypes, shapes and bits."""
    return {name: (x.dtype, x.shape, np.asarray(x).tobytes()) for name, x in arrays.items()}


def torch_contents(tensors):
    import torch

    return {
        name: (x.dtype, x.shape, x.reshape(-1).view(torch.uint8).numpy().tobytes())
        for name, x in tensors.items()
    }
