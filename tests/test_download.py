"""`nerfkit data get`, against a server on the loopback address."""

import http.server
import io
import threading
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

from nerfkit.config.files import EASYSHIP_FOLDER
from nerfkit.data import download


def zipped(folder, prefix="repo-1/data/Easyship/", **changes):
    files = {prefix + path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.*")}
    files |= {"repo-1/data/Car/transforms_train.json": b"{}", "../outside.txt": b"x"}
    files |= {prefix + name: data for name, data in changes.items()}
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        for name, data in files.items():
            if data is not None:
                file.writestr(name, data)
    return archive.getvalue()


@pytest.fixture
def served(monkeypatch, scene_folder):
    """Pages by path. The tiny scene stands in for Easyship, with /first and /second as its sources."""
    pages = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path not in pages:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", pages.get("length", len(pages[self.path])))
            self.end_headers()
            self.wfile.write(pages[self.path])

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        urls = tuple(f"http://127.0.0.1:{server.server_port}/{name}" for name in ("first", "second"))
        stand_in = replace(
            download.EASYSHIP, urls=urls, images=(24, 4, 4), digest=download.scene_digest(scene_folder)
        )
        monkeypatch.setattr(download, "EASYSHIP", stand_in)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield pages
        server.shutdown()


def test_the_second_source_is_tried_and_only_the_scene_is_kept(nerfkit, served, scene_folder):
    served["/second"] = zipped(scene_folder)
    assert "404" in nerfkit("data", "get", "easyship").err
    assert len([path for path in Path("data").rglob("*") if path.is_file()]) == 35
    assert (EASYSHIP_FOLDER / "val/r_2.png").read_bytes() == (scene_folder / "val/r_2.png").read_bytes()
    served.clear()
    assert "is intact" in nerfkit("data", "get", "easyship").out


@pytest.mark.parametrize(
    "fault", ["not a zip", "broke off", "not those of Easyship", "val/r_1.png is missing"]
)
def test_a_bad_download_leaves_nothing_behind(nerfkit, served, scene_folder, fault):
    served |= {
        "not a zip": {"/first": b"<html>Sign in</html>"},
        "broke off": {"/first": b"PK", "length": 999},
        "not those of Easyship": {
            "/first": zipped(scene_folder, **{"val/r_1.png": (scene_folder / "val/r_2.png").read_bytes()})
        },
        "val/r_1.png is missing": {"/first": zipped(scene_folder, **{"val/r_1.png": None})},
    }[fault]
    assert fault in nerfkit("data", "get", "easyship", status=1).err
    assert not any(EASYSHIP_FOLDER.parent.iterdir())


def test_a_local_zip_and_an_occupied_folder(nerfkit, served, scene_folder):
    Path("mine.zip").write_bytes(zipped(scene_folder, prefix="easyship/"))
    nerfkit("data", "get", "easyship", "--url", "mine.zip", "--out", "here")
    Path("here/train/r_0.png").write_text("edited")
    assert "left alone" in nerfkit("data", "get", "easyship", "--out", "here", status=2).err
    assert Path("here/train/r_0.png").read_text() == "edited"
