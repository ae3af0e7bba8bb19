"""A GPU that is simulated on a CPU, so that the code takes a GPU's branches and meets a GPU's rules.

Tensors stay in host memory, but report the simulated device. Those that exist already are on it. Those that are made
without a device, from NumPy or by ``cpu()`` are on the host. It raises where a GPU would: tensors on two devices, NumPy
of a device's tensor, float64 on MPS, a wait for the GPU within a CUDA graph's step, and with ``kernels_of``, an
operator that torch has no kernel for there. The kernels are the CPU's, or the stand-ins of ``flash.py``.
"""

import contextlib
import functools
import re
import types
import weakref
from pathlib import Path

import flash
import pytest
import torch
import torchgen
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

from rlkit.engines.local import tree_decoder
from rlkit.models.forward import kernels, recurrent_operations

CPU = torch.device("cpu")
CARDS = {"h100": ("cuda", (9, 0)), "rtx4090": ("cuda", (8, 9)), "t4": ("cuda", (7, 5)), "mps": ("mps", None)}
_READS = "item tolist __bool__ __int__ __float__ __index__ equal allclose"
_WAITS = {*_READS.split(), "nonzero", "argwhere", "unique", "unique_consecutive", "masked_select", "bincount"}
_MAY_MIX = {"copy_", "to", "type_as", "__setitem__", "__getitem__", "expand_as", "view_as", "__set__"}
_MAY_MIX |= {"_has_compatible_shallow_copy_type", "backward", "grad"}


class Refused(AssertionError):
    """Not among the errors that the probes take for an unsupported model."""


class Simulation(TorchFunctionMode):
    def __init__(self, kind):
        super().__init__()
        self.device = torch.device(kind, 99)  # No real device's cached tensors are mixed up with this one's.
        self.in_graph = self.on_host = False

    def __torch_function__(self, func, _, args=(), kwargs=None):
        name, kwargs = func.__name__, dict(kwargs or {})
        if name == "__get__":
            return self._attribute(func, args[0])
        given = _tensors((args, tuple(kwargs.values())))
        hosted = list(map(is_host, given))
        on_device = [x for x, host in zip(given, hosted, strict=True) if not host]
        on_host = [x for x, host in zip(given, hosted, strict=True) if host and x.ndim]
        if name in ("to", "cpu", "cuda"):
            return self._move(name, args, kwargs)
        if name == "_parse_to":
            return func(*args, **kwargs)
        self._check(name, args, kwargs, on_device, on_host)
        host = is_host(args[0]) if name.startswith("new_") or name == "type_as" else not on_device
        if (device := kwargs.get("device")) is not None:
            if torch.device(device).type == "meta":
                return func(*args, **kwargs)
            host, kwargs["device"] = torch.device(device).type == "cpu", CPU
        if name in ("tensor", "as_tensor", "new_tensor") and not host and not on_device[name == "new_tensor" :]:
            self._wait(f"{name}, a copy from the host")
        if name == "histc":  # Only a GPU counts integers.
            args = args[0].float(), *args[1:]
        if name == "mm" and kwargs.pop("out_dtype", None):
            args = [x.float() for x in args]
        outer, self.on_host = self.on_host, host or (name == "__setitem__" and is_host(args[0]))
        try:
            result = func(*args, **kwargs)
        finally:
            self.on_host = outer
        if name == "as_tensor" and device is not None:
            result = result.clone()
        for x in _tensors([result]):
            if not any(x is y for y in given):
                self._place(x, host and not any(_storage(x) is _storage(y) for y in on_device))
        return result

    def _attribute(self, func, x):
        name = getattr(func.__self__, "__name__", "")
        if name not in ("device", "is_cpu", "is_cuda", "is_mps") or is_host(x) or x.is_meta:
            return func(x)
        return self.device if name == "device" else name == f"is_{self.device.type}"

    def _move(self, name, args, kwargs):
        x, *rest = args
        copy, dtype, host = kwargs.pop("copy", False), None, name == "cpu"
        if name == "to" and rest and isinstance(rest[0], Tensor):
            dtype, host = rest[0].dtype, is_host(rest[0])
        elif name == "to":
            device, dtype, *_ = torch._C._nn._parse_to(*rest, **kwargs)
            host = is_host(x) if device is None else device.type == "cpu"
        if host != is_host(x):
            self._wait("a copy between host and device")
        outer, self.on_host = self.on_host, True
        result = x.to(dtype or x.dtype, copy=copy or host != is_host(x))
        self.on_host = outer
        self._place(result, host)
        return result

    def _place(self, x, host):
        if host:
            to_host(x)
        elif x.dtype == torch.float64 and self.device.type == "mps" and not is_host(x):
            raise Refused("MPS has no float64")

    def _check(self, name, args, kwargs, on_device, on_host):
        if not on_device:
            return
        indexes = name in ("__getitem__", "__setitem__")
        index = list(args[1] if isinstance(args[1], tuple) else [args[1]]) if indexes else []
        tensors = [x for x in index if isinstance(x, Tensor)]
        if on_host and name not in _MAY_MIX:
            raise Refused(f"{name} got tensors on two devices")
        if indexes and is_host(args[0]) and not all(map(is_host, tensors)):
            raise Refused("a tensor on the host was indexed by one on the device")
        if name == "__setitem__" and tensors and isinstance(args[2], Tensor) and args[2].ndim:  # noqa: SIM102
            if is_host(args[0]) != is_host(args[2]):
                raise Refused("index_put got tensors on two devices")
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            raise Refused("NumPy cannot read a tensor on the device")
        repeats = name == "repeat_interleave" and len(on_device) > 1 and "output_size" not in kwargs
        sized_by_data = any(x.dtype == torch.bool or not x.ndim for x in tensors) or (name == "where" and not args[1:])
        if name in _WAITS or repeats or sized_by_data or on_host or any(isinstance(x, list) for x in index):
            self._wait(name)

    def _wait(self, what):
        if self.in_graph:
            raise Refused(f"a CUDA graph's step waits for the host: {what}")


def _tensors(values):
    found = []
    for x in values:
        if isinstance(x, Tensor):
            found.append(x)
        elif isinstance(x, list | tuple):
            found += _tensors(x)
    return found


def _storage(x):
    with torch._C.DisableTorchFunction():
        return torch.func.debug_unwrap(x).untyped_storage()


def is_host(x):
    return getattr(_storage(x), "on_host", False)


def to_host(x):
    _storage(x).on_host = True
    return x


class Replayed:
    """Stands in for a CUDA graph: it keeps its first step, with that step's stores and sizes, and its own inputs."""

    def __init__(self, step, inputs, pool, simulation=None):
        self.step, self.inputs = step, type(inputs)(*(x.clone() for x in inputs))
        self.simulation = simulation or types.SimpleNamespace()
        step(self.inputs)

    def __call__(self, _):
        self.simulation.in_graph = True
        try:
            return self.step(self.inputs)
        finally:
            self.simulation.in_graph = False


@contextlib.contextmanager
def simulated(card, memory=8 * 10**9):
    """Yields the ``Simulation``. Make models before it, and batches within it."""
    kind, capability = CARDS[card]
    properties = types.SimpleNamespace(total_memory=memory, memory_clock_rate=10**6, memory_bus_width=256)
    with pytest.MonkeyPatch.context() as patch, Simulation(kind) as simulation:
        from_numpy, backward, autocast = torch.from_numpy, torch.autograd._engine_run_backward, torch.autocast.__init__
        is_autocast = torch.is_autocast_enabled

        def run_backward(*args, **options):
            with simulation:  # A mode is off within its own handler, from which the backward pass starts.
                return backward(*args, **options)

        patch.setattr(torch, "from_numpy", lambda array: to_host(from_numpy(array)))
        patch.setattr(torch.autograd, "_engine_run_backward", run_backward)
        patch.setattr(torch.autocast, "__init__", lambda self, device_type, *a, **k: autocast(self, "cpu", *a, **k))
        patch.setattr(torch, "is_autocast_enabled", lambda *_: is_autocast("cpu"))
        patch.setitem(checkpoint._allowed_determinism_checks_to_fns, "default", lambda x: {"shape": x.shape})
        patch.setattr(torch, "compile", lambda function, **_: function)
        patch.setattr(recurrent_operations, "_is_installed", lambda package: False)
        patch.setattr(kernels, "has_flash_cuda", kernels.has_flash_cuda.__wrapped__)
        patch.setattr(kernels, "flash_cuda", _as_kernel(flash.forward))
        patch.setattr(kernels, "flash_cuda_backward", _as_kernel(flash.backward))
        patch.setattr(tree_decoder, "Graph", functools.partial(Replayed, simulation=simulation))
        patch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
        patch.setattr(torch.cuda, "synchronize", lambda *_: None)
        patch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
        patch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)
        patch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: capability >= (8, 0))
        patch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
        patch.setattr(torch.mps, "recommended_max_memory", lambda: memory)
        yield simulation


@contextlib.contextmanager
def unsimulated():
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def _as_kernel(function):
    """What a stand-in does inside is not the device's business, nor is its memory."""

    def call(*args, **options):
        if any(is_host(x) for x in _tensors([args, *options.values()])):
            raise Refused("a flash kernel got a tensor on the host")
        if args[0].dtype == torch.float32:
            raise Refused("a flash kernel got float32")
        with unsimulated():
            results = function(*args, **options)
        return tuple(x.clone() for x in results)

    return call


@functools.cache
def _declarations():
    """Torch's own list of its operators, with the backends that each has a kernel for."""
    text = (
        Path(torchgen.__file__).with_name("packaged").joinpath("ATen/native/native_functions.yaml").read_text("utf-8")
    )
    return {entry.partition("(")[0]: entry for entry in re.sub(r"#.*", "", text).split("\n- func: ")}


def has_kernel(name, backend):
    entry = _declarations().get(name)
    if entry is None:  # Generated from another, or not ATen's.
        return "::" not in name
    if delegate := re.search(r"structured_delegate: (\S+)", entry):
        return has_kernel(delegate[1], backend)
    keys = re.findall(r"\w+", " ".join(re.findall(r"^    ([\w, ]+):", entry, re.M)))
    general = not keys or any(key.startswith("Composite") and "Nested" not in key for key in keys)
    return general or backend in keys or (backend == "CUDA" and "ufunc_inner_loop" in entry)


@contextlib.contextmanager
def kernels_of(simulation):
    class Check(TorchDispatchMode):
        def __torch_dispatch__(self, func, _, args=(), kwargs=None):
            name, backend = func.name().removeprefix("aten::"), simulation.device.type.upper()
            if not (simulation.on_host or name.startswith("profiler::") or has_kernel(name, backend)):
                raise Refused(f"{name} has no kernel for {backend}")
            with torch._C.DisableTorchFunction():
                return func(*args, **(kwargs or {}))

    with Check(), sdpa_kernel(SDPBackend.MATH):  # Otherwise the public function would choose the CPU's kernel.
        yield


class Meter(TorchDispatchMode):
    """The bytes of the tensors that are alive, from ``count`` or made since, and their ``peak``."""

    def __init__(self):
        super().__init__()
        self.alive = self.peak = 0

    def count(self, tensors):
        with torch._C.DisableTorchFunction():
            for storage in (x.untyped_storage() for x in tensors):
                if not hasattr(storage, "counted"):
                    storage.counted = weakref.finalize(storage, self._free, storage.nbytes())
                    self.alive += storage.nbytes()
        self.peak = max(self.peak, self.alive)

    def _free(self, size):
        self.alive -= size

    def __torch_dispatch__(self, func, _, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            result = func(*args, **(kwargs or {}))
        self.count(_tensors([result]))
        return result
