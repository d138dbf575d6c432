"""Fetching a public scene from a zip file, and checking that it is the real one."""

import hashlib
import http.client
import logging
import tempfile
import urllib.request
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
from tqdm import tqdm

from nerfkit.cameras.camera import LENS
from nerfkit.config.settings import DataSettings
from nerfkit.data.formats.transforms import read_blender
from nerfkit.data.images import read_rgba
from nerfkit.data.scene import SPLITS, Frame
from nerfkit.errors import InputError, RunError
from nerfkit.files import WriteError, require_writable, write_file, writing
from nerfkit.host.threads import parallel_map

log = logging.getLogger(__name__)

_TIMEOUT_S = 30
_MAX_ARCHIVE_BYTES, _MAX_MEMBER_BYTES = 8 << 30, 64 << 20
_FAILURES = OSError, ValueError, EOFError, http.client.HTTPException, zipfile.BadZipFile, zlib.error


@dataclass(frozen=True)
class PublicScene:
    name: str  # of its folder in the archives
    urls: tuple[str, ...]
    images: tuple[int, int, int]  # r_0.png and onwards, in each split
    digest: str  # as `scene_digest` gives it
    credit: str

    def files(self) -> list[str]:
        counts = zip(SPLITS, self.images, strict=True)
        images = [f"{split}/r_{index}.png" for split, count in counts for index in range(count)]
        return [f"transforms_{split}.json" for split in SPLITS] + images


EASYSHIP = PublicScene(
    name="Easyship",
    urls=(
        "https://github.com/silver-obelisk/jnerf/archive/aeb5c111b8b514079cbd132291b4ad56ef5343e2.zip",
        "https://cloud.tsinghua.edu.cn/f/63016014a4ad410997f5/?dl=1",
    ),
    images=(300, 30, 0),
    digest="881df8f366b85c44cdb8b632e8d7ed778264e298e2f7e1a0f7073e305918337a",
    credit="It comes from the Second Jittor AI Challenge, which states no licence for it.",
)


def get(scene: PublicScene, folder: Path, url: str | None = None) -> None:
    """Put the scene in `folder`, whole or not at all. A folder that has contents is only checked."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        try:
            _check(scene, folder)
        except InputError as error:
            raise InputError(f"{folder} exists, and is left alone: {error}. Move it, or pass --out") from None
        log.info("%s is already in %s, and is intact.", scene.name, folder)
        return

    require_writable(folder)
    for source in (url,) if url else scene.urls:
        log.info("Getting %s from %s", scene.name, source)
        with tempfile.TemporaryDirectory(prefix=".download-", dir=folder.parent) as scratch:
            staged = Path(scratch, scene.name)
            try:
                _unpack(scene, _fetch(source, Path(scratch, "archive.zip")), staged)
                _check(scene, staged)
            except WriteError:  # another source would not help
                raise
            except _FAILURES as error:
                log.warning("%s: %s", source, error)
                continue
            if folder.exists():
                folder.rmdir()
            staged.rename(folder)
        text = "%s is in %s, and its pixels and cameras are the expected ones. %s"
        log.info(text, scene.name, folder, scene.credit)
        return
    advice = "If you have a zip file of it, pass its path or address as --url"
    raise RunError(f"could not get {scene.name}. {advice}")


def scene_digest(folder: Path) -> str:
    """Return the SHA-256 of the cameras and decoded pixels, which recompressing or reformatting does not change."""

    def digest(frame: Frame) -> bytes:
        camera = np.round(frame.camera.row()[:LENS] * 1e5).astype("<i8").tobytes()
        pixels = read_rgba(frame.source).tobytes() if frame.source else b""
        return hashlib.sha256(frame.name.encode() + camera + pixels).digest()

    splits = read_blender(folder, DataSettings()).splits
    frames = [frame for split in SPLITS for frame in splits[split]]
    return hashlib.sha256(b"".join(parallel_map(digest, frames))).hexdigest()


def _check(scene: PublicScene, folder: Path) -> None:
    if missing := [name for name in scene.files() if not (folder / name).is_file()]:
        raise InputError(f"it lacks {len(missing)} of {scene.name}'s files, such as {missing[0]}")
    if scene_digest(folder) != scene.digest:
        raise InputError(f"its pixels or cameras are not those of {scene.name}")


def _fetch(source: str, target: Path) -> Path:
    if not source.lower().startswith(("http://", "https://")):
        return Path(source).expanduser()
    with urllib.request.urlopen(source, timeout=_TIMEOUT_S) as response, target.open("wb") as file:
        total = response.length
        with tqdm(
            desc="Downloading", total=total, unit="B", unit_scale=True, leave=False, delay=1, disable=None
        ) as bar:
            while block := response.read(1 << 20):
                with writing(target):
                    bar.update(file.write(block))
                if file.tell() > _MAX_ARCHIVE_BYTES:
                    raise InputError("the download is over 8 GB, so it is not the scene")
        if total is not None and file.tell() < total:
            raise InputError(f"the download broke off after {file.tell():,} of {total:,} bytes")
    return target


def _unpack(scene: PublicScene, archive: Path, folder: Path) -> None:
    """Extract only the expected names, so that nothing in the archive chooses a path."""
    with zipfile.ZipFile(archive) as zipped:
        members = {PurePosixPath(member.filename.replace("\\", "/")): member for member in zipped.infolist()}
        roots = [path.parent for path in members if path.name == "transforms_train.json"]
        roots = [root for root in roots if len(roots) == 1 or root.name.lower() == scene.name.lower()]
        if not roots:
            raise InputError(f"the archive holds no {scene.name} folder")
        for name in scene.files():
            member = members.get(roots[0] / name)
            if member is None or member.file_size > _MAX_MEMBER_BYTES or member.flag_bits & 1:
                raise InputError(f"{name} is missing from the archive, or is too large or encrypted")
            write_file(folder / name, zipped.read(member))
