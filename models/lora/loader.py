"""Reads an adapter's update of each module, as a worker builds its part of the model."""

from functools import cached_property

import torch
from torch import Tensor

from eyrie.models.backends.lora import LoraUpdate
from eyrie.models.errors import AdapterError
from eyrie.models.loading.tensor_files import TensorFiles
from eyrie.models.loading.weights import Weights
from eyrie.models.lora.adapter import Adapter
from eyrie.models.lora.config import MERGE_ADVICE
from eyrie.models.lora.tensor_names import BASE_COPY, MAGNITUDES, A, B
from eyrie.models.quantization.matrix import Matrix, to_dense

_ROWS_AT_ONCE = 1024  # a whole base matrix in float32 could take gigabytes


class AdapterLoader:
    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._applied: set[str] = set()

    def load(self, module: Weights, in_features: int, out_features: int) -> LoraUpdate | None:
        """The update of the whole module, if the adapter has one."""
        if not (found := self._adapter.modules.get(name := module.prefix.removesuffix("."))):
            return None
        if not self._applied and module.device_config.device.type != "meta":
            self._adapter.check_unchanged()
        self._applied.add(name)
        parts = {part: self._tensors[stored] for part, stored in found.tensor_names.items()}
        if (shape := [len(parts[B]), parts[A].shape[1]]) != [out_features, in_features]:
            raise self._refusal(
                f"it takes {name} to have shape {shape}, not {[out_features, in_features]}; "
                "serve it with the model that it was trained on"
            )
        if BASE_COPY in parts and not _is_same(parts[BASE_COPY], module["weight"]):
            raise self._refusal(f"its copy of {name} differs from the model's; {MERGE_ADVICE}")
        dtype = torch.promote_types(parts[A].dtype, parts[B].dtype)
        update = LoraUpdate(0, parts[A].to(dtype), parts[B].to(dtype), found.scale)
        if MAGNITUDES not in parts:
            return update
        base = module.linear_method.load(module, in_features, out_features).matrix
        return update._replace(gains=parts[MAGNITUDES].float() / _measure_rows(base, update))

    def check_all_applied(self) -> None:
        """Call it once the whole model is built."""
        if left := sorted(self._adapter.modules.keys() - self._applied):
            others = f" and {len(left) - 1} more" if left[1:] else ""
            raise self._refusal(
                f"it adapts {left[0]}{others}, which the model lacks or does not run as a plain "
                f"linear layer. Serve it with the model that it was trained on, or {MERGE_ADVICE}"
            )

    @cached_property
    def _tensors(self) -> TensorFiles:
        """A worker that needs none of them does not open the file, so its node may lack it."""
        return self._adapter.tensors()

    def _refusal(self, reason: str) -> AdapterError:
        return AdapterError(f"cannot serve the adapter {self._adapter.label}: {reason}")


def _measure_rows(base: Matrix, update: LoraUpdate) -> Tensor:
    """The length of each row of the updated matrix, which DoRA replaces with one of its own."""
    norms, a = update.b.new_empty(len(update.b), dtype=torch.float32), update.a.float()
    for start in () if a.is_meta else range(0, len(norms), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        updated = to_dense(base[rows]).float().addmm(update.b[rows].float(), a, alpha=update.scale)
        norms[rows] = updated.norm(dim=1).clamp(min=torch.finfo(torch.float32).eps)
    return norms


def _is_same(copy: Tensor, original: Tensor) -> bool:
    """But for rounding to 16 bits. A dry run can compare only their shapes."""
    if copy.shape != original.shape or copy.is_meta:
        return copy.shape == original.shape
    pairs = zip(copy.split(_ROWS_AT_ONCE), original.split(_ROWS_AT_ONCE), strict=True)
    return all(torch.allclose(x.float(), y.float(), rtol=2**-7, atol=1e-6) for x, y in pairs)
