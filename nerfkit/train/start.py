"""Where a run starts from: its own checkpoint, another file's weights, or nothing."""

import logging
from dataclasses import asdict, replace
from pathlib import Path

from nerfkit.config.settings import DataSettings, Settings
from nerfkit.data.load import describe, load_scene
from nerfkit.data.scene import SPLITS, Scene
from nerfkit.errors import InputError
from nerfkit.render.classic import ClassicModel
from nerfkit.render.models import new_model
from nerfkit.runs import peer_weights
from nerfkit.runs.checkpoint import Checkpoint, is_safetensors
from nerfkit.runs.history import open_checkpoint
from nerfkit.runs.matching import camera_difference, model_difference
from nerfkit.train.placing import choose_space, depth_range, subject_of

log = logging.getLogger(__name__)

AFRESH = ". Pass --no_reload to start afresh, or another --expname"


def starting_point(settings: Settings, own: tuple[Checkpoint, Path] | None) -> tuple[Checkpoint, Scene]:
    """The model and the scene, with every setting resolved. `own` is the run's checkpoint, to resume from."""
    earlier, source = own or (None, None)
    if own is None and settings.run.ft_path:
        source = Path(settings.run.ft_path)
        if not source.is_file() or is_safetensors(source):
            earlier, source = open_checkpoint(source)
    advice = AFRESH if own else ""
    if earlier and (difference := model_difference(earlier, settings)):
        raise InputError(f"{source} was trained with {difference}{advice}")

    scene, data = load_scene(
        _with_earlier_corrections(settings.data, earlier.settings.data) if own and earlier else settings.data
    )
    other_cameras = earlier and camera_difference(earlier, scene)
    if own and other_cameras:
        raise InputError(f"{source} was trained with {other_cameras}{advice}")
    near, far = depth_range(settings, scene, earlier.settings if earlier and not other_cameras else None)
    settings = settings.changed(**asdict(data), near=near, far=far)
    log.info("Scene: %s (%s), depths %g to %g.", data.datadir, describe(scene), near, far)

    start = Checkpoint(settings, new_model(settings), {})
    start.model.subject = subject_of(settings, scene)
    if isinstance(start.model, ClassicModel) and not earlier:
        choose_space(start.model, settings, scene, for_peer_weights=source is not None)
    if earlier:
        start.model.load_state_dict(earlier.model.state_dict())
        start.model.occupancy = earlier.model.occupancy
        start = replace(
            earlier, settings=settings, model=start.model, elapsed_s=earlier.elapsed_s if own else 0.0
        )
        if other_cameras and not isinstance(start.model, ClassicModel):
            log.info("%s was trained on other cameras. Its bounds are kept.", source)
            start.training = {
                key: part for key, part in start.training.items() if not key.startswith("poses.")
            }
        elif other_cameras:
            log.info("%s was trained on other cameras, so only its weights are used.", source)
            start.model.occupancy, start.training = None, {}
    elif source:
        if not isinstance(start.model, ClassicModel):
            raise InputError(
                f"{source}: not a nerfkit checkpoint, which is all that the hash model can start from"
            )
        start.step = peer_weights.import_weights(source, start.model)
        start.pixel_shift = peer_weights.PIXEL_SHIFT
        log.info("nerf-pytorch casts rays through pixel corners, so this run's cameras move by half a pixel.")
    if source:
        log.info("%s step %d of %s.", "Found" if own else "Loaded", start.step, source)

    scene = scene.with_cameras(lambda camera: camera.shifted(start.pixel_shift))
    refined = (
        {"refined": start.cameras["refined"]} if "refined" in start.cameras and not other_cameras else {}
    )
    start.cameras = {split: scene.cameras(split) for split in SPLITS} | refined
    start.normalisation = scene.normalisation
    return start, scene


def _with_earlier_corrections(data: DataSettings, earlier: DataSettings) -> DataSettings:
    """A resumed run keeps the cameras that it was trained with, whatever a new calibration would find."""
    keys = "camera_axes", "invert_poses", "focal_scale", "skip_frames"
    unset = {key: getattr(earlier, key) for key in keys if getattr(data, key) == getattr(DataSettings(), key)}
    is_same = (data.datadir, data.fov_x, data.calibrate) == (
        earlier.datadir,
        earlier.fov_x,
        earlier.calibrate,
    )
    return replace(data, **unset) if is_same else data
