"""Render a camera path as a video or as frames: colour, depth, opacity and normals."""

import argparse
import logging
import re
from dataclasses import replace
from pathlib import Path

from nerfkit.cli.options import add_crop, add_run, compute_of, number, wants_crop
from nerfkit.config.settings import MOST_FRAMES
from nerfkit.errors import InputError

log = logging.getLogger(__name__)

_LAYERS, _MAX_SIDE = ("colour", "depth", "opacity", "normals"), 16_384


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    add = parser.add_argument
    outputs = "a .mp4, a .gif, one .png, or a folder for PNG frames"
    add("--out", type=Path, required=True, metavar="FILE_OR_DIR", help=outputs)
    add(
        "--path",
        default="auto",
        help="turntable (round the subject), orbit, spiral, cameras (smoothly through the training cameras), "
        "train, val, test, or a nerfstudio camera-path JSON; auto suits the capture [auto]",
    )
    add(
        "--dataparser_transforms",
        default="auto",
        metavar="FILE",
        help="nerfstudio's dataparser_transforms.json, which says what coordinates its camera path is in; "
        "default for its default ones, none for the run's own; auto looks for the file, or else is default [auto]",
    )
    add("--frames", type=number(int, 1, MOST_FRAMES), metavar="N", help="[120, or all of a split or a file]")
    add("--size", type=_size, metavar="WIDTH[xHEIGHT]", help="[the training size, or the file's]")
    add("--fps", type=number(float, 0.01, 1000), help="of a video [30, or the file's]")
    layers = f"any of {', '.join(_LAYERS)} [colour]"
    add("--layers", type=_layers, default=["colour"], metavar="A,B", help=layers)
    add("--alpha", action="store_true", help="give PNG frames a transparent background")
    add_crop(parser, "on if the path or the run has a crop")


def run(arguments: argparse.Namespace) -> None:
    compute = compute_of(arguments)

    from nerfkit.host.process import tune_process
    from nerfkit.host.ranks import joined
    from nerfkit.outputs.cropping import cameras_and_crop
    from nerfkit.outputs.film import FilmOptions, render_to_files
    from nerfkit.outputs.render_cameras import at_size
    from nerfkit.runs.history import open_run, renderer_of

    tune_process()
    order = FilmOptions(arguments.out, arguments.layers, arguments.alpha)
    order.check()
    if order.is_still and (arguments.frames or 1) > 1:
        raise InputError(f"{order.out}: a .png holds one frame. Give a folder as --out")
    checkpoint = open_run(arguments.run, arguments.own_model)
    with joined(compute.device) as world:
        renderer, frames = renderer_of(checkpoint, compute, world), 1 if order.is_still else arguments.frames
        path = cameras_and_crop(
            arguments.run,
            checkpoint,
            renderer,
            arguments.path,
            frames,
            wants_crop(arguments),
            arguments.dataparser_transforms,
        )
        cameras = (
            [at_size(camera, *arguments.size) for camera in path.cameras] if arguments.size else path.cameras
        )
        order = replace(order, fps=arguments.fps or path.fps or order.fps)
        render_to_files(replace(renderer, crop=path.crop, background=path.background), cameras, order)
    places = ", ".join(str(order.place(layer)) for layer in order.layers)
    count, first = len(cameras), cameras[0]
    log.info("%d frame%s of %dx%d: %s", count, "s" * (count > 1), first.width, first.height, places)


def _size(text: str) -> tuple[int, int | None]:
    match = re.fullmatch(r"(\d{1,5})(?:\s*[xX\u00d7,]\s*(\d{1,5}))?", text.strip())
    if not match or not all(0 < int(side) <= _MAX_SIDE for side in match.groups() if side):
        message = f"must be like 800 or 1920x1080, up to {_MAX_SIDE} a side, not {text!r}"
        raise argparse.ArgumentTypeError(message)
    return int(match[1]), int(match[2]) if match[2] else None


def _layers(text: str) -> list[str]:
    words = text.lower().replace(",", " ").split()
    names = ["colour" if word in ("color", "rgb") else word for word in words]
    if not names or not set(names) <= set(_LAYERS):
        raise argparse.ArgumentTypeError(f"must be some of {', '.join(_LAYERS)}, not {text!r}")
    return list(dict.fromkeys(names))
