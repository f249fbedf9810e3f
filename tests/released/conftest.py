"""What the released manual shows keeps working, and what a release stored opens and resumes."""

import json
import shlex
import shutil
import zlib
from importlib.metadata import entry_points
from pathlib import Path

import pytest
from typer.testing import CliRunner


@pytest.fixture(scope="session")
def command():
    """Runs `etude WORDS` in this process, and requires an exit status unless that is None."""
    app = entry_points(group="console_scripts")["etude"].load()

    def run(*words, status=0):
        words = shlex.split(words[0]) + [str(word) for word in words[1:]]
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        assert status in (None, result.exit_code), result.output
        return result

    return run


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    """Each release's folder, byte for byte as if its runs had been trained there."""
    root = tmp_path_factory.mktemp("released")
    for path in Path(__file__).parent.glob("stored/*.tar.xz"):
        release = path.name.partition(".")[0]
        shutil.unpack_archive(path, root / release, filter="data")
        for file in (root / release).rglob("adapter_*.json"):
            file.write_text(file.read_text().replace("<here>", str(root / release)))
            if (sums := file.with_name("checksums.json")).exists():
                changed = {file.name: zlib.crc32(file.read_bytes())}
                sums.write_text(json.dumps(json.loads(sums.read_text()) | changed))
    return root


@pytest.fixture
def workplace(unpacked, tmp_path, monkeypatch):
    """The current folder, with the models `base` and `teacher`, `rows.jsonl` and `own.py`."""
    for name in ("base", "teacher", "rows.jsonl", "own.py"):
        (tmp_path / name).symlink_to(unpacked / "f694e2d" / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # recipes name models
