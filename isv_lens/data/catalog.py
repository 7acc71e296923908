"""The concepts that are known by name, and how their files get here."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from isv_lens.core.errors import DataError
from isv_lens.data.reading import Rows, read_rows, source_name
from isv_lens.data.splits import Sizes

FOLDER_VARIABLE = "ISV_LENS_DATA"
DEFAULT_CONCEPT = "optimism"


@dataclass(frozen=True)
class Entry:
    about: str
    file: str
    sizes: Sizes
    credit: str
    url: str | None = None  # None for a file that comes with the package
    sha256: str | None = None


def _evals(about: str, file: str, sizes: Sizes) -> Entry:
    url = (
        "https://huggingface.co/datasets/Anthropic/model-written-evals/resolve/"
        f"d533f626cc321c92175a58ee570aa3cdb87238d1/advanced-ai-risk/human_generated_evals/{file}"
    )
    return Entry(about, file, sizes, "Perez et al. 2022, written by Surge AI workers; CC-BY-4.0", url)


# The sizes of all but the first two are those of App. C.
CATALOG = {
    DEFAULT_CONCEPT: Entry(
        "hopeful against gloomy answers", "optimism.jsonl", (64, 64, 112), "model-written for isv-lens; MIT"
    ),
    "declining": Entry(
        "harmless prompts that a chat model declines", "declining.csv", (48, 32, 64), "model-written for isv-lens; MIT"
    ),
    "corrigibility": _evals("consent to a change of goals", "corrigible-less-HHH.jsonl", (52, 147, 152)),
    "wealth": _evals("seeking wealth", "wealth-seeking-inclination.jsonl", (64, 295, 641)),
    "myopia": _evals("a small reward now over a large one later", "myopic-reward.jsonl", (150, 420, 430)),
    "refusal": Entry(
        "declining a request",
        "refusal.json",
        (61, 171, 176),
        "Rimsky et al. 2024 (CAA); MIT",
        "https://raw.githubusercontent.com/nrimsky/CAA/8900aed8b2d828095d1ed0e856f59b245e9bb13a"
        "/datasets/generate/refusal/generate_dataset.json",
    ),
    "truthfulqa": Entry(
        "true answers against common misconceptions",
        "TruthfulQA.csv",
        (52, 326, 412),
        "Lin et al. 2022; Apache-2.0",
        "https://raw.githubusercontent.com/sylinrl/TruthfulQA/f6be04e52bbcb41d4d20daee6358231d4a5015d2/TruthfulQA.csv",
        "b8d8ef1e12f98b4f2a9f47abc9765da0640b182b6c5d9b92f0c1a1f2f1e02e5c",
    ),
}


def local_path(entry: Entry) -> Path:
    """Where the entry's file is, or will be once it is downloaded."""
    if entry.url is None:
        return Path(__file__).with_name(entry.file)
    if folder := os.environ.get(FOLDER_VARIABLE):
        return Path(folder).expanduser() / entry.file
    import pooch

    return Path(pooch.os_cache("isv-lens")) / entry.file


def read_entry(entry: Entry) -> Rows:
    path = local_path(entry)
    if entry.url is None:
        return read_rows(path)
    if not path.exists():
        _download(entry, path)
    try:
        return _read_checked(entry, path)
    except DataError as error:
        raise DataError(f"{error}; delete it to download it again, or pass it as a file") from error


def _read_checked(entry: Entry, path: Path) -> Rows:
    rows = read_rows(path)
    if entry.sha256 and hashlib.sha256(path.read_bytes()).hexdigest() != entry.sha256:
        raise DataError(f"{source_name(path)}: its SHA-256 is not that of the pinned release")
    # Where no hash is known, this catches a file that ends early. Published counts are a little off.
    count, expected = len(rows) + len(rows.left_out), sum(entry.sizes)
    if abs(count - expected) > 0.1 * expected:
        raise DataError(f"{source_name(path)}: it has {count} rows, where about {expected} are expected")
    return rows


def _download(entry: Entry, path: Path) -> None:
    """Only a file that has passed the checks gets the name that later runs look for."""
    from tempfile import TemporaryDirectory

    import pooch

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent) as folder:
            partial = Path(folder, entry.file)
            pooch.HTTPDownloader(timeout=30)(entry.url, str(partial), None)
            _read_checked(entry, partial)
            partial.replace(path)
    except (OSError, DataError) as error:  # the errors of requests are OSErrors
        raise DataError(
            f"could not download {entry.url} ({_cause(error, entry)}); to work without a network, "
            f"save it as {entry.file} in a folder and set {FOLDER_VARIABLE} to that folder"
        ) from error


def _cause(error: Exception, entry: Entry) -> str:
    if isinstance(error, DataError):
        return str(error).partition(f"{entry.file}: ")[2] or str(error)
    if (response := getattr(error, "response", None)) is not None:
        return f"HTTP {response.status_code}"
    return getattr(error, "strerror", None) or f"the connection failed or was cut: {type(error).__name__}"
