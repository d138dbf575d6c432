"""Automatic camera paths stay in the free space that the capture saw."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from nerfkit.cameras.box import Box
from nerfkit.cameras.paths import PATHS, choose_path
from nerfkit.cameras.poses import from_quaternion
from nerfkit.outputs.render_cameras import choose_cameras
from nerfkit.outputs.surface.free_space import find_obstacles
from tests.blocks import UP, Blocks, circling, crosses, looking, renderer_of_blocks

STATUE = (-0.5, -0.5, 0), (0.5, 0.5, 2)
CROP = Box(np.array([0, 0, 1.0]), np.array([1.1, 2, 1.1]), np.array([[0.0, 0, 1], [1, 0, 0], [0, 1, 0]]))
LOOPS = pytest.mark.parametrize("name", ["turntable", "orbit", "spiral"])


def path_among(blocks, cameras, name="auto", frames=60, box=None, **options):
    checkpoint = SimpleNamespace(model=Blocks(blocks), training_cameras=cameras)
    return choose_cameras(checkpoint, name, frames, box, **options).cameras


def positions_of(cameras):
    return np.array([camera.position for camera in cameras])


def degrees_round(places):
    return np.degrees(np.ptp(np.unwrap(np.arctan2(places[:, 1], places[:, 0]))))


def goes_through(block, cameras):
    places = positions_of(cameras)
    return crosses(block, places[:-1], places[1:]).any()


@LOOPS
def test_a_loop_stays_in_front_of_glass_that_only_left_room_for_close_ups(name):
    """The glass is at x = -1.8, and no depth map shows it."""
    cameras = circling(range(-100, 101, 10), 5, 2) + circling(range(120, 241, 20), 1.6, 2)
    places = positions_of(path_among([STATUE], cameras, name, box=CROP))
    assert places[:, 0].min() > -1.8 and degrees_round(places) > 60


@LOOPS
def test_a_loop_goes_no_farther_out_than_the_cameras_on_each_side(name):
    angles = np.radians(range(0, 360, 10))
    cameras = [looking((6 * np.cos(each), 3.5 * np.sin(each), 1.5), (0, 0, 1)) for each in angles]
    places = positions_of(path_among([STATUE], cameras, name, box=CROP))
    assert np.hypot(places[:, 0] / 6, places[:, 1] / 3.5).max() < 1.15


@LOOPS
@pytest.mark.parametrize("inner", [3.9, 2.0], ids=["pillar", "wall"])
def test_a_loop_passes_inside_a_pillar_and_turns_back_at_a_wall(name, inner):
    obstacle = (inner, -0.8, 0), (6, 0.8, 5)
    path = path_among([STATUE, obstacle], circling(range(25, 340, 10), 4.5, 2), name, box=CROP)
    places = positions_of(path)
    assert not goes_through(obstacle, path) and not crosses(obstacle, places, 0 * places + UP).any()
    assert (degrees_round(places) > 340) == (inner > 3) and degrees_round(places) > 60


def test_a_floater_that_other_views_see_through_is_no_obstacle():
    cameras = circling(range(0, 360, 10), 5, 2)
    clean, dirty = Blocks([STATUE]), Blocks([STATUE, ((0.8, -0.3, 2.1), (1.2, 0.3, 2.5))])
    usual = clean.render
    clean.render = lambda camera, options: (dirty.render if camera.position[0] > 4.9 else usual)(
        camera, options
    )
    points = np.array([[1.2, 0, 2.3], [0.5, 0, 1]])
    for model, expected in ((clean, [False, True]), (dirty, [True, True])):
        obstacles = find_obstacles(replace(renderer_of_blocks(), model=model), cameras)
        assert obstacles.is_solid(points).tolist() == expected


def test_a_turntable_round_one_thing_in_a_room_follows_the_cameras_that_saw_it():
    behind = [looking((-4, y, 1.5), (-9, y, 1)) for y in np.linspace(-4, 4, 20)]
    path = path_among([STATUE], circling(range(-80, 81, 10), 4, 1.5) + behind, box=CROP)
    assert positions_of(path)[:, 0].min() > 0


def test_an_arc_that_faces_much_one_way_is_followed_and_not_cut_across():
    cameras = circling(range(-45, 46, 5), 4, 1.5)
    assert np.linalg.norm(positions_of(path_among([STATUE], cameras))[:, :2], axis=1) == pytest.approx(
        4, abs=0.1
    )


def test_a_spiral_gives_way_to_a_surface_among_forward_facing_cameras():
    shelf = (-0.4, -1.2, 0), (3, 1.2, 4)
    along = [(-3, y) for y in np.linspace(-3, 3, 13)]
    sides = [[(x, y) for x in np.linspace(-2.5, 4, 14)] for y in (-3, 3)]
    cameras = [looking((x, y, 1.5), (x + 5, y, 1.2)) for x, y in sides[0][::-1] + along + sides[1]]
    assert choose_path(cameras)[0] == "spiral" and goes_through(shelf, PATHS["spiral"](cameras, 60))
    assert not goes_through(shelf, path_among([shelf], cameras))


def corridor_walk():
    """There and back round the end of a wall, at 0.25 a photo and with a shaking hand."""
    random = np.random.default_rng(0)
    leg = np.arange(-6, 0, 0.25)
    bend = np.linspace(-np.pi / 2, np.pi / 2, 8)
    way = (
        [(x, -0.5) for x in leg]
        + [(0.5 * np.cos(a), 0.5 * np.sin(a)) for a in bend]
        + [(x, 0.5) for x in leg[::-1]]
    )
    places = np.column_stack([way, np.full(len(way), 1.5)])
    aheads = np.gradient(places, axis=0)
    aheads = aheads / np.linalg.norm(aheads, axis=1, keepdims=True) - 0.3 * UP
    cameras = [looking(place, place + ahead, 16) for place, ahead in zip(places, aheads, strict=True)]
    shakes = (from_quaternion(np.array([1, *random.normal(0, 0.02, 3)])) for _ in cameras)
    return [
        replace(camera, pose=np.column_stack([camera.pose[:, :3] @ shake, camera.position]))
        for camera, shake in zip(cameras, shakes, strict=True)
    ]


WALLS = [((-7, -0.1, 0), (0, 0.1, 3)), ((-7, -1.1, 0), (2, -1, 3)), ((-7, 1, 0), (2, 1.1, 3))]


@pytest.mark.parametrize("fps", [24, None])
def test_a_walk_goes_round_a_wall_level_and_at_a_walking_pace(fps):
    path = path_among(WALLS, corridor_walk(), frames=fps and 10, fps=fps)
    places = positions_of(path)
    forward = np.array([camera.forward for camera in path])
    assert not any(goes_through(wall, path) for wall in WALLS)
    assert places[[0, -1], :2] == pytest.approx(np.array([[-6, -0.5], [-6, 0.5]]), abs=0.4)
    speeds = (fps or 30) * np.linalg.norm(np.diff(places, axis=0), axis=1)
    turns = (fps or 30) * np.degrees(np.linalg.norm(np.diff(forward, axis=0), axis=1))
    assert np.median(speeds) > 0.4 and speeds.max() < 1.6 and turns.max() < 55
    assert max(abs(camera.pose[:, 0] @ UP) for camera in path) < 0.02


def test_a_count_of_frames_samples_the_same_walk_and_a_crop_of_the_room_changes_nothing():
    room = replace(CROP, size=np.full(3, 20.0))
    whole = positions_of(path_among(WALLS, corridor_walk(), frames=None))
    few = positions_of(path_among(WALLS, corridor_walk(), frames=3, box=room))
    assert few == pytest.approx(whole[[0, len(whole) // 2, -1]], abs=0.05)


@pytest.mark.parametrize("seed", range(3))
def test_photos_in_no_order_are_not_joined_through_a_wall(seed):
    wall = (-4.5, -0.05, 0), (9, 0.05, 3)
    places = [(x, y, 1.5) for x in np.arange(-6.0, 6) for y in (-0.45, 0.45)]
    cameras = [looking(place, np.add(place, (3, 0, -0.5))) for place in places]
    path = path_among(
        [wall], [cameras[each] for each in np.random.default_rng(seed).permutation(24)], "cameras"
    )
    assert not goes_through(wall, path) and np.ptp(positions_of(path)[:, 0]) > 3


@pytest.mark.parametrize("name", PATHS)
def test_squeezed_photos_give_a_path_with_square_pixels(name):
    cameras = [replace(each, fx=0.75 * each.fx) for each in circling(range(0, 360, 30), 4, 2)]
    (view,) = PATHS[name](cameras, 1)
    assert (view.width, view.height) == (64, 48) and view.fx == pytest.approx(view.fy)
