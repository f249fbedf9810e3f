"""A user's paths and text files, compressed or not."""

import io
import json
import lzma
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from etude.errors import InputError, first_line

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}


def user_path(given: str | os.PathLike[str]) -> Path:
    """With `~` expanded as a shell does it. `Path.expanduser` raises for `~runs/a`."""
    return Path(os.path.expanduser(given))


def cache_folder() -> Path:
    """For what can be made again, and so may be deleted at any time."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "etude")
    return user_path(os.environ.get("ETUDE_CACHE") or usual)


def format_of(path: Path) -> str:
    """The suffix that says what a file holds: `.csv` for `a.CSV.gz`."""
    return Path(path.stem if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def _open_bytes(path: Path) -> Any:
    if not (compression := COMPRESSIONS.get(path.suffix.lower())):
        return path.open("rb")
    import pyarrow

    return lzma.open(path) if compression == "xz" else pyarrow.input_stream(path, compression)


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """UTF-8, UTF-16 or UTF-32, with any line endings."""
    try:
        with _open_bytes(path) as binary:
            encoding = json.detect_encoding(binary.read(4))
        with io.TextIOWrapper(_open_bytes(path), encoding) as file:
            yield file
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from error
    except (OSError, EOFError, lzma.LZMAError) as error:
        damaged = f"it is not a whole {path.suffix} file ({first_line(error)})"
        reason = getattr(error, "strerror", None) or damaged
        raise InputError(f"Cannot read {path}: {reason}.") from error
