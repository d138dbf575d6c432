"""Find a box round a run's subject, and store it for render, export and the viewer."""

import argparse

from nerfkit.cli.console import show
from nerfkit.cli.flags import add_run_or_file, compute_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_or_file(parser)
    parser.add_argument("--replace", action="store_true", help="find it again, though the run has a crop")


def run(arguments: argparse.Namespace) -> None:
    compute = compute_of(arguments)

    from nerfkit.cameras.poses import point_text
    from nerfkit.files import require_writable
    from nerfkit.host.process import tune_process
    from nerfkit.outputs.cropping import required_subject
    from nerfkit.outputs.renderer import renderer_of
    from nerfkit.outputs.splat_files.opening import open_run_or_file
    from nerfkit.runs.crop import box_in_data, crop_path, crop_source, read_stored_crop, write_crop

    tune_process()
    checkpoint = open_run_or_file(arguments.run, arguments.own_model, arguments.up)
    path = crop_path(arguments.run)
    if not arguments.replace and (stored := read_stored_crop(path, checkpoint)):
        crop = stored.crop
        state = "" if stored.is_applied else ', though `"apply": false` has it switched off'
        show(f"The run has a crop already, which is kept{state}. --replace finds a new one.")
    else:
        require_writable(path)
        crop = required_subject(checkpoint, renderer_of(checkpoint, compute)).crop
        write_crop(path, crop, checkpoint)
    box = box_in_data(crop.box, checkpoint)
    size = " x ".join(f"{each:.3g}" for each in box.size)
    centre = point_text(box.centre, box.size.max())
    how = "Edit that file, or drag the box" if path.exists() else "To change it, drag the box"
    show(f"{crop_source(arguments.run)}: a box of {size} round ({centre}). {how} in `nerfkit view`.")
