"""The stages of `reconstruct`. Each does nothing if its result is there and up to date."""

import functools
import hashlib
import logging
import math
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from nerfkit.cameras.camera import Camera
from nerfkit.config.settings import DataSettings, Settings
from nerfkit.data.damage import require_undamaged
from nerfkit.data.formats.writing import TransformsWriter
from nerfkit.data.images import list_images
from nerfkit.data.load import examine_scene
from nerfkit.data.prepare import PrepareOptions, prepare
from nerfkit.data.scene import Scene, subsample
from nerfkit.errors import RunError
from nerfkit.host.progress import progress_bar
from nerfkit.outputs.evaluate import scene_of
from nerfkit.outputs.export import geometry
from nerfkit.outputs.layers import write_png
from nerfkit.outputs.overwriting import require_replaceable
from nerfkit.outputs.render_cameras import choose_cameras
from nerfkit.outputs.renderer import renderer_of
from nerfkit.outputs.showcase import Showcase, write_showcase
from nerfkit.outputs.surface.subject import SubjectMesh, find_subject
from nerfkit.outputs.video import write_video
from nerfkit.outputs.views import render_frames
from nerfkit.reconstruct.advice import advice_on
from nerfkit.reconstruct.capture import Capture, photos_of, read_capture
from nerfkit.reconstruct.folder import OutputFolder, opened
from nerfkit.reconstruct.plan import plan_for
from nerfkit.runs.crop import crop_path, read_crop, write_crop
from nerfkit.runs.header import newest_header
from nerfkit.runs.history import open_run
from nerfkit.runs.resolve import resolve
from nerfkit.text import quoted
from nerfkit.training.run import train
from nerfkit.watch.findings import duration

log = logging.getLogger(__name__)

_STAGES = "Cameras", "Training", "Model", "Video", "Page"
_FRAMES = 192
_FPS = 24
_VIDEO_SHARE = 0.65  # of the training time, which rendering may take. The video is shrunk to fit.
_VIDEO_SECONDS = 45, 300  # the limits on that time
_MIN_VIDEO_PIXELS = 320**2
_PROBE_PIXELS = 100**2  # in each of the few frames that are rendered to measure the speed
_SCORED_VIEWS = 12
_MAX_RESOLUTION = 256  # of the mesh's voxel grid


def reconstruct(
    source: str, out: Path, options: PrepareOptions, seconds: float | None, flags: Mapping[str, Any]
) -> None:
    """Do whatever `out` still lacks. `source` is an absolute path or a built-in scene, and `flags` are settings."""
    start = time.monotonic()
    capture = read_capture(source)
    with opened(out, capture, options) as folder:
        _announce("Cameras")
        data, scene = _cameras(capture, folder, options)
        _announce("Training")
        settings = _train(data, scene, folder, seconds, flags)
        Results(folder, settings).write()
    log.info(
        "\nDone in %s. Open or send %s, which holds video.mp4 and model.glb too.\n"
        "To change the crop, run `nerfkit view %s`, and then this command again.",
        duration(time.monotonic() - start),
        out / "index.html",
        quoted(folder.run),
    )


def _announce(stage: str) -> None:
    log.info("\n[%d/%d] %s", _STAGES.index(stage) + 1, len(_STAGES), stage)


def _cameras(capture: Capture, folder: OutputFolder, options: PrepareOptions) -> tuple[DataSettings, Scene]:
    """Return the scene to train on, whose poses are found if it has none or they are folded."""
    own = DataSettings(str(folder.scene.absolute()), "colmap")
    if not (folder.scene / "sparse").exists():
        photos: Path | list[Path] = Path(capture.source)
        if capture.is_scene:
            if not folder.scene.exists():
                require_undamaged(capture.files)
            scene = examine_scene(data := DataSettings(capture.source)).scene
            if not (folds := [found for found in scene.findings if found.cause == "folded_poses"]):
                log.info("The scene has its own cameras.")
                return data, scene
            log.warning("%s So they are found again.", folds[0].evidence)
            photos = photos_of(scene)
        log.info("%s", prepare(photos, folder.scene, options))
    else:
        log.info("The cameras have been found already.")
    return own, examine_scene(own).scene


def _train(
    data: DataSettings, scene: Scene, folder: OutputFolder, seconds: float | None, flags: Mapping[str, Any]
) -> Settings:
    if not (transforms := folder.scene / "transforms.json").exists():
        TransformsWriter(transforms, scene).write(scene.cameras("train"))
    plan = plan_for(scene, flags.get("device", "auto"))
    factor = folder.record.get("factor", plan.factor)
    seconds = seconds or folder.record.get("max_time", plan.seconds)
    earlier = newest_header(folder.run)
    if earlier and earlier.elapsed_s >= seconds:
        log.info("The run is already finished, after %.0f s. A larger --max_time goes on.", earlier.elapsed_s)
        return resolve(str(folder.run), {"datadir": data.datadir, **flags})
    folder.note(factor=factor, max_time=seconds)
    camera = scene.cameras("train")[0].shrunk(factor / scene.shrunk_by)
    text = "The hash model gets %g s at %dx%d. --max_time changes that time."
    log.info(text, seconds, camera.width, camera.height)
    chosen = {
        "model": "hash",
        "datadir": data.datadir,
        "dataset_type": data.dataset_type,
        "factor" if scene.is_capture else "blender_factor": factor,
        "max_time": seconds,
        "i_print": 2000,
        "save_every": 60,  # the default is longer than the whole training, which a full disk would then lose
        "basedir": str(folder.path),
        "expname": folder.run.name,
    }
    if earlier:  # it keeps its own settings, whatever the defaults have become
        settings = resolve(str(folder.run), {"datadir": data.datadir, "max_time": seconds, **flags})
    else:
        settings = resolve(None, chosen | dict(flags))
    train(settings, resume=True, names_its_run=True)
    return settings


class Results:
    """Makes the model, the video and the page from a finished run."""

    def __init__(self, folder: OutputFolder, settings: Settings) -> None:
        _announce("Model")
        self._folder = folder
        self._datadir = settings.data.datadir
        self._checkpoint = open_run(folder.run, for_training=True)
        self._renderer = renderer_of(self._checkpoint, settings.compute)
        path = crop_path(folder.run)
        if not path.exists() and self._subject:
            write_crop(path, self._subject.crop, self._checkpoint)
        elif not path.exists():
            log.info("The cameras face no one subject, so the model has all that is near them.")
        self._crop = read_crop(path, self._checkpoint)
        made_from = str(self._checkpoint.step).encode() + (path.read_bytes() if self._crop else b"")
        if edits := self._checkpoint.provenance.edits:
            made_from += f"edit {edits}".encode()
        self._has_texture = geometry.can_texture()
        if not self._has_texture:
            made_from += b"untextured"
        self._stamp = hashlib.sha256(made_from).hexdigest()[:16]

    @functools.cached_property
    def _subject(self) -> SubjectMesh | None:
        return find_subject(self._renderer, self._checkpoint.training_cameras)

    def write(self) -> None:
        """Write all three. If the model fails, the other two are still written."""
        failure = None
        try:
            self._make("model.glb", self._model)
        except RunError as error:
            failure = RunError(f"model.glb could not be made: {error}")
            log.warning("%s. The video and the page follow without it.", failure)
        _announce("Video")
        self._make("video.mp4", self._video)
        _announce("Page")
        self._make("index.html", self._page)
        if failure:
            raise failure

    def _make(self, name: str, write: Callable[[Path], str]) -> None:
        if self._folder.is_current(name, self._stamp):
            log.info("%s is up to date.", name)
        else:
            require_replaceable([self._folder.path / name])
            log.info("%s: %s.", self._folder.path / name, write(self._folder.path / name))
            self._folder.note(**{name: self._stamp})

    def _model(self, path: Path) -> str:
        resolution = min(_MAX_RESOLUTION, 2 * round(math.sqrt(self._checkpoint.training_cameras[0].pixels)))
        texels = geometry.TEXELS_A_VOXEL * resolution if self._has_texture else None
        options = geometry.MeshOptions(resolution, faces=geometry.TEXTURED_FACES, texture=texels)
        surface = geometry.surface_of(self._checkpoint, self._renderer, options, self._crop, self._subject)
        geometry.write_geometry(path, geometry.standing(surface, self._crop and self._crop.box))
        return f"{len(surface.mesh.faces):,} triangles, {path.stat().st_size / 1e6:.1f} MB"

    def _video(self, path: Path) -> str:
        """Render the turntable. Frames are kept in a hidden folder until the end, so an interruption loses none."""
        frames = path.with_name(f".frames-{self._stamp}")
        crop = self._crop
        points = self._subject.points_in(crop.box) if self._subject and crop and crop.subject_only else None
        box = crop.box if crop else None
        cameras = choose_cameras(self._checkpoint, "auto", _FRAMES, box, points).cameras
        if not frames.exists():
            self._folder.note(video_size=self._video_size(cameras))
        files = [frames / f"{index:03d}.png" for index in range(_FRAMES)]
        size = self._folder.record["video_size"]
        missing = [(camera, file) for camera, file in zip(cameras, files, strict=True) if not file.exists()]
        log.info("Rendering %d frames of %dx%d.", len(missing), *size)
        for camera, file in progress_bar(missing, "Rendering"):
            write_png(file, self._renderer.render(camera.resized(*size)).rgb)
        if not write_video(path, files, _FPS):
            raise RunError(f"{path} could not be made")
        for each in path.parent.glob(".frames-*"):
            shutil.rmtree(each)
        return f"{_FRAMES / _FPS:g} s, {path.stat().st_size / 1e6:.1f} MB"

    def _video_size(self, cameras: list[Camera]) -> list[int]:
        probes = [each.shrunk(math.sqrt(each.pixels / _PROBE_PIXELS)) for each in subsample(cameras, 8)]
        self._renderer.render(probes[0])  # which may have to set the kernels up
        start = time.perf_counter()
        rendered = sum(self._renderer.render(each).rgba.size / 4 for each in probes)
        speed = rendered / (time.perf_counter() - start)
        seconds = min(max(_VIDEO_SHARE * self._checkpoint.elapsed_s, _VIDEO_SECONDS[0]), _VIDEO_SECONDS[1])
        pixels = max(speed * seconds / _FRAMES, _MIN_VIDEO_PIXELS)
        fitted = cameras[0].shrunk(math.sqrt(cameras[0].pixels / pixels))
        return [max(2, side // 2 * 2) for side in (fitted.width, fitted.height)]

    def _page(self, path: Path) -> str:
        scene = scene_of(self._checkpoint, self._datadir)
        folder = self._folder
        split, held_out = scene.held_out()
        frames = subsample(held_out, _SCORED_VIEWS)
        with tempfile.TemporaryDirectory(prefix="nerfkit-") as scratch:
            rendered = render_frames(self._renderer, frames, Path(scratch, "Scoring"))
            has_found_cameras = (folder.scene / "sparse").exists()
            given = len(list_images(folder.scene / "images")) if has_found_cameras else None
            advice = advice_on(self._checkpoint, scene, self._crop, rendered.views, given)
            model = folder.path / "model.glb" if folder.is_current("model.glb", self._stamp) else None
            title = folder.path.resolve().name  # the input's name could be that of the user's home folder
            video = folder.path / "video.mp4"
            showcase = Showcase(title, model, video, frames, rendered, split != "train", advice)
            write_showcase(path, showcase, self._checkpoint)
        for line in advice:
            log.info("Advice: %s", line)
        return f"{path.stat().st_size / 1e6:.1f} MB; {rendered.summary()}"
