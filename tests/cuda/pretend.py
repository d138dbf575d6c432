"""A GPU made of the CPU's memory, so that whole commands can run with `--device cuda` or `mps`.

Its tensors say that they are on the GPU, and keep torch's rules for one: no mixing with the host's, and no NumPy.
As MPS, it also has no float64, and only the operations that torch implements there.
Triton's interpreter runs the kernels, and a `Tape` stands in for a graph.
"""

import contextlib
import functools
import threading
import time
import types

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from nerfkit.compute.self_test import verdict as self_test
from tests.cuda.mps import MpsOperations
from tests.cuda.spies import Tape, refuse_reads, tensors

_CROSSING = {"copy_", "_has_compatible_shallow_copy_type", "__set__", "view_as", "expand_as", "reshape_as"}
_TO_NUMPY = {"numpy", "__array__"}
_INDEXING = {"__getitem__", "__setitem__"}


def is_on_gpu(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "is_on_gpu", False)


def _put(values, but=()):
    with torch._C.DisableTorchFunction():
        spared = [each.untyped_storage() for each in but]
        for storage in (each.untyped_storage() for each in tensors(values)):
            storage.is_on_gpu = not any(storage is each for each in spared)
    return values


def _check_mixing(name, args, kwargs):
    given = tensors(args, kwargs)
    if name in _INDEXING:
        indices = [each for each in tensors(args[1]) if each.dim()]
        is_by_list = isinstance(args[1], list)
        if not is_on_gpu(args[0]) and any(map(is_on_gpu, indices)):
            raise RuntimeError("a tensor of the host's is indexed by one of the GPU's")
        given = [args[0], *tensors(args[2:])] if indices or is_by_list else []  # else it is a copy
    if name not in _CROSSING and any(map(is_on_gpu, given)):
        is_changed = (name.endswith("_") and not name.endswith("__")) or name in ("__iadd__", "__imul__")
        if any(not is_on_gpu(each) and (each.dim() or (is_changed and each is args[0])) for each in given):
            raise RuntimeError(f"{name} mixes the host's tensors with the GPU's")


class _NoReads(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(map(is_on_gpu, tensors(args))):
            refuse_reads(func, args, kwargs)
        with torch._C.DisableTorchFunction():
            return func(*args, **(kwargs or {}))


class PretendGpu(TorchFunctionMode):
    def __init__(self, kind):
        super().__init__()
        self.device = torch.device(kind, 0)
        self._refuses = False

    @contextlib.contextmanager
    def refusing_transfers(self):
        """Within this, only a copy that does not block may cross between the host and the GPU."""
        self._refuses = True
        try:
            with _NoReads():
                yield
        finally:
            self._refuses = False

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return self._attribute(func, args[0])
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._moved(name, *args, **kwargs)
        if name in _TO_NUMPY and is_on_gpu(args[0]):
            raise TypeError("a tensor of the GPU's is given to NumPy")
        is_blocking_copy = name == "copy_" and not kwargs.get("non_blocking")
        crosses = is_blocking_copy and is_on_gpu(args[0]) != is_on_gpu(args[1])
        if crosses or (name == "tolist" and is_on_gpu(args[0])):
            self._refuse_while_capturing()
        if name in ("backward", "grad"):
            return self._differentiated(func, args, kwargs)
        kwargs.pop("pin_memory", None)
        given = tensors(args, kwargs)
        if kwargs.get("device") is not None:
            if is_bound := torch.device(kwargs["device"]).type == self.device.type:
                kwargs["device"] = "cpu"
            if name in ("as_tensor", "asarray"):
                return self._moved("to", func(*args, **kwargs), self.device if is_bound else "cpu")
        elif name.startswith("new_") or name.endswith("_like"):
            is_bound = is_on_gpu(given[0])
        else:
            _check_mixing(name, args, kwargs)
            is_bound = is_on_gpu(args[0]) if name in _CROSSING | _INDEXING else any(map(is_on_gpu, given))
        if not is_bound:
            return func(*args, **kwargs)
        with self._own_operations():
            result = func(*args, **kwargs)
        if kwargs.get("generator") is not None:
            raise RuntimeError(f"{name} samples on the GPU with a generator of the host's")
        if name in ("tensor", "new_tensor"):
            self._refuse_while_capturing()
        return self._admitted(result, [each for each in given if not is_on_gpu(each)])

    def _own_operations(self):
        return MpsOperations() if self.device.type == "mps" else contextlib.nullcontext()

    def _attribute(self, getter, tensor):
        value, name = getter(tensor), getattr(getter.__self__, "__name__", "")
        if not is_on_gpu(tensor):
            return value
        said = {"device": self.device, "is_cpu": False, f"is_{self.device.type}": True}
        return said.get(name, _put(value) if name == "grad" else value)

    def _moved(self, name, tensor, *args, copy=False, **kwargs):
        if name in ("cpu", "cuda"):
            args = (name,)
        elif args and isinstance(args[0], Tensor):
            args = (self.device if is_on_gpu(args[0]) else "cpu", args[0].dtype)
        device, dtype, _, _ = torch._C._nn._parse_to(*args, **kwargs)
        is_bound = is_on_gpu(tensor) if device is None else device.type != "cpu"
        if crosses := is_bound != is_on_gpu(tensor):
            self._refuse_while_capturing()
        moved = tensor.to(dtype or tensor.dtype, copy=copy or crosses)
        return self._admitted(moved) if is_bound else moved

    def _differentiated(self, func, args, kwargs):
        with self._own_operations():
            result = func(*args, **kwargs)
        if result is not None:
            _put([grad for grad, each in zip(result, tensors(args[1]), strict=True) if is_on_gpu(each)])
        return result

    def _admitted(self, result, hosts=()):
        if self.device.type == "mps" and any(each.dtype == torch.float64 for each in tensors(result)):
            raise TypeError("MPS has no float64")
        return _put(result, but=hosts)

    def _refuse_while_capturing(self):
        if Tape.recording or self._refuses:
            raise RuntimeError("a copy between the host and the GPU cannot be captured")


class _Graph(Tape):
    """A tape that, like a CUDA graph, does no work while it is captured: what the job changed is put back."""

    def __init__(self):
        super().__init__()
        self._before = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func._schema.is_mutable:
            self.keep(args, kwargs)
        with torch._C.DisableTorchFunction():
            return super().__torch_dispatch__(func, types, args, kwargs)

    def keep(self, *values):
        with _as_the_cpu():
            for storage in (each.untyped_storage() for each in tensors(values)):
                if storage.data_ptr() not in self._before:
                    self._before[storage.data_ptr()] = storage, storage.clone()

    @contextlib.contextmanager
    def capturing(self, *arguments, **options):
        Tape.recording = self
        try:
            with self:
                yield
        finally:
            Tape.recording = None
            with _as_the_cpu():
                for storage, before in self._before.values():
                    storage.copy_(before)
            self._before.clear()

    def replay(self):
        with _as_the_cpu():
            super().replay()


class _Event:
    def __init__(self, enable_timing=False):
        self._at = None

    def record(self):
        self._at = time.perf_counter()

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return (end._at - self._at) * 1e3


@contextlib.contextmanager
def _as_the_cpu():
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def driver(capability):
    """Return what takes the place of each part of `torch.cuda` that nerfkit and torch's optimisers use."""

    def giving(value):
        return lambda *arguments, **options: value

    stream = types.SimpleNamespace(wait_stream=giving(None))
    answers = {
        "is_available": True,
        "device_count": 1,
        "get_arch_list": ["sm_{}{}".format(*capability)],
        "get_device_name": "Pretend GPU",
        "get_device_capability": capability,
        "get_device_properties": types.SimpleNamespace(uuid="0"),
        "mem_get_info": (1 << 30, 1 << 30),
        "memory_stats": {},
        "is_current_stream_capturing": False,
        "Stream": stream,
        "current_stream": stream,
        "graph_pool_handle": (0, 1),
        **dict.fromkeys(("memory_reserved", "memory_allocated", "max_memory_reserved"), 0),
        **dict.fromkeys(("set_device", "synchronize", "reset_peak_memory_stats")),
        **dict.fromkeys(("stream", "device", "device_of"), contextlib.nullcontext()),
    }
    parts = {"Event": _Event, "CUDAGraph": _Graph, "graph": _Graph.capturing}
    return {name: giving(answer) for name, answer in answers.items()} | parts


def _use_interpreter(monkeypatch):
    from nerfkit.compute.triton_language import kernel

    launcher = kernel.__getitem__

    def launch(self, grid, *arguments, **options):
        if not all(map(is_on_gpu, tensors(arguments, options))):
            raise ValueError("a kernel is given a tensor of the host's")
        call = functools.partial(launcher(self, grid), *arguments, **options)
        if Tape.recording:
            Tape.recording.entries.append((call, [], False))
        else:
            with _as_the_cpu():
                call()

    monkeypatch.setattr(kernel, "__getitem__", lambda self, grid: functools.partial(launch, self, grid))


@contextlib.contextmanager
def pretend_gpu(monkeypatch, kind="cuda", capability=(7, 5), problem=None):
    """Run a block on a pretend GPU, whose self-test finds `problem`."""
    gpu, run, apply = PretendGpu(kind), threading.Thread.run, torch.autograd.function.BackwardCFunction.apply

    def run_on_gpu(thread):
        with PretendGpu(kind):
            run(thread)

    def backward_on_gpu(node, *grads):
        with gpu:
            return apply(node, *(_put(grads) if any(map(is_on_gpu, node.saved_tensors)) else grads))

    def one_group(lists):
        """torch's optimisers sort tensors by device in C++, which knows nothing of the pretence."""
        return {(lists[0][0].device, lists[0][0].dtype): (lists, [])}

    monkeypatch.setattr(torch.optim.Optimizer, "_group_tensors_by_device_and_dtype", staticmethod(one_group))
    if kind == "cuda":
        for name, part in driver(capability).items():
            monkeypatch.setattr(torch.cuda, name, part)
        monkeypatch.setattr(self_test, "_examine", lambda device, config: (problem, True))
        if problem is None:
            _use_interpreter(monkeypatch)
    else:
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda device=None: None)
    monkeypatch.setattr(threading.Thread, "run", run_on_gpu)
    monkeypatch.setattr(torch.autograd.function.BackwardCFunction, "apply", backward_on_gpu)
    with gpu:
        yield gpu
