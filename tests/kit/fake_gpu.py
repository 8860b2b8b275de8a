"""A CUDA GPU made of host memory, which refuses what a real one would and notes every wait.

A tensor is on the GPU if its storage is marked, so views follow their base and data-dependent
shapes still work. Kernels are checked but not run: what they would write stays zero.
"""

from contextlib import ExitStack, nullcontext
from traceback import extract_stack
from unittest.mock import Mock, patch

import pytest
import torch
from torch import Tag, Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

triton = pytest.importorskip("triton")

GPU = torch.device("cuda", 0)

_PROPERTIES = {"device": GPU, "is_cuda": True, "is_cpu": False}
_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_TAKE_ONLY_A_SHAPE = {"view_as", "expand_as", "reshape_as"}
_UNWRITTEN = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


class RefusedError(RuntimeError):
    """A real GPU would fail here."""


def is_on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "is_on_gpu", False)


class FakeGpu:
    """While it is entered, `GPU` can be used as a device."""

    def __init__(self):
        self.waits = []  # what made the host wait for the GPU, and where
        self.launches = []  # the kernels' names
        self.num_captures = 0
        self._is_capturing = False

    def __enter__(self):
        with ExitStack() as stack:
            kernel = triton.runtime.KernelInterface
            stack.enter_context(patch.object(kernel, "__getitem__", lambda k, _: self._launcher(k)))
            stack.enter_context(
                patch("eyrie.models.backends.triton.cuda_graphs.GraphCapturer", lambda device: self)
            )
            stack.enter_context(patch.multiple(torch.cuda, **self._streams()))
            stack.enter_context(_Operations(self))
            stack.enter_context(_Moves(self))
            self._close = stack.pop_all().close
        return self

    def __exit__(self, *error):
        self._close()

    def wait(self, why):
        if self._is_capturing:
            raise RefusedError(f"a graph cannot hold {why}")
        frames = (f for f in reversed(extract_stack()) if f.filename != __file__)
        caller = next(frame for frame in frames if "/torch/" not in frame.filename)
        self.waits.append(f"{why} at {caller.filename}:{caller.lineno}")

    def upload(self, tensor, non_blocking=False):
        """Only a copy from pinned memory can be left to follow the work that is queued."""
        if self._is_capturing:
            raise RefusedError("a graph would repeat this copy from host memory that is long gone")
        if not (non_blocking and getattr(tensor.untyped_storage(), "was_pinned", False)):
            self.wait("a blocking copy to the GPU")

    def capture(self, run):
        """Stands for the recording of a CUDA graph."""
        self.num_captures += 1
        with patch.object(self, "_is_capturing", True):
            outputs = run()
        return lambda: outputs

    def _streams(self):
        """Work is done as it is queued, so all that matters of a stream is who waits for it."""
        stream = Mock(["wait_stream"], synchronize=lambda *_: self.wait("synchronize"))
        return {
            "Stream": lambda *_: stream,
            "current_stream": lambda *_: stream,
            "stream": nullcontext,
            "get_device_properties": lambda _: Mock(multi_processor_count=132),
            "synchronize": stream.synchronize,
        }

    def _launcher(self, kernel):
        def launch(*args, **kwargs):
            name = kernel.fn.__name__
            if not all(map(is_on_gpu, _tensors(args, kwargs))):
                raise RefusedError(f"the kernel {name} was given a host tensor")
            self.launches.append(name)

        return launch


class _Moves(TorchFunctionMode):
    """The calls that name a device or ask for one. Below this, torch sees only the host."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, dict(kwargs or {})
        is_from_gpu = bool(args) and isinstance(args[0], Tensor) and is_on_gpu(args[0])
        match name:
            case "__get__" if is_from_gpu and getattr(func.__self__, "__name__", 0) in _PROPERTIES:
                return _PROPERTIES[func.__self__.__name__]
            case "to":
                return self._to(*args, **kwargs)
            case "cpu" | "cuda":
                return self._to(args[0], name, non_blocking=kwargs.get("non_blocking", False))
            case "type_as":
                return self._to(*args)
            case "numpy" | "__array__" | "pin_memory" if is_from_gpu:
                raise RefusedError(f"{name} needs a host tensor")
            case "pin_memory":
                pinned = args[0].clone()
                pinned.untyped_storage().was_pinned = True
                return pinned
            case "tolist" if is_from_gpu:
                self._gpu.wait(name)
            case _ if name in _FROM_DATA:
                return self._from_data(func, args, kwargs, is_from_gpu)
            case _ if kwargs.get("device") is not None and name != "_parse_to":
                if goes_to_gpu := _is_gpu(kwargs["device"]):
                    kwargs["device"] = "cpu"
                return _place(func(*args, **kwargs), goes_to_gpu, name)
        return func(*args, **kwargs)

    def _to(self, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], Tensor) and is_on_gpu(args[0]):
            device = GPU
        if device is None or _is_gpu(device) == is_on_gpu(tensor):
            return tensor.to(None if is_on_gpu(tensor) else device, dtype, copy=copy)
        if _is_gpu(device):
            self._gpu.upload(tensor, non_blocking)
        else:
            self._gpu.wait("a copy to the host")
        return _place(tensor.to("cpu", dtype, copy=True), _is_gpu(device))

    def _from_data(self, func, args, kwargs, is_from_gpu):
        device = kwargs.pop("device", None) or (GPU if is_from_gpu else None)
        if isinstance(args[-1], list | tuple) and any(map(is_on_gpu, _tensors(args[-1]))):
            self._gpu.wait("reading a list of tensors")
        return self._to(func(*args, **kwargs), device)


class _Operations(TorchDispatchMode):
    """CUDA's rules for an operation that has an operand on the GPU."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        tensors = _tensors(args, kwargs)
        if name in _TAKE_ONLY_A_SHAPE or not any(map(is_on_gpu, tensors)):
            return func(*args, **kwargs)
        strays = [tensor for tensor in tensors if not is_on_gpu(tensor)]
        if name == "copy_":
            if not is_on_gpu(args[0]):
                self._gpu.wait("a copy to the host")
            elif strays:
                self._gpu.upload(*args[1:], **kwargs)
            return func(*args, **kwargs)
        for stray in strays:
            self._admit(stray, func, args)
        with _Reads() as reads:
            result = func(*args, **kwargs)
        for read in reads.names:
            self._gpu.wait(read)
        return _place(result, True, name)

    def _admit(self, stray, func, args):
        name = func.overloadpacket.__name__
        is_index = name in _INDEXING and any(stray is index for index in args[1])
        if is_index and is_on_gpu(args[0]):
            self._gpu.upload(stray)
            return
        if name in _INDEXING and stray.ndim == 0:  # the number in `rows[indices] = 0`
            self._gpu.upload(stray)
            return
        takes_numbers = Tag.pointwise in func.tags or name in ("fill_", "where")
        is_written = func._schema.is_mutable and stray is args[0]
        if stray.ndim or stray.is_meta or is_written or not takes_numbers:
            raise RefusedError(f"{func} mixes the GPU with {list(stray.shape)} on {stray.device}")


class _Reads(TorchDispatchMode):
    """Finds the parts of an operation whose result, or its shape, the host must read."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name in _INDEXING:
            if any(index.dtype == torch.bool for index in _tensors(args[1])):
                self.names.append("a boolean index")
        elif Tag.data_dependent_output in func.tags or Tag.dynamic_output_shape in func.tags:
            if kwargs.get("output_size") is None:  # which spares `repeat_interleave` its count
                self.names.append(name)
        elif func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:
                return func.decompose(*args, **kwargs)
        return func(*args, **kwargs)


def _tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def _is_gpu(device):
    return torch.device(device).type == GPU.type


def _place(result, goes_to_gpu, maker=None):
    for tensor in _tensors(result):
        tensor.untyped_storage().is_on_gpu = goes_to_gpu
        if maker in _UNWRITTEN:
            tensor.untyped_storage().fill_(0)
    return result
