"""Finding all the damaged photos of a capture, before any long work starts."""

from collections.abc import Sequence
from pathlib import Path

from nerfkit.data import jpeg
from nerfkit.data.images import ImageFile, read_rgba, require_reader
from nerfkit.errors import InputError
from nerfkit.host.progress import progress_bar
from nerfkit.host.threads import parallel_map, thread_count


def require_undamaged(photos: Sequence[Path]) -> None:
    """Decode every photo, and raise one InputError that names all those that are damaged or cut short."""
    results = progress_bar(parallel_map(_decoding_fault, photos), "Checking the photos", len(photos))
    faults = {path: fault for path, fault in zip(photos, results, strict=True) if fault}
    jpegs = [path for path in photos if path not in faults and _is_jpeg(path)]
    batches = [jpegs[start :: thread_count()] for start in range(thread_count())]
    for damage in parallel_map(jpeg.scan_damage, batches):
        faults |= {path: f"{path}: the image is damaged ({warning})" for path, warning in damage.items()}
    if faults:
        lines = "".join(f"\n  {faults[path]}" for path in photos if path in faults)
        raise InputError(
            f"{len(faults)} of the {len(photos)} photos cannot be used. "
            f"Replace or remove them, and run the same command again.{lines}"
        )


def _decoding_fault(path: Path) -> str | None:
    require_reader(path)  # a format that is not read, or a missing package, is reported only once
    try:
        ImageFile.at(path)
        read_rgba(path)
    except InputError as error:
        return str(error)
    return None


def _is_jpeg(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(jpeg.SIGNATURE)) == jpeg.SIGNATURE
