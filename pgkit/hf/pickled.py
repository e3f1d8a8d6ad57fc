"""`pytorch_model.bin`, read as a safetensors file is. No code in it is run."""

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path

import attrs
import torch
from torch import Tensor

from pgkit.hf.errors import PretrainedError

PICKLED, PICKLED_INDEX = "pytorch_model.bin", "pytorch_model.bin.index.json"
_DTYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.float64: "F64"}


@attrs.frozen(eq=False)
class _Slice:
    tensor: Tensor

    def __getitem__(self, index: tuple[slice, ...] | slice) -> Tensor:
        return self.tensor.detach()[index]

    def get_shape(self) -> list[int]:
        return list(self.tensor.shape)

    def get_dtype(self) -> str:
        return _DTYPES.get(self.tensor.dtype, str(self.tensor.dtype))


class PickledFile:
    """It is mapped, so that a rank reads only its slices, unless torch 1.5 or older wrote it."""

    def __init__(self, path: Path) -> None:
        try:
            held = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except (OSError, EOFError, KeyError, IndexError, RuntimeError, pickle.PickleError) as error:
            raise PretrainedError(
                f"Cannot read {path} as plain tensors ({type(error).__name__}). Download or copy "
                "it again, or give safetensors files."
            ) from error
        if not isinstance(held, Mapping) or not all(isinstance(v, Tensor) for v in held.values()):
            raise PretrainedError(f"{path} holds no state dict. Save the model with transformers.")
        self._tensors: Mapping[str, Tensor] = held

    def keys(self) -> list[str]:
        return list(self._tensors)

    def get_slice(self, name: str) -> _Slice:
        return _Slice(self._tensors[name])
