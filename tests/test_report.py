import os
import re
import subprocess
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import imageio.v3 as iio
import numpy as np
import pytest

from nerfkit.outputs.report.charts import Timeline
from nerfkit.watch.records import Sample, Session
from nerfkit.watch.telemetry import encode
from tests.watch.simulation import simulate

NAME = "<script>alert(1)<b>"


@pytest.fixture
def page(train, nerfkit):
    """The report of a real run, with the telemetry of a simulated hot GPU."""
    train("--expname", NAME, "--i_img", 2)
    samples = simulate(0, 400, "thermal", lambda t, step: 0.3 if t > 200 else 1, step_s=0.1, name=NAME)
    samples = [replace(sample, phases={NAME: sample.busy_s}) for sample in samples]
    Path("logs", NAME, "telemetry.jsonl").write_text("".join(map(encode, [Session(on_gpu=True), *samples])))
    return Path(nerfkit("report", Path("logs", NAME)).out.strip())


def test_the_page_is_whole_offline_and_treats_names_as_text(page):
    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(text := page.read_text("utf-8"))
    assert not {"script", "link", "iframe"} & {tag for tag, _ in tags}
    assert [attributes["src"][:15] for tag, attributes in tags if tag == "img"] == ["data:image/png;"] * 3
    for words in (
        "Speed, it/s",
        "GPU temperature",
        "GPU clock",
        "Memory",
        "PSNR",
        "thermal throttling on GPU 0",
    ):
        assert words in text
    assert "no readings" not in text
    assert "nan" not in re.sub(r"base64,[^\"]*", "", text)


def test_a_run_without_a_gpu_says_which_sensors_it_lacks(train, nerfkit):
    train()
    nerfkit("report", "logs/run", "--out", "page.html")
    assert Path("page.html").read_text("utf-8").count(": no readings") >= 2
    assert "not a nerfkit run" in nerfkit("report", "logs", status=2).err


def test_sessions_share_one_clock_and_speed_is_steps_over_time():
    first = [Session(), Sample(1.0, 10, 10, 1.0), Sample(2.0, 20, 10, 0.5, pauses={"render": 0.5})]
    timeline = Timeline([*first, Session(), Sample(4.0, 15, 5, 4.0)], [{"step": 15, "psnr": 20.0}])
    lines = {panel.title: list(panel.lines.values()) for panel in timeline.panels()}
    assert lines["Speed, it/s"][0].tolist() == [[1, 10], [2, 20], [6, 1.25]]
    assert lines["PSNR, dB"][0].tolist() == [[6, 20]]
    assert timeline.seconds_by_phase == {"rest of the step": 5.5, "render": 0.5}


@pytest.mark.program("chromium")
def test_chromium_draws_the_finding_over_the_second_half_of_the_charts(page, tmp_path):
    quiet = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    quiet += " disable-component-update"
    flags = [f"--{flag}" for flag in quiet.split()] + ["--no-sandbox"] * (os.geteuid() == 0)
    flags += [
        f"--user-data-dir={tmp_path / 'profile'}",
        "--window-size=1000,1100",
        f"--screenshot={tmp_path / 'shot.png'}",
    ]
    subprocess.run(
        ["chromium", *flags, page.absolute().as_uri()], check=True, capture_output=True, timeout=120
    )
    shot = iio.imread("shot.png")[600:900, :, :3].astype(int)
    tinted = np.flatnonzero(np.median(shot[..., 0] - shot[..., 2], axis=0) > 10)
    assert (tinted.min(), tinted.max()) == (pytest.approx(520, abs=40), pytest.approx(955, abs=25))


@pytest.mark.extra("tensorboard")
def test_tensorboard_gets_scalars_and_images(train):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    from tests.helpers import metrics

    train("--tensorboard", "--i_print", 2, "--i_img", 4)
    logged = EventAccumulator("logs/run/tensorboard").Reload()
    assert [event.value for event in logged.Scalars("train/psnr")] == pytest.approx(
        [line["psnr"] for line in metrics()]
    )
    assert set(logged.Tags()["images"]) == {"val", "final"}
