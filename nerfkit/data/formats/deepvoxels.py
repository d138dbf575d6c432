"""DeepVoxels: `{train,validation,test}/<shape>/`, each with `rgb/*.png` and `pose/*.txt`."""

from pathlib import Path

from nerfkit.cameras.camera import Camera
from nerfkit.config.settings import DataSettings
from nerfkit.data.formats.frames import FrameMaker, checked_numbers, checked_pose
from nerfkit.data.images import ImageFile, list_images
from nerfkit.data.limits import check_frames
from nerfkit.data.scene import Frame, Scene
from nerfkit.errors import InputError
from nerfkit.text import decode_text

_FOLDERS = {"train": "train", "val": "validation", "test": "test"}


def read_deepvoxels(folder: Path, data: DataSettings) -> Scene:
    shapes = sorted(path.parent.name for path in folder.glob("train/*/intrinsics.txt"))
    shape = data.shape or (shapes[0] if len(shapes) == 1 else "greek")
    if shape not in shapes:
        choices = ", ".join(shapes)
        raise InputError(f"{folder}: there is no shape {shape!r}. Pass --shape with one of: {choices}")
    path = folder / "train" / shape / "intrinsics.txt"
    lines = [line.split() for line in _text(path).splitlines()] + [[]] * 5
    focal, cx, cy = checked_numbers(lines[0][:3], [(3,)], f"{path}: line 1").tolist()
    height, width = map(round, checked_numbers(lines[4], [(2,)], f"{path}: line 5").tolist())

    maker = FrameMaker()
    splits = dict[str, list[Frame]]()
    for split, name in _FOLDERS.items():
        root = folder / name / shape
        poses = sorted(path for path in root.glob("pose/*.txt") if path.name[0] != ".")
        files = list_images(root / "rgb")
        check_frames(len(poses), root)
        if len(poses) != len(files):
            raise InputError(f"{root}: there are {len(poses)} poses and {len(files)} images")
        splits[split] = []
        for source, file in zip(poses, files, strict=True):
            matrix = checked_numbers(_text(source).split(), [(16,)], f"{source}: the pose").reshape(4, 4)
            camera = Camera(checked_pose(matrix, f"{source}: the pose"), focal, focal, cx, cy, width, height)
            splits[split].append(maker.frame(file.name, camera, ImageFile.at(file), str(path)))
    maker.require(splits["train"], folder / "train" / shape)
    return Scene("deepvoxels", splits, "RDF", findings=maker.findings())


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return decode_text(file.read(4096))
    except (OSError, UnicodeError) as error:
        raise InputError(f"{path}: cannot be read as text ({error})") from None
