"""COLMAP's structure from motion, as a program: `python -m nerfkit.data.sfm FOLDER`.

It has a process to itself because torch and pycolmap each bring OpenMP, and on macOS the two abort together.
FOLDER holds `request.json` and `scene/images`, and gets `scene/sparse/0`. Started again, it keeps the work that it
has done. Each line that it prints is a JSON list: a stage, the work done, and the work in all.

Images that are in the order of their capture are first matched only with their neighbours. The resulting *sequential
models* drift, but cannot confuse two parts of the scene that look alike. Other pairs then close loops, if they agree
with those models.
"""

import itertools
import json
import math
import shutil
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pycolmap

_MAX_IMAGE_SIZE = 1600
_MAX_FEATURES = 4096
_PEAK_THRESHOLD = 0.003  # half of COLMAP's, since plain floors and walls are common and video is soft
# In pixels on the longer side. Upsampling quadruples SIFT's time, and larger photos gain little.
_UPSAMPLED_BELOW = 1000
_NEIGHBOURS = 5  # each photo is matched with this many that follow it,
_WIDE_NEIGHBOURS = 12  # or with this many across a gap,
_RETRIEVED = 16  # and then with those that look most like it,
_NEARBY = 6  # and with those that face most nearly its way
_WORDS = 64  # in VLAD's vocabulary
_VOCABULARY_SAMPLES = 50_000
_ORDERED_SHARE = 0.7  # of the images must match the next one
_MAX_TURN = math.radians(15)  # the drift that a loop closure may correct, in rotation
_MAX_SHIFT = 0.3  # and in position, as a fraction of the distance to what the pair sees
_MIN_POINTS = 10  # to test a pair against a model
_MIN_MODEL_SIZE = 3
_FEWER_ADJUSTMENTS = {
    "ba_global_frames_ratio": 1.4,
    "ba_global_points_ratio": 1.4,
    "ba_global_max_refinements": 2,
    "ba_global_max_num_iterations": 20,
    "ba_local_max_refinements": 1,
    "ba_local_max_num_iterations": 10,
}

Pair = tuple[int, int]  # indices of two photos, in capture order


class SfmJob:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._images = folder / "scene" / "images"
        self._database = folder / "database.db"
        request = json.loads((folder / "request.json").read_bytes())
        self._names = request["names"]
        self._threads = request["threads"]
        self._is_video, self._is_fisheye = request["is_video"], request["is_fisheye"]
        self._lenses: list[list[dict[str, Any]]] = request["lenses"]  # for each, the images of each size

    def run(self) -> None:
        """Write the model with the most images, if there is any."""
        self._extract()
        count = len(self._names)
        self._match("Matching neighbours", _neighbours(count, _NEIGHBOURS))
        sequential = self._sequential_models() if self._is_video or self._is_ordered() else []
        pairs = sorted({*self._retrieved(), *self._nearby(sequential)} - {*_neighbours(count, _NEIGHBOURS)})
        self._match("Closing loops" if sequential else "Matching similar images", pairs)
        self._drop_contradictions(pairs, sequential)
        models = self._map("Placing the cameras") + sequential
        if model := max(models, key=lambda each: each.num_reg_images(), default=None):
            self._share_intrinsics(model)
            model.extract_colors_for_all_images(self._images)
            _write_model(model, self._folder / "scene" / "sparse" / "0")
            result = {"placed": model.num_reg_images(), "error": model.compute_mean_reprojection_error()}
            (self._folder / "result.json").write_text(json.dumps(result))

    def _extract(self) -> None:
        done = 0
        reader = {"camera_model": "OPENCV_FISHEYE" if self._is_fisheye else "SIMPLE_RADIAL"}
        for group in itertools.chain.from_iterable(self._lenses):
            octave = -1 if max(group["size"]) < _UPSAMPLED_BELOW else 0
            sift = {"max_num_features": _MAX_FEATURES, "peak_threshold": _PEAK_THRESHOLD}
            sift["first_octave"] = octave
            options = {"max_image_size": _MAX_IMAGE_SIZE, "num_threads": self._threads, "sift": sift}
            for names in _batches(group["names"], 4 * self._threads):
                _report("Finding features", done, len(self._names))
                done += len(names)
                pycolmap.extract_features(
                    self._database,
                    self._images,
                    names,
                    pycolmap.CameraMode.SINGLE,
                    reader_options=reader | self._camera_of(group["names"]),
                    extraction_options=options,
                )
        with pycolmap.Database.open(self._database) as database:
            self._ids = [database.read_image_with_name(name).image_id for name in self._names]

    def _camera_of(self, names: Sequence[str]) -> dict[str, int]:
        """Return the reader's option that gives these images the camera of any that has been read already.

        Without it each batch would get a camera of its own, and so would the rest of a batch that was interrupted.
        """
        with pycolmap.Database.open(self._database) as database:
            known = {image.name: image.camera_id for image in database.read_all_images()}
        return next(({"existing_camera_id": known[name]} for name in names if name in known), {})

    def _match(self, stage: str, pairs: Sequence[Pair]) -> None:
        path = self._folder / "pairs.txt"
        size = 100 * self._threads
        for index, batch in enumerate(_batches(pairs, size)):
            _report(stage, index * size, len(pairs))
            path.write_text("".join(f"{self._names[a]} {self._names[b]}\n" for a, b in batch), "utf-8")
            options = {"num_threads": self._threads}
            pycolmap.match_image_pairs(self._database, options, {"match_list_path": path})

    def _map(self, stage: str) -> list[Any]:
        out = self._folder / "models"  # which COLMAP insists on writing
        options = {"num_threads": self._threads, "random_seed": 0, "min_model_size": _MIN_MODEL_SIZE}
        placed = itertools.count(2)
        count = len(self._names)
        _report(stage, 0, count)
        models = pycolmap.incremental_mapping(
            self._database,
            self._images,
            out,
            options | {"extract_colors": False} | _FEWER_ADJUSTMENTS,
            next_image_callback=lambda: _report(stage, min(next(placed), count), count),
        )
        shutil.rmtree(out, ignore_errors=True)
        return list(models.values())

    def _is_ordered(self) -> bool:
        with pycolmap.Database.open(self._database) as database:
            matched = [len(_inliers(database, *pair)) > 0 for pair in itertools.pairwise(self._ids)]
        return sum(matched) >= _ORDERED_SHARE * len(matched)

    def _sequential_models(self) -> list[Any]:
        """Return the models of neighbours' matches. They are kept, since the database will soon hold other matches."""
        kept = self._folder / "sequential"
        count = len(self._names)
        if not kept.exists():
            models = self._map("Following the order")
            if all(model.num_reg_images() < count for model in models):  # a blurred stretch can be bridged
                self._match("Bridging gaps", self._across_gaps(models))
                models = self._map("Following the order again")
            scratch = self._folder / "unfinished"
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            for index, model in enumerate(models):
                _write_model(model, scratch / str(index))
            scratch.rename(kept)
        return [pycolmap.Reconstruction(path) for path in sorted(kept.glob("*/"))]

    def _across_gaps(self, models: Sequence[Any]) -> list[Pair]:
        placed = [set(model.reg_image_ids()) for model in models]
        pairs = _neighbours(len(self._ids), _WIDE_NEIGHBOURS)
        return [(a, b) for a, b in pairs if not any({self._ids[a], self._ids[b]} <= each for each in placed)]

    def _retrieved(self) -> list[Pair]:
        """Pair each image with those whose features are most like its own, going by their VLAD descriptors."""
        with pycolmap.Database.open(self._database) as database:
            stored = (database.read_descriptors(each) for each in self._ids)
            descriptors = [np.array(each.data).reshape(-1, 128) for each in stored]
        if sum(map(len, descriptors)) < _WORDS:
            return []
        signatures = vlad(descriptors)
        return _best_pairs(signatures @ signatures.T, range(len(self._ids)), _RETRIEVED)

    def _nearby(self, models: Sequence[Any]) -> Iterable[Pair]:
        """Pair each image with those that face its way, and that were taken at other times."""
        for model in models:
            placed = set(model.reg_image_ids())
            indices = np.flatnonzero([each in placed for each in self._ids])
            axes = np.array([model.images[self._ids[index]].viewing_direction() for index in indices])
            cosines = np.where(np.abs(indices - indices[:, None]) > _NEIGHBOURS, axes @ axes.T, -np.inf)
            yield from _best_pairs(np.where(cosines > 0.8, cosines, -np.inf), indices.tolist(), _NEARBY)

    def _drop_contradictions(self, pairs: Sequence[Pair], models: Sequence[Any]) -> None:
        with pycolmap.Database.open(self._database) as database:
            for model in models:
                placed = set(model.reg_image_ids())
                for a, b in ((self._ids[a], self._ids[b]) for a, b in pairs):
                    matches = _inliers(database, a, b)
                    if {a, b} <= placed and len(matches) and not _agrees(model, a, b, matches):
                        database.delete_inlier_matches(a, b)

    def _share_intrinsics(self, model: Any) -> None:
        """Give a lens's portrait and landscape images the same focal length and distortion, and adjust the model.

        COLMAP needs a camera for each size, and would otherwise fit the rarer one to its few images.
        """
        cameras = {image.name: image.camera_id for image in model.images.values()}
        is_changed = False
        options = pycolmap.BundleAdjustmentOptions(print_summary=False)
        options.ceres.solver_options.max_num_iterations = 30
        options.ceres.solver_options.num_threads = self._threads
        _report("Refining the cameras", 0, 1)
        pycolmap.bundle_adjustment(model, options)
        for groups in self._lenses:
            placed = [[cameras[name] for name in group["names"] if name in cameras] for group in groups]
            found = [model.cameras[ids[0]] for ids in sorted(placed, key=len, reverse=True) if ids]
            for camera in found[1:]:
                values = camera.params.copy()
                shared = camera.focal_length_idxs() + camera.extra_params_idxs()
                values[shared] = found[0].params[shared]
                camera.params = values
                is_changed = True
        if is_changed:
            options.refine_focal_length = options.refine_extra_params = False
            pycolmap.bundle_adjustment(model, options)
        model.update_point_3d_errors()


def _write_model(model: Any, folder: Path) -> None:
    """Write a binary model, and check the sizes of its files. On a full disk COLMAP cuts them short in silence."""
    folder.mkdir(parents=True, exist_ok=True)
    model.write(folder)
    images = [model.images[each] for each in model.reg_image_ids()]
    record_bytes = {
        "cameras.bin": [24 + 8 * len(camera.params) for camera in model.cameras.values()],
        "images.bin": [73 + len(image.name.encode()) + 24 * image.num_points2D() for image in images],
        "points3D.bin": [51 + 8 * point.track.length() for point in model.points3D.values()],
    }
    for path in folder.iterdir():
        # Each file starts with a count of 8 bytes.
        if path.stat().st_size < 8 + sum(record_bytes.get(path.name, ())):
            raise OSError(f"{path} could not be written whole")


def vlad(descriptors: Sequence[np.ndarray]) -> np.ndarray:
    """Return a unit vector for each image's [N, 128] descriptors: their summed residuals from k-means' centres."""
    random = np.random.default_rng(0)
    per_photo = max(_WORDS, _VOCABULARY_SAMPLES // len(descriptors))
    samples = np.concatenate([random.permutation(own)[:per_photo] for own in descriptors]).astype(np.float32)
    words = random.permutation(samples)[:_WORDS]

    def residuals(some: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        nearest = (some @ words.T - (words**2).sum(axis=1) / 2).argmax(axis=1)
        members = np.eye(_WORDS, dtype=np.float32)[nearest]
        counts = members.sum(axis=0)[:, None]
        return members.T @ some - counts * words, counts

    for _ in range(8):
        sums, counts = residuals(samples)
        words = words + sums / counts.clip(1)
    sums = np.array([residuals(own.astype(np.float32))[0] for own in descriptors])
    # Each word counts alike, so that a repeated texture does not outweigh the rest.
    sums = (sums / np.linalg.norm(sums, axis=2, keepdims=True).clip(1e-9)).reshape(len(sums), -1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(1e-9)


def _agrees(model: Any, first: int, second: int, matches: np.ndarray) -> bool:
    """Tell whether these matches with the first image's points put the second camera about where the model does."""
    source, target = model.images[first], model.images[second]
    ends = [(source.point2D(a), target.point2D(b).xy) for a, b in matches.tolist()]
    known = [(model.point3D(point.point3D_id).xyz, pixel) for point, pixel in ends if point.has_point3D()]
    if len(known) < _MIN_POINTS:
        return False
    points, pixels = map(np.array, zip(*known, strict=True))
    options = {"ransac": {"max_num_trials": 200}}
    if (found := pycolmap.estimate_absolute_pose(pixels, points, target.camera, options)) is None:
        return False
    pose = found["cam_from_world"]
    position = target.projection_center()
    shift = np.linalg.norm(pose.inverse().translation - position)
    distance = np.median(np.linalg.norm(points - position, axis=1))
    turn = pose.rotation.angle_to(target.cam_from_world().rotation)
    return turn < _MAX_TURN and shift < _MAX_SHIFT * distance


def _inliers(database: Any, first: int, second: int) -> np.ndarray:
    if not database.exists_two_view_geometry(first, second):
        return np.zeros((0, 2), int)
    return database.read_two_view_geometry(first, second).inlier_matches


def _neighbours(count: int, overlap: int) -> list[Pair]:
    return [(a, b) for a in range(count) for b in range(a + 1, min(a + 1 + overlap, count))]


def _best_pairs(scores: np.ndarray, indices: Sequence[int], per_photo: int) -> list[Pair]:
    np.fill_diagonal(scores, -np.inf)
    best = ((a, b) for a, row in enumerate(scores) for b in np.argsort(-row)[:per_photo] if row[b] > -np.inf)
    return [(indices[min(pair)], indices[max(pair)]) for pair in best]


def _batches(items: Sequence[Any], size: int) -> Iterable[Sequence[Any]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _report(stage: str, done: int, total: int) -> None:
    print(json.dumps([stage, done, total]), flush=True)


if __name__ == "__main__":
    pycolmap.logging.minloglevel = int(pycolmap.logging.Level.FATAL)
    pycolmap.set_random_seed(0)
    SfmJob(Path(sys.argv[1])).run()
