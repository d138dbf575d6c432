"""Volume rendering with one of the classic model's networks."""

import sys

from nerfkit.compute.work import Work
from nerfkit.rays.sampler import SamplerKernels
from nerfkit.rays.samples import Composited, FieldOutput, RaySamples, Samples, render_samples

from .types import Kernel, Network


class NerfRenderer(SamplerKernels):
    """One backend's kernels for the classic model. Here only the network is a kernel, and the rest is torch."""

    def __init__(self, kernel: Kernel, work: Work, max_samples: int = sys.maxsize) -> None:
        super().__init__(max_samples)
        self.kernel = kernel
        self.work = work

    def query(self, network: Network, samples: Samples) -> FieldOutput:
        """Return densities and colours, which are differentiable in the network's weights."""
        return self.kernel(network, samples, self.work)

    def render(self, network: Network, samples: RaySamples, level: int) -> Composited:
        """Render with the coarse network, whose `level` is 0, or the fine one."""
        return render_samples(lambda packed: self.query(network, packed), samples, network.coordinates)
