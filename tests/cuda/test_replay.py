"""Graphs that share a cuBLAS workspace, which torch frees when any one of them is destroyed."""

import collections
import contextlib
import functools
import random

import pytest
import torch

from nerfkit.compute.graphs import GraphCache
from tests.cuda.pretend import driver


class Gpu:
    """Counts the times that each job is done, and refuses to replay a graph whose workspace has been freed."""

    def __init__(self, monkeypatch):
        self.workspace, self.capturing, self.captures = 0, None, 0
        self.done, self.failures = collections.Counter(), {}
        self.errors = []  # a traceback keeps a failed graph alive for as long as someone holds it
        gpu = self

        class Graph:
            key = workspace = None

            def replay(self):
                assert self.workspace == gpu.workspace, "the graph's workspace has been freed"
                gpu.done[self.key] += 1

            def reset(self):
                gpu.workspace += self.workspace is not None
                self.workspace = None

            __del__ = reset

        for name, part in (driver((9, 0)) | {"CUDAGraph": Graph, "graph": self.capture}).items():
            monkeypatch.setattr(torch.cuda, name, part)

    @contextlib.contextmanager
    def capture(self, graph, *arguments, **options):
        self.capturing, graph.workspace = graph, self.workspace
        self.captures += 1
        try:
            yield
        finally:
            self.capturing = None

    def job(self, key):
        if not self.capturing:
            self.done[key] += 1
        elif key in self.failures:
            self.errors.append(self.failures[key]())
            raise self.errors[-1]
        else:
            self.capturing.key = key


@pytest.mark.parametrize("seed", range(8))
def test_a_failed_capture_never_leaves_a_graph_without_its_workspace(monkeypatch, caplog, seed):
    gpu, choices, failures = Gpu(monkeypatch), random.Random(seed), []
    gpu.failures = dict.fromkeys((3, 4), functools.partial(torch.OutOfMemoryError, "CUDA out of memory"))
    if is_refused := seed % 2:
        gpu.failures[5] = functools.partial(RuntimeError, "operation not permitted when stream is capturing")
    graphs = GraphCache(torch.device("cuda", 0), failures.append)
    keys = [0, 1, 3, *(choices.randrange(6) for _ in range(200))]
    for key in keys:
        graphs.run(key, functools.partial(gpu.job, key))
        if choices.random() < 0.1:
            gpu.errors.clear()
    assert gpu.done == collections.Counter(keys) and len(failures) == is_refused
    assert caplog.text.count("Memory ran out") == 1
    assert gpu.captures <= 14  # a job that did not fit is not tried again, so the others settle as graphs
    assert is_refused or set(graphs._graphs) == {0, 1, 2, 5}


def test_an_interrupted_capture_is_not_replayed(monkeypatch):
    gpu = Gpu(monkeypatch)
    gpu.failures, graphs = {1: KeyboardInterrupt}, GraphCache(torch.device("cuda", 0), pytest.fail)
    graphs.run(0, functools.partial(gpu.job, 0))
    with pytest.raises(KeyboardInterrupt):
        graphs.run(1, functools.partial(gpu.job, 1))
    gpu.failures.clear()
    for key in (0, 1, 0, 1):
        graphs.run(key, functools.partial(gpu.job, key))
        gpu.errors.clear()
    assert gpu.done == {0: 3, 1: 3}
