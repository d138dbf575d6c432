"""Damage in photos' files, and the metadata that their copies keep."""

import io
import json
import shutil
import struct
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

from nerfkit.config.settings import DataSettings
from nerfkit.data import jpeg
from nerfkit.data.damage import require_undamaged
from nerfkit.data.formats import read_scene
from nerfkit.data.formats.writing import TransformsWriter
from nerfkit.data.images import list_images, read_rgba
from nerfkit.data.metadata import read_tags, stripped
from nerfkit.data.prepare.photos import copy_photos
from nerfkit.errors import InputError
from tests.captures import ring, sharp_capture, write_transforms

TAG = ExifTags.Base
SECRET = "Zq7secret"
KEPT = {TAG.Make: "Phone", TAG.FocalLengthIn35mmFilm: 27, TAG.ExposureTime: 1 / 120, TAG.FNumber: 1.8}
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def encoded(kind="JPEG", mode="RGB", pixels=None, **options):
    file = io.BytesIO()
    Image.fromarray(sharp_capture()[1][0] if pixels is None else pixels).convert(mode).save(
        file, kind, **options
    )
    return file.getvalue()


def segment(marker, payload):
    return struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + payload


def save_private(path, pixels=None, orientation=1, **options):
    """Save a photo with SECRET in every place that its format has for one."""
    exif, secret = Image.Exif(), SECRET.encode()
    exif.update({TAG.Make: "Phone", TAG.Artist: SECRET, TAG.Orientation: orientation})
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSAreaInformation: secret}
    shot = {tag: value for tag, value in KEPT.items() if tag != TAG.Make}
    exif[ExifTags.IFD.Exif] = shot | {TAG.MakerNote: secret, TAG.BodySerialNumber: SECRET}
    text = PngImagePlugin.PngInfo()
    text.add_text("Author", SECRET)
    text.add_itxt("XML:com.adobe.xmp", SECRET)
    kind = Image.registered_extensions()[path.suffix]
    thumbnail = encoded(pixels=np.zeros((8, 8, 3), np.uint8), comment=SECRET)
    content = encoded(
        kind, pixels=pixels, exif=exif.tobytes(), xmp=secret, comment=SECRET, pnginfo=text, **options
    )
    if kind == "JPEG":
        extras = segment(0xE0, b"JFXX\0\x10" + thumbnail) + segment(0xED, b"Photoshop 3.0\0" + secret)
        content = content[:2] + extras + content[2:-2] + segment(0xFE, secret) + content[-2:]
    if kind in ("JPEG", "PNG"):
        content += thumbnail + b"ftypmp42" + secret  # as a depth map and a motion photo's video follow
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def files_with(text, folder):
    """List the files that hold `text`, hidden ones too, other than those of a reconstruction's run."""
    files = [path for path in folder.rglob("*") if path.is_file() and not path.is_relative_to(folder / "run")]
    assert files
    return [path for path in files if text.encode() in path.read_bytes() + bytes(path.relative_to(folder))]


def assert_is_clean(copy):
    tags = read_tags(copy)
    del tags[ExifTags.IFD.Exif]
    assert tags.pop(TAG.Make) == "Phone" and SECRET.encode() not in copy.read_bytes()
    assert {tag: float(value) for tag, value in tags.items()} == pytest.approx(
        {tag: value for tag, value in KEPT.items() if tag != TAG.Make}
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.jpg", {"icc_profile": PROFILE}),
        ("a.jpg", {"progressive": True}),
        ("a.jpg", {"restart_marker_rows": 1}),
        ("a.jpg", {"keep_rgb": True}),  # only the Adobe segment says that it is not YCbCr
        ("a.jpg", {"mode": "CMYK"}),
        ("a.png", {"icc_profile": PROFILE}),
        ("a.png", {"mode": "P", "transparency": 3}),
    ],
)
def test_an_upright_photo_is_copied_with_its_pixels_and_nothing_private(name, options):
    original = save_private(Path("in", name), **options)
    require_undamaged([original])
    (copy,) = copy_photos([original], Path("out"), 3200)
    assert_is_clean(copy)
    assert copy.name == name and np.array_equal(read_rgba(copy), read_rgba(original))
    for key in ("icc_profile", "adobe_transform"):
        assert Image.open(copy).info.get(key) == Image.open(original).info.get(key)
    assert name == "a.png" or copy.read_bytes().count(jpeg.SIGNATURE) == 1


@pytest.mark.parametrize(
    ("name", "orientation", "side"),
    [("a.jpg", 6, 999), ("a.jpg", 1, 99), ("a.png", 1, 99), ("a.webp", 1, 999)],
)
def test_a_converted_photo_has_nothing_private(name, orientation, side):
    (copy,) = copy_photos([save_private(Path("in", name), orientation=orientation)], Path("out"), side)
    assert_is_clean(copy)


def test_of_an_mpo_file_only_the_first_image_is_kept():
    second = Image.new("RGB", (16, 16))
    (path := Path("a.jpg")).write_bytes(encoded("MPO", save_all=True, append_images=[second]))
    require_undamaged([path])
    Path("b.jpg").write_bytes(stripped(path))
    assert (Image.open(path).format, Image.open("b.jpg").format) == ("MPO", "JPEG")
    assert np.array_equal(read_rgba(Path("b.jpg")), read_rgba(path))


def test_a_tag_of_the_wrong_type_is_left_out():
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {TAG.FocalLength: SECRET, TAG.ISOSpeedRatings: 200}
    Path("a.jpg").write_bytes(encoded(exif=exif.tobytes()))
    Path("b.jpg").write_bytes(stripped(Path("a.jpg")))
    assert read_tags(Path("b.jpg")).keys() == {ExifTags.IFD.Exif, TAG.ISOSpeedRatings}


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_jpeg_that_is_cut_anywhere_is_refused_even_if_opencv_would_fill_it(options, monkeypatch):
    monkeypatch.setattr(cv2, "imdecode", lambda *given: np.zeros((180, 240, 3), np.uint8))  # as 4.10 does
    content = save_private(path := Path("a.jpg"), **options).read_bytes()
    end = content.rindex(jpeg.SIGNATURE)  # of the first image
    for length in (*np.random.default_rng(0).integers(0, end, 40), end - 2, end - 1):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match=r"a\.jpg"):
            read_rgba(path)
    path.write_bytes(content[: end + 20])  # only what trails the image is cut
    read_rgba(path)


def test_a_jpeg_that_would_end_in_grey_is_refused_and_a_grey_one_is_not():
    content = encoded()
    (path := Path("a.jpg")).write_bytes(content[: len(content) // 2] + content[-2:])
    with pytest.raises(InputError, match="damaged or cut short"):
        read_rgba(path)
    path.write_bytes(encoded(pixels=np.full((16, 16, 3), 128, np.uint8)))
    assert (read_rgba(path)[..., :3] == 128).all()


@pytest.mark.extra("pillow_heif")
def test_all_damaged_photos_are_named_at_once_and_no_sound_one():
    import pillow_heif

    pillow_heif.register_heif_opener()
    kinds = {"jpg": "JPEG", "png": "PNG", "heic": "HEIF", "webp": "WEBP", "tif": "TIFF", "bmp": "BMP"}
    files = {}
    for suffix, kind in kinds.items():
        content = encoded(kind)
        files[f"good-{suffix}.{suffix}"] = content
        files[f"bad-half-{suffix}.{suffix}"] = content[: len(content) // 2]
        files[f"bad-head-{suffix}.{suffix}"] = content[:30]
        files[f"bad-empty-{suffix}.{suffix}"] = b""
    for index, options in enumerate(({}, {"progressive": True}, {"restart_marker_rows": 1})):
        content = encoded(quality=95, **options)
        start, end = content[: len(content) // 2], content[len(content) // 2 + 2048 :]
        files[f"bad-closed-{index}.jpg"] = start + content[-2:]
        files[f"bad-gap-{index}.jpg"] = start + end
        files[f"bad-zeros-{index}.jpg"] = start + bytes(2048) + end
        files[f"good-padded-{index}.jpg"] = content[:-2] + bytes(500) + content[-2:]
        files[f"good-motion-{index}.jpg"] = content + np.random.default_rng(0).bytes(5000)
    files["bad-bit.png"] = files["good-png.png"][:5000] + b"flipped" + files["good-png.png"][5007:]
    for name, content in files.items():
        Path(name).write_bytes(content)
    with pytest.raises(InputError) as caught:
        require_undamaged(list_images(Path()))
    named = [line.split(":")[0].strip() for line in str(caught.value).splitlines()[1:]]
    assert named == sorted(name for name in files if name.startswith("bad"))


def test_a_written_scene_holds_its_own_images_and_no_path():
    folder = write_transforms(Path(SECRET).absolute(), ring(4, 240, 180))
    document = json.loads((folder / "transforms.json").read_text())
    for frame, name in zip(document["frames"], ("a.jpg", "b.png", "c.webp", "../other/a.jpg"), strict=True):
        save_private(folder / "photos" / name)
        frame["file_path"] = f"photos/{name}"
    (folder / "transforms.json").write_text(json.dumps(document))
    scene = read_scene(DataSettings(str(folder), llffhold=0)).with_unique_names()
    photos = {frame.name: frame.pixels(False) for frame in scene.splits["train"]}
    TransformsWriter(Path("out/transforms.json"), scene).write(scene.cameras("train"))
    shutil.rmtree(folder)
    moved = Path("out").rename("moved")
    assert files_with(SECRET, moved) == []
    for frame in json.loads((moved / "transforms.json").read_text())["frames"]:
        assert (moved / frame["file_path"]).is_file()  # as nerfstudio looks for it
    frames = read_scene(DataSettings("moved")).splits["train"]
    assert len(frames) == 4 and all(
        np.array_equal(frame.pixels(False), photos[frame.name]) for frame in frames
    )
