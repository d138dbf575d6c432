"""Count the instructions that a GPU would run to trace rays through a trained hash model, in the PTX emulator.

It traces random training pixels, as a step does, and some rows of an image. The counts are of warps' instructions.
"""

import argparse
import sys
from pathlib import Path

import torch
from compile_kernels import SHARED_KIB, usage

from nerfkit.cameras.rays import camera_rays, camera_table, pixel_rays
from nerfkit.compute import triton_language as language
from nerfkit.compute.chunks import ChunkSizes
from nerfkit.compute.devices import DTYPES
from nerfkit.compute.graphs import GraphCache, SampleBudget
from nerfkit.compute.work import Work
from nerfkit.models.hashgrid.kernels.cuda.renderer import TritonHashRenderer
from nerfkit.models.hashgrid.kernels.renderer import unjittered
from nerfkit.runs.history import open_checkpoint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--gpu", type=int, choices=SHARED_KIB, default=86, help="a capability")
    parser.add_argument("--rays", type=int, default=2048)
    arguments = parser.parse_args()
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # the emulator is among the tests
    from tests.cuda import ptx

    ptx.install(arguments.gpu)
    language.has_tensor_cores = lambda _: arguments.gpu >= 80
    torch.manual_seed(0)
    checkpoint, cpu, count = open_checkpoint(arguments.run)[0], torch.device("cpu"), arguments.rays
    model, cameras = checkpoint.model.requires_grad_(False), checkpoint.cameras["train"]
    views = camera_table(cameras)[torch.randint(len(cameras), (count,))]
    pixels = pixel_rays(views, torch.randint(cameras[0].pixels, (count,)))
    batch = torch.cat([*pixels, torch.rand(count, 2)], dim=1)
    rows = unjittered(camera_rays(cameras[0], cameras[0].pixels // 2 + torch.arange(count)))

    dtype = DTYPES["bf16" if arguments.gpu >= 80 else "fp16"]
    budget = SampleBudget(cpu, Work())
    renderer = TritonHashRenderer(
        model.field.net(), dtype, ChunkSizes(count, 1 << 20), budget, GraphCache(cpu, print)
    )
    for is_training in (True, False):
        renderer.set_grid(model.occupancy.cells, model.marching(is_training))
        ptx.COUNTS.clear()
        ptx.COMPILED.clear()
        chosen = renderer.trace(batch)[1].chosen if is_training else renderer.choose(rows)[1]
        print(
            f"{'A step' if is_training else 'An image'}: {chosen.evaluated.sum() / count:.1f} samples a ray"
        )
        for name, compiled in ptx.COMPILED.values():
            counts = ptx.COUNTS[name]
            total = sum(n for key, n in counts.items() if not key.endswith(("_sectors", "launches")))
            line = "  {:8} {:6,.0f} instructions a ray, {registers:3} registers, {spilled_bytes} B spilled"
            line += ", {} warps and {shared_bytes:,} B of shared memory in a block"
            print(
                line.format(
                    name.rpartition(".")[2], total / count, compiled.metadata.num_warps, **usage(compiled)
                )
            )


if __name__ == "__main__":
    main()
