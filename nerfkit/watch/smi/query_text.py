"""The output of `nvidia-smi -q` and `-a`. A paste may lose its indentation, so headings set the context."""

import re

from nerfkit.watch.records import Sample
from nerfkit.watch.smi.values import REASON, as_gpu, as_samples, has_readings, seconds

_ANYWHERE = {
    "product name": "name",
    "gpu uuid": "uuid",
    "fan speed": "fan_percent",
    "gpu current temp": "temperature_c",
    "gpu t.limit temp": "headroom_c",
    "gpu current t.limit temp": "headroom_c",
    "gpu max operating temp": "hottest",
    "gpu slowdown temp": "slowdown_at",
    "memory current temp": "memory_temperature_c",
}
_POWER = {
    **dict.fromkeys(("power draw", "average power draw", "instantaneous power draw"), "power_w"),
    **dict.fromkeys(("current power limit", "enforced power limit"), "power_limit_w"),
}
_UNDER = {
    "fb memory usage": {"total": "memory_total_mib", "used": "memory_used_mib", "free": "memory_free_mib"},
    "utilization": {"gpu": "utilization_percent"},
    "clocks": {"sm": "sm_clock_mhz"},
    "max clocks": {"sm": "max_sm_clock_mhz"},
    **dict.fromkeys(("power readings", "gpu power readings", "gpu ceiling power limit"), _POWER),
    "clocks event reasons counters": {
        "sw power capping": "power_cap_us",
        "sw thermal slowdown": "sw_thermal_us",
        "hw thermal slowdown": "hw_thermal_us",
        "hw power braking": "power_brake_us",
    },
}
_REASON_HEADINGS = ("clocks event reasons", "clocks throttle reasons")
_CARD = re.compile(r"gpu [0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.\d")


class _Card:
    def __init__(self) -> None:
        self.texts: dict[str, str] = {}
        self.processes: int | None = None
        self._heading = ""
        self._mig_indent: int | None = None

    def take(self, indent: int, key: str, value: str | None) -> None:
        # The slices of a MIG card have memory sections of their own, indented under this heading.
        if self._mig_indent is not None and indent > self._mig_indent:
            return
        self._mig_indent = indent if key in ("mig device", "mig devices") and value is None else None
        if key == "processes" and value in (None, "None"):
            self.processes = 0
        if value is None:
            self._heading = key
        elif self._heading == "processes" and key == "type":
            # The desktop's processes, of type G or C+G, do not count.
            self.processes = (self.processes or 0) + (value in ("C", "M", "M+C"))
        elif name := _ANYWHERE.get(key) or _UNDER.get(self._heading, {}).get(key):
            if name not in self.texts or value != "N/A":
                self.texts[name] = value
        elif self._heading in _REASON_HEADINGS:
            self.texts[REASON + key.replace(" ", "_")] = value


def read_text(text: str) -> list[Sample]:
    moments: list[tuple[float | None, list[_Card]]] = [(None, [_Card()])]
    for line in text.splitlines():
        line = line.lstrip(">")  # quoted in a reply
        if _CARD.fullmatch(line.strip().lower()):
            moments[-1][1].append(_Card())
            continue
        key, colon, value = line.partition(":")
        key = " ".join(key.lower().split())
        if key == "timestamp":
            moments.append((seconds(value), [_Card()]))
        elif key:
            moments[-1][1][-1].take(len(line) - len(line.lstrip()), key, value.strip() if colon else None)
    return as_samples(
        (time, [as_gpu(card.texts, card.processes) for card in cards if has_readings(card.texts)])
        for time, cards in moments
    )
