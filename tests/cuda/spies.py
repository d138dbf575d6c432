"""What a GPU would do with a step, as far as a CPU can show it."""

import functools
import json
import subprocess

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from nerfkit.compute.self_test.checks import SelfTestConfig

_READS = "_local_scalar_dense", "nonzero", "masked_select", "unique", "equal", "repeat_interleave", "bincount"


def tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def refuse_reads(func, args, kwargs):
    name = func.overloadpacket.__name__
    by_mask = name.startswith("index") and any(each.dtype == torch.bool for each in tensors(args[1:2]))
    waits = by_mask or (any(read in name for read in _READS) and not (kwargs or {}).get("output_size"))
    assert not waits, f"{func} makes the host wait for the GPU"


def run_self_test_here(command, capsys):
    """Do what `subprocess.run` would with the self-test's command, but in this process."""
    from nerfkit.compute.self_test.__main__ import main

    capsys.readouterr()
    status = main(torch.device(command[-2]), SelfTestConfig(*json.loads(command[-1])))
    return subprocess.CompletedProcess(command, status, capsys.readouterr().out.encode(), b"")


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it replays the same operations on the same memory with the same numbers, and no Python."""

    recording = None

    def __init__(self):
        super().__init__()
        self.entries = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        refuse_reads(func, args, kwargs)
        result = func(*args, **(kwargs or {}))
        if not func.is_view and torch.Tag.inplace_view not in func.tags:
            outputs = [] if func._schema.is_mutable else tensors(result)
            # Detached copies keep the shapes of this moment.
            args, kwargs, outputs = tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}, outputs))
            self.entries.append((functools.partial(func, *args, **kwargs), outputs, "empty" in str(func)))
        return result

    def reset(self):
        self.entries = None

    def replay(self):
        for call, outputs, is_fresh in self.entries:
            for old, new in zip(outputs, tensors(call()), strict=False):
                # Memory that the graphs share holds whatever was there last.
                old.fill_(torch.nan if old.is_floating_point() else 99) if is_fresh else old.copy_(new)


def use_tapes(monkeypatch):
    """Make GraphCache record tapes in place of graphs, and return the list of the tapes that are made."""
    from nerfkit.compute.graphs import GraphCache
    from nerfkit.compute.triton_language import kernel

    launcher, tapes = kernel.__getitem__, []

    def launch(self, grid, *arguments, **options):
        call = functools.partial(launcher(self, grid), *arguments, **options)
        if Tape.recording:
            Tape.recording.entries.append((call, [], False))
        with _disable_current_modes():
            call()

    def run(self, key, job):
        if key in self._graphs:
            self._graphs[key].replay()
            return
        tapes.append(tape := Tape())
        Tape.recording = tape
        try:
            with tape:
                job()
        finally:
            Tape.recording = None
        self._graphs[key] = tape

    monkeypatch.setattr(kernel, "__getitem__", lambda self, grid: functools.partial(launch, self, grid))
    monkeypatch.setattr(GraphCache, "run", run)
    return tapes


def hasten_interpreter(monkeypatch):
    """Spare Triton's interpreter three things that take most of its time and check nothing.

    It patches the whole language again in every call of a device function, computes overflow checks whose
    assertions are off, and builds a table of NumPy's types for every value.
    """
    from triton.runtime import interpreter

    function, patched = interpreter.InterpretedFunction, set()
    run, call, look_up, types = function.run, function.__call__, interpreter._get_np_dtype, {}

    def launch(self, *arguments, **options):
        patched.clear()
        return run(self, *arguments, **options)

    def call_once_patched(self, *arguments, **options):
        # Triton's own functions reach the language through another module than ours do.
        if (package := self.fn.__module__.partition(".")[0]) in patched:
            return self.rewrite()(*arguments, **options)
        patched.add(package)
        return call(self, *arguments, **options)

    def numpy_type(kind):
        if (name := kind.scalar.name) not in types:
            types[name] = look_up(kind)
        return types[name]

    monkeypatch.setattr(interpreter, "_get_np_dtype", numpy_type)
    monkeypatch.setattr(function, "run", launch)
    monkeypatch.setattr(function, "__call__", call_once_patched)
    options = interpreter.InterpreterOptions(sanitize_overflow=False)
    monkeypatch.setattr(interpreter.interpreter_builder, "options", options)
