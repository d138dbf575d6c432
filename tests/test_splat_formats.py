"""Reading and writing Gaussians as PLY, SPZ and glTF, and opening other programs' files."""

import gzip
import itertools
import json
import math
import struct
from dataclasses import replace
from pathlib import Path

import imageio.v3 as iio
import numpy as np
import pytest

from nerfkit.cameras.camera import Camera
from nerfkit.cameras.poses import from_quaternion, look_at
from nerfkit.cameras.rig import up_direction
from nerfkit.config.settings import ComputeSettings
from nerfkit.errors import InputError
from nerfkit.outputs.renderer import renderer_of
from nerfkit.outputs.scores import psnr
from nerfkit.outputs.splat_files.gltf import encode_glb
from nerfkit.outputs.splat_files.opening import open_splat_file
from nerfkit.outputs.splat_files.ply import encode_ply, read_ply
from nerfkit.outputs.splat_files.rounding import with_rounded_harmonics
from nerfkit.outputs.splat_files.splats import SH_DC, Splats, harmonics
from nerfkit.outputs.splat_files.spz import decode_spz, encode_spz
from tests.browser import needs_browser, new_page
from tests.helpers import until
from tests.splat_files import ply_columns, ply_file, random_splats, spz_file
from tests.test_viewer import picture, served

UP = np.array([0.0, -1, 0])
CAMERA = Camera.with_fov(look_at(np.array([1.0, -1, -3]), np.zeros(3), UP), 50, 48, 40)
COLUMNS = ply_columns(random_splats())
PLY = ply_file(COLUMNS)
SPZ = encode_spz(random_splats())
# Worked out from Niantic's description: (1, -2, 0.5), 20% opaque, sizes e^-2, e^-3 and e^-4, and a turn about x.
ONE = bytes([0, 16, 0, 0, 224, 255, 0, 8, 0]), bytes([51]), bytes([255, 0, 153]), bytes([128, 112, 96])
TURN = {2: bytes([204, 128, 128]), 3: struct.pack("<I", 3 << 30 | 434 << 20)}


def opened(content, name="a.ply", up=None):
    Path(name).write_bytes(content)
    return open_splat_file(Path(name), up)


def image_of(content, camera=CAMERA, name="a.ply"):
    return renderer_of(opened(content, name, "-y"), ComputeSettings(device="cpu")).render(camera).rgba


def from_ply(content):
    Path("read.ply").write_bytes(content)
    with Path("read.ply").open("rb") as file:
        return read_ply(file)[0]


def assert_same(one, other, **tolerances):
    one, other = (
        replace(each, quaternions=from_quaternion(each.quaternions), opacity_logits=each.opacities)
        for each in (one, other)
    )
    for name, array in one.arrays().items():
        np.testing.assert_allclose(array, getattr(other, name), atol=tolerances.get(name, 1e-5), err_msg=name)


@pytest.mark.parametrize("degree", range(4))
def test_moved_gaussians_look_the_same_to_a_camera_that_moved_with_them(degree):
    random = np.random.default_rng(degree)
    matrix = np.eye(4)
    matrix[:3] = np.column_stack(
        [random.uniform(0.1, 9) * from_quaternion(random.normal(size=4)), random.normal(size=3)]
    )
    splats = random_splats(degree=degree)
    moved, camera = splats.transformed(matrix), CAMERA.transformed(matrix)
    expected = image_of(encode_ply(splats))
    assert psnr(image_of(encode_ply(moved), camera), expected) > 60
    assert (
        not degree
        or psnr(image_of(encode_ply(replace(moved, sh_rest=splats.sh_rest)), camera), expected) < 35
    )


def test_a_ply_has_inrias_properties_in_inrias_order():
    splats = random_splats()
    header, _, body = encode_ply(splats).partition(b"end_header\n")
    names = [line.split()[2] for line in header.decode().splitlines() if line.startswith("property float")]
    rest = [f"f_rest_{index}" for index in range(45)]
    assert " ".join(names[:9]) == "x y z nx ny nz f_dc_0 f_dc_1 f_dc_2" and names[9:54] == rest
    assert " ".join(names[54:]) == "opacity scale_0 scale_1 scale_2 rot_0 rot_1 rot_2 rot_3"
    table = np.frombuffer(body, "<f4").reshape(len(splats), 62)
    for name, column in ply_columns(replace(splats, quaternions=splats.unit_quaternions)).items():
        assert (table[:, names.index(name)] == column).all()


@pytest.mark.parametrize(
    "style",
    [
        {},
        {"form": "binary_big_endian"},
        {"form": "ascii"},
        {"form": "ascii", "newline": "\r\n"},
        {"newline": "\r\n", "comments": ["Größe", "end_header is below"]},
        {"kind": "double"},
        {"kind": "float32"},
    ],
)
def test_a_ply_is_read_however_it_is_written(style):
    assert_same(from_ply(ply_file(COLUMNS | {"filter_3D": COLUMNS["x"]}, **style)), random_splats())


def test_flat_gaussians_with_two_scales_are_thin():
    scales = from_ply(
        ply_file({name: column for name, column in COLUMNS.items() if name != "scale_2"})
    ).log_scales
    assert (scales[:, :2] == random_splats().log_scales[:, :2]).all() and (scales[:, 2] < -7).all()


def assert_is_the_one(splats):
    quaternions = np.array([[0.8, 0.6, 0, 0]])
    colour = np.array([[0.5, -0.5, 0.1]]) / 0.15
    expected = Splats(
        np.array([[1, -2, 0.5]]),
        np.array([[-2, -3, -4]]),
        quaternions,
        np.log([0.25]),
        colour,
        np.zeros((1, 0, 3)),
    )
    assert_same(splats, expected, quaternions=0.02)


@pytest.mark.parametrize("version", [2, 3])
def test_an_spz_has_niantics_layout(version):
    body = b"".join([*ONE, TURN[version]])
    assert_is_the_one(splats := decode_spz(spz_file(body, version)))
    assert not splats.is_antialiased
    assert decode_spz(spz_file(body + b"an extension", version, flags=3)).is_antialiased
    with_rest = decode_spz(
        spz_file(body + bytes([128, 192, 128, 0, 128, 128, 128, 128, 160]), version, degree=1)
    )
    assert with_rest.sh_rest.tolist() == [[[0, 0.5, 0], [-1, 0, 0], [0, 0, 0.25]]]


@pytest.mark.extra("zstandard")
def test_spz_version_4_is_read():
    import zstandard

    def version_4(parts):
        streams = [zstandard.compress(part) for part in parts]
        table = [
            struct.pack("<QQ", len(stream), len(part)) for stream, part in zip(streams, parts, strict=True)
        ]
        return b"".join([struct.pack("<4sIIBBBBI12x", b"NGSP", 4, 1, 0, 12, 0, 5, 32), *table, *streams])

    assert_is_the_one(decode_spz(content := version_4([*ONE, TURN[3]])))
    for damaged in (content[:-3], content[:40], content[:112] + bytes(60), version_4([*ONE, bytes(10**7)])):
        with pytest.raises(InputError, match=r"damaged|cut short"):
            decode_spz(damaged)


@pytest.mark.parametrize(("degree", "size"), [(0, 1), (1, 0.02), (2, 100), (3, 1)])
def test_an_spz_keeps_its_gaussians_to_half_a_step(degree, size):
    splats = random_splats(degree=degree, seed=degree).transformed(np.diag([size] * 3 + [1.0]))
    steps = {"means": size / 200, "log_scales": 1 / 32, "quaternions": 0.005, "opacity_logits": 1 / 510}
    assert_same(decode_spz(encode_spz(splats, 1)), splats, **steps, sh_dc=0.0131, sh_rest=1 / 256)


def test_a_far_dome_does_not_wrap_round_in_an_spz():
    splats = random_splats()
    splats.means[0] = 5000, -5000, 0
    assert np.abs(decode_spz(encode_spz(splats)).means - splats.means).max() < 1e-3
    splats.log_scales[:60] = -14  # dots, which the blur alone makes visible
    assert len(decode_spz(encode_spz(splats))) == 200
    splats.means[0] = 1e7
    with pytest.raises(InputError, match="SPZ cannot hold"):
        encode_spz(splats)


def test_harmonics_are_rounded_for_the_directions_of_the_photos():
    splats = random_splats()
    offsets = splats.means - CAMERA.position
    basis = harmonics(offsets / np.linalg.norm(offsets, axis=1, keepdims=True))

    def error(cameras):
        rounded = with_rounded_harmonics(replace(splats, cameras=cameras), 1 / 8)
        assert np.abs(rounded.sh_rest * 8 - np.rint(rounded.sh_rest * 8)).max() < 1e-4
        change = np.einsum("nk,nkc->nc", basis, rounded.sh_rest - splats.sh_rest)
        return np.square(change + SH_DC * (rounded.sh_dc - splats.sh_dc)).mean()

    assert error((CAMERA,)) < 0.5 * error(())


def test_a_glb_has_the_extensions_attributes():
    splats = random_splats(degree=2)
    content = encode_glb(splats)
    magic, version, total, length = struct.unpack_from("<4sIII", content)
    assert (magic, version, total, length % 4) == (b"glTF", 2, len(content), 0)
    tree, binary = json.loads(content[20 : 20 + length]), content[28 + length :]
    (primitive,) = tree["meshes"][0]["primitives"]
    assert primitive["mode"] == 0 and primitive["extensions"]["KHR_gaussian_splatting"]["kernel"] == "ellipse"

    def attribute(name, prefix="KHR_gaussian_splatting:"):
        view = tree["bufferViews"][tree["accessors"][primitive["attributes"][prefix + name]]["bufferView"]]
        return np.frombuffer(binary, "<f4", view["byteLength"] // 4, view["byteOffset"]).reshape(
            len(splats), -1
        )

    rest = [attribute(f"SH_DEGREE_{degree}_COEF_{n}") for degree in (1, 2) for n in range(2 * degree + 1)]
    opacities = attribute("OPACITY")[:, 0]
    geometry = attribute("POSITION", ""), np.log(attribute("SCALE")), attribute("ROTATION")[:, [3, 0, 1, 2]]
    logits = np.log(opacities / (1 - opacities))
    assert_same(Splats(*geometry, logits, attribute("SH_DEGREE_0_COEF_0"), np.stack(rest, axis=1)), splats)


BAD_FILES = {
    "empty.ply": (b"", "not a PLY"),
    "spz.ply": (SPZ, "not a PLY"),
    "header.ply": (PLY[:300], "header has no end"),
    "typo.ply": (PLY.replace(b"float x", b"flat x"), "damaged at 'property flat x'"),
    "twice.ply": (PLY.replace(b"float y", b"float x"), "twice"),
    "short.ply": (PLY[:-1], "promises 200 Gaussians, and at most 199 follow"),
    "text.ply": (ply_file(COLUMNS, "ascii")[:-500], "damaged"),
    "none.ply": (ply_file(COLUMNS, count=0), "no Gaussians"),
    "negative.ply": (ply_file(COLUMNS, count=-1), "damaged"),
    "huge.ply": (ply_file(COLUMNS, count=10**15), "promises 1,000,000,000,000,000"),
    "cloud.ply": (ply_file({name: COLUMNS[name] for name in "xyz"}), "a point cloud"),
    "mesh.ply": (
        b"ply\nformat ascii 1.0\nelement vertex 3\nproperty float x\nelement face 1\nend_header\n",
        "a mesh",
    ),
    "compressed.ply": (ply_file({"packed_position": COLUMNS["x"]}, kind="uint"), "compressed PLY"),
    "opacity.ply": (PLY.replace(b"opacity", b"alpha"), "lack the property opacity"),
    "rest.ply": (PLY.replace(b"f_rest_44", b"other"), "44 f_rest"),
    "nan.ply": (ply_file(COLUMNS | {"x": np.full(200, np.nan)}), "200 of its 200"),
    "empty.spz": (b"", "not an SPZ"),
    "text.spz": (gzip.compress(b"some words, which are not splats"), "not an SPZ"),
    "short.spz": (SPZ[:-40], "cut short"),
    "flipped.spz": (SPZ[:2000] + bytes([SPZ[2000] ^ 1]) + SPZ[2001:], "damaged"),
    "few.spz": (spz_file(bytes(20), count=2), "does not hold the 2"),
    "newer.spz": (spz_file(bytes(20), version=5), "version 5"),
    "degree.spz": (spz_file(bytes(20), degree=200), "header is damaged"),
    "huge.spz": (spz_file(bytes(20), count=2**32 - 1), "cannot hold its 4,294,967,295"),
    "bomb.spz": (spz_file(bytes(2 * 10**6), count=10**5), "cannot hold its 100,000"),
    "tail.spz": (spz_file(bytes(2 * 10**6)), "more than the 1"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_refused_by_name_and_cause(name):
    content, words = BAD_FILES[name]
    with pytest.raises(InputError, match=f"^{name}: .*{words}"):
        opened(content, name)


def test_a_file_that_the_memory_cannot_hold_is_refused(monkeypatch):
    monkeypatch.setattr("nerfkit.host.limits.free_memory_bytes", lambda: 10_000)
    for name, content in ("a.ply", PLY), ("a.spz", SPZ):
        with pytest.raises(InputError, match="its 200 Gaussians needs"):
            opened(content, name)


def test_random_damage_is_refused_or_opens():
    random = np.random.default_rng(0)
    refused = 0
    for (name, content), _ in itertools.product([("a.ply", PLY), ("a.spz", SPZ)], range(40)):
        damaged = bytearray(content)
        damaged[random.integers(1500)] = random.integers(256)
        try:
            assert 198 <= len(opened(damaged, name, "-y").model.field_module) <= 200
        except InputError:
            refused += 1
    assert refused > 60


def test_a_few_broken_gaussians_are_left_out_with_a_warning(caplog):
    splats = random_splats()
    splats.means[0, 0] = np.nan
    splats.quaternions[1] = 0
    splats.opacity_logits[2] = np.inf
    splats.log_scales[3, 0] = -np.inf
    image = image_of(ply_file(ply_columns(splats)))
    assert "2 of its 200" in caplog.text and psnr(image, image_of(PLY)) > 25


def test_an_antialiased_gaussian_keeps_its_light_as_the_blur_widens_it():
    def light(pixels, **style):
        """Return what one Gaussian of this deviation in pixels gives, over what it would without any blur."""
        size = pixels * np.linalg.norm(CAMERA.position) / CAMERA.fx
        one = replace(random_splats(1, 0), means=np.zeros((1, 3)), log_scales=np.full((1, 3), math.log(size)))
        image = image_of(ply_file(ply_columns(replace(one, opacity_logits=np.zeros(1))), **style))
        return image[..., 3].sum() / 255 / (math.pi * pixels**2)

    assert light(0.5) == pytest.approx(0.55 / 0.25, rel=0.05)
    for pixels in (0.5, 3):
        assert light(pixels, comments=["SplatRenderMode: mip"]) == pytest.approx(1, rel=0.05)


def standing_scene(up):
    """A ball on a wide, flat ground, far from the origin."""
    splats = random_splats(1500, 0)
    splats.means[:1000] *= 4, 0, 4
    splats.log_scales[:1000, 1] = -6
    splats.quaternions[:1000] = 1, 0, 0, 0
    splats.means[1000:] += 0, 1.5, 0
    right = np.array([1.0, 0, 0])
    matrix = np.eye(4)
    matrix[:3] = np.column_stack([right, up, np.cross(right, up), (50, 60, 70)])
    return splats.transformed(matrix)


@pytest.mark.parametrize(
    ("name", "up", "given", "comments"),
    [
        ("a.ply", (0, -0.866, 0.5), None, ()),
        ("a.ply", (0, 0, 1), None, ["Vertical Axis: z"]),
        ("a.ply", (0, 0, -1), "-z", ()),
        ("a.spz", (0, 1, 0), None, ()),
        ("a.spz", (0, -1, 0), None, ()),
    ],
)
def test_a_files_cameras_stand_upright_and_see_its_subject(name, up, given, comments):
    splats = standing_scene(np.array(up, float))
    is_ply = name == "a.ply"
    content = (
        ply_file(ply_columns(splats), comments=comments)
        if is_ply
        else gzip.compress(gzip.decompress(encode_spz(splats)))
    )
    cameras = opened(content, name, given).training_cameras
    assert up_direction(cameras) @ up > 0.99
    assert all(camera.sees(splats.means[1000:]).mean() > 0.5 for camera in cameras)


def test_a_file_is_rendered_and_converted(nerfkit):
    Path("in.PLY").write_bytes(PLY)
    assert "200 Gaussians" in nerfkit("render", "in.PLY", "--out", "a.png", "--size", 40).out
    nerfkit("export", "in.PLY", "--out", "b.spz")
    nerfkit("render", "b.spz", "--out", "b.png", "--size", 40)
    assert iio.imread("a.png").std() > 20 and psnr(iio.imread("a.png"), iio.imread("b.png")) > 30
    assert "being exported" in nerfkit("export", "b.spz", "--out", "b.spz", "--max_splats", 5, status=2).err
    assert "not a run" in nerfkit("export", "b.spz", "--out", "b.safetensors", status=2).err
    assert "b.spz: not a run" in nerfkit("eval", "b.spz", status=2).err


@pytest.mark.slow
@pytest.mark.extra("viser")
@needs_browser
def test_the_viewer_shows_a_file():
    red = replace(random_splats(degree=0), sh_dc=np.tile([1.5, -1.5, -1.5], (200, 1)))
    Path("a.ply").write_bytes(ply_file(ply_columns(red)))
    with (
        served("view", "a.ply", "--port", 21_700, "--device", "cpu") as (_, address),
        new_page(800, 480) as page,
    ):
        page.goto(address)
        until(lambda: (picture(page).astype(int) @ (1, -1, -1) > 100).mean() > 0.05, seconds=90)


@pytest.mark.real_data
@pytest.mark.parametrize(("name", "up"), [("camera.ply", (0, -0.79, -0.61)), ("camera.spz", (0, 1, 0))])
def test_brushs_and_scaniverses_files_are_upright_and_in_view(real_data, name, up):
    checkpoint = open_splat_file(real_data / "splats" / name, None)
    assert (
        len(checkpoint.model.field_module) == 8192 and up_direction(checkpoint.training_cameras) @ up > 0.99
    )
    assert checkpoint.model.is_antialiased == (name == "camera.spz")
    image = renderer_of(checkpoint, ComputeSettings(device="cpu")).render(
        checkpoint.training_cameras[0].shrunk(8)
    )
    assert image.rgba[30:45, 40:60, 3].mean() > 64
