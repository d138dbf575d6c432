"""The output of `nvidia-smi -q -x`, whole or cut short."""

import contextlib
import re
from xml.etree import ElementTree

from nerfkit.watch.records import Gpu, Sample
from nerfkit.watch.smi.values import REASON, as_gpu, as_samples, is_absent, seconds

_ROOT = "<nvidia_smi_log>"
_COUNTER = "clocks_event_reasons_counters/clocks_event_reasons_counters_"
_POWER = ("gpu_power_readings", "power_readings")
_PATHS = {
    "name": ["product_name"],
    "uuid": ["uuid"],
    "fan_percent": ["fan_speed"],
    "temperature_c": ["temperature/gpu_temp"],
    "headroom_c": ["temperature/gpu_temp_tlimit"],
    "hottest": ["temperature/gpu_temp_max_gpu_threshold"],
    "slowdown_at": ["temperature/gpu_temp_slow_threshold"],
    "memory_temperature_c": ["temperature/memory_temp"],
    "sm_clock_mhz": ["clocks/sm_clock"],
    "max_sm_clock_mhz": ["max_clocks/sm_clock"],
    "utilization_percent": ["utilization/gpu_util"],
    **{f"memory_{part}_mib": [f"fb_memory_usage/{part}"] for part in ("used", "free", "total")},
    "power_w": [f"{group}/{kind}power_draw" for group in _POWER for kind in ("", "average_", "instant_")],
    "power_limit_w": [f"{group}/{kind}_power_limit" for group in _POWER for kind in ("current", "enforced")],
    "power_cap_us": [f"{_COUNTER}sw_power_cap"],
    "sw_thermal_us": [f"{_COUNTER}sw_therm_slowdown"],
    "hw_thermal_us": [f"{_COUNTER}hw_therm_slowdown"],
    "power_brake_us": [f"{_COUNTER}hw_power_brake"],
}
_REASON_TAG = re.compile(r"clocks_(?:event|throttle)_reason_(\w+)")


def read_xml(text: str) -> list[Sample]:
    # Starting at the root leaves out the DOCTYPE, so no entity is ever defined or fetched.
    roots = [_parse(_ROOT + document) for document in text.split(_ROOT)[1:]]
    return as_samples(
        (seconds(root.findtext("timestamp", "")), list(map(_gpu, root.findall("gpu")))) for root in roots
    )


def _parse(document: str) -> ElementTree.Element:
    """As much of the tree as there is."""
    parser: ElementTree.XMLPullParser = ElementTree.XMLPullParser(("start",))
    parser.feed(_ROOT)
    root: ElementTree.Element = next(iter(parser.read_events()))[1]  # type: ignore[assignment, misc]
    with contextlib.suppress(ElementTree.ParseError):
        # Process names are not always escaped, and are not needed.
        parser.feed(re.sub(r"<process_name>.*?</process_name>", "", document.removeprefix(_ROOT)))
        parser.close()
    return root


def _gpu(card: ElementTree.Element) -> Gpu:
    texts = {}
    for key, paths in _PATHS.items():
        found = [card.findtext(path, "").strip() for path in paths]
        texts[key] = next((text for text in found if not is_absent(text)), "")
    for element in card.iterfind("*/*"):
        if match := _REASON_TAG.fullmatch(element.tag):
            texts[REASON + match[1]] = (element.text or "").strip()
    listed = card.find("processes")
    if listed is None or (listed.text or "").strip() == "N/A":
        return as_gpu(texts)
    return as_gpu(texts, sum(kind.text in ("C", "M", "M+C") for kind in listed.iterfind("process_info/type")))
