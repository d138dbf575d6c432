"""Where a run starts from: its own checkpoint, another file's weights, or nothing."""

import logging
from dataclasses import asdict, replace
from pathlib import Path

from nerfkit.cameras.rig import depth_range
from nerfkit.config.settings import Settings
from nerfkit.data.load import describe, load_scene
from nerfkit.data.scene import SPLITS, Scene
from nerfkit.errors import InputError
from nerfkit.render.classic import ClassicModel
from nerfkit.render.models import new_model
from nerfkit.runs import peer_weights
from nerfkit.runs.checkpoint import Checkpoint, is_safetensors, load_checkpoint
from nerfkit.runs.folder import find_checkpoint
from nerfkit.runs.matching import camera_difference, model_difference

log = logging.getLogger(__name__)

_PEERS_RANGE = 2.0, 6.0


def starting_point(settings: Settings, own: Path | None) -> tuple[Checkpoint, Scene]:
    """The model and the scene, with every setting resolved. `own` is the run's checkpoint, to resume from."""
    source = own
    if own is None and settings.run.ft_path:
        source = find_checkpoint(Path(settings.run.ft_path))
    earlier = load_checkpoint(source) if source and (own or is_safetensors(source)) else None
    advice = ". Pass --no_reload to start afresh, or another --expname" if own else ""
    if earlier and (difference := model_difference(earlier, settings)):
        raise InputError(f"{source} was trained with {difference}{advice}")

    scene, data = load_scene(settings.data)
    other_cameras = earlier and camera_difference(earlier, scene)
    if own and other_cameras:
        raise InputError(f"{source} was trained with {other_cameras}{advice}")
    near, far = _depth_range(settings, scene, None if other_cameras else earlier)
    settings = settings.changed(**asdict(data), near=near, far=far)
    log.info("Scene: %s (%s), depths %g to %g.", data.datadir, describe(scene), near, far)

    start = Checkpoint(settings, new_model(settings), {})
    if earlier:
        start.model.load_state_dict(earlier.model.state_dict())
        start.model.occupancy = earlier.model.occupancy
        start = replace(
            earlier, settings=settings, model=start.model, elapsed_s=earlier.elapsed_s if own else 0.0
        )
        if other_cameras and not isinstance(start.model, ClassicModel):
            log.info("%s was trained on other cameras. Its bounds are kept.", source)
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
    start.cameras = {split: scene.cameras(split) for split in SPLITS}
    return start, scene


def _depth_range(settings: Settings, scene: Scene, earlier: Checkpoint | None) -> tuple[float, float]:
    near, far = settings.sampling.near, settings.sampling.far
    if near is None or far is None:
        usual = (earlier.model.near, earlier.model.far) if earlier else depth_range(scene.cameras("train"))
        if usual is None:
            log.warning("The cameras face no common subject, so near and far default to 2 and 6. Check them.")
            usual = _PEERS_RANGE
        near, far = usual[0] if near is None else near, usual[1] if far is None else far
    if near >= far:
        raise InputError(f"near ({near:g}) must be less than far ({far:g})")
    if settings.sampling.lindisp and near == 0:
        raise InputError("lindisp needs near to be above 0")
    return near, far
