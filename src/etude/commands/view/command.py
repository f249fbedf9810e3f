"""`etude view`: serve the page until interrupted, or write it as one file."""

import threading
import time
import webbrowser
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from etude.commands.view.document import single_file
from etude.commands.view.report import Report
from etude.commands.view.server import serving
from etude.errors import InputError, os_explained
from etude.runs.display import Display
from etude.system import atomic
from etude.system.files import user_path


def view(runs: Sequence[Path], html: Path | None, port: int, browser: bool) -> None:
    if html and port:
        raise InputError("--port would have no effect: --html serves nothing. Remove one.")
    report = Report(runs)
    if html:
        _write(report, user_path(html))
        return
    with serving(report, port) as url, suppress(KeyboardInterrupt):
        print(url, flush=True)
        Display().say("Open that address. The page follows the runs, and Ctrl-C stops it.")
        with _opened(url) if browser else nullcontext():
            while True:
                time.sleep(3600)


@contextmanager
def _opened(url: str) -> Iterator[None]:
    """Any user can read a browser's command line, so it gets a private file that leads there."""
    with TemporaryDirectory(prefix="etude-view-") as folder:
        file = Path(folder, "open.html")
        file.write_text(f'<meta http-equiv="refresh" content="0; url={url}">', encoding="utf-8")
        # Some browsers return only once they are closed.
        threading.Thread(target=webbrowser.open, args=[file.as_uri()], daemon=True).start()
        yield


def _write(report: Report, target: Path) -> None:
    if target.exists() and not (target.is_file() and target.suffix.lower() in (".html", ".htm")):
        raise InputError(f"--html: {target} exists, and is not an HTML file. Choose another name.")
    page, left_out = single_file(report)
    with os_explained(f"--html: cannot write {target}"), atomic.replacing(target) as file:
        file.write_bytes(page)
    Display().say(f"Wrote {target} ({len(page) / 1e6:.1f} MB).")
    if left_out:
        Display().say(
            f"It has no room for the samples of {left_out:,} steps. The server shows all."
        )
