"""The table that bare `nvidia-smi` prints, once or repeatedly. It has no clocks and no throttle reasons."""

import re

from nerfkit.watch.logs.nvidia_smi.values import as_gpu, as_samples, seconds
from nerfkit.watch.records import Sample

_LONGEST_LINE = 300  # the rest of a paste may have far longer ones, on which the patterns would be slow
_STAMP = re.compile(r"[A-Z][a-z]{2} [A-Z][a-z]{2} +\d+ \d\d:\d\d:\d\d \d{4}")
_NAME = re.compile(r"\|? *(\d+) +(.+?) +(?:On|Off|TCC|WDDM|MCDM|N/A|ERR!) *\|.*\w:\w\w\.\d")
_ABSENT = r"N/A|ERR!"
_READINGS = re.compile(
    rf"(?P<fan_percent>\d+%|{_ABSENT}) +(?P<temperature_c>\d+C|{_ABSENT}) +(?P<performance_state>P\d+|{_ABSENT}) +"
    rf"(?P<power_w>\d+W|{_ABSENT}) */ *(?P<power_limit_w>\d+W|{_ABSENT})"
    r"(?: *\| *(?:(?P<memory_used_mib>\d+Mi?B) */ *(?P<memory_total_mib>\d+Mi?B)|[^|]*)"
    rf"(?: *\| *(?P<utilization_percent>\d+%|{_ABSENT}))?)?"
)
_PROCESS = re.compile(r"\| *(\d+) +(?:(?:N/A|\d+) +){0,2}\d+ +(C|G|C\+G|M|M\+C) ")


class _Table:
    def __init__(self, time: float | None) -> None:
        self.time, self.gpus = time, dict[int, dict[str, str]]()
        self.computing: list[int] | None = None  # the GPU of each compute process, if they are listed


def read_tables(text: str) -> list[Sample]:
    tables, time, named = [_Table(None)], None, None
    for line in (line[-_LONGEST_LINE:] for line in text.splitlines()):
        if stamp := _STAMP.search(line):
            time = seconds(stamp[0])
        elif found := _READINGS.search(line):
            index, name = named or (len(tables[-1].gpus), "")
            if time is not None or index in tables[-1].gpus:
                tables.append(_Table(time))
            texts = {
                key: value.replace("ERR!", "Error").replace("MB", "MiB")
                for key, value in found.groupdict("").items()
            }
            tables[-1].gpus[index], time, named = texts | {"name": name}, None, None
        elif "|" in line and (found := _NAME.search(line)):
            named = int(found[1]), found[2]
        elif "Processes:" in line:
            tables[-1].computing = []
        # The desktop's processes, of type G or C+G, do not count.
        elif (found := _PROCESS.search(line)) and "G" not in found[2] and tables[-1].computing is not None:
            tables[-1].computing.append(int(found[1]))
    return as_samples(
        (
            table.time,
            {
                index: as_gpu(texts, None if table.computing is None else table.computing.count(index))
                for index, texts in table.gpus.items()
            },
        )
        for table in tables
    )
