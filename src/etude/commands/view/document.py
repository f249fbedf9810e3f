"""The page as one HTML document: with the runs inside it, or asking a server for them."""

import gzip
import json
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from hashlib import sha256
from importlib.resources import files
from itertools import zip_longest
from typing import Any

from bokeh.util.paths import static_path

from etude.commands.view.report import Report
from etude.runs.folder import KINDS

SAMPLE_BYTES = 16_000_000  # in a single file, packed

_SCRIPTS = "dom source chart curves tokens cards turns search samples main"  # in order


def _part(name: str) -> str:
    return (files("etude.commands.view") / "page" / name).read_text(encoding="utf-8")


def document(packed: Mapping[str, str] | None = None) -> bytes:
    """`packed` holds the answers that a server would give, by path."""
    # Not plotly.js, whose start alone takes over a second.
    bokeh = [static_path() / "js" / f"{name}.min.js" for name in ("bokeh", "bokeh-api")]
    scripts = [file.read_text(encoding="utf-8") for file in bokeh]
    scripts.append('"use strict";\n' + "\n".join(_part(f"{name}.js") for name in _SCRIPTS.split()))
    hashes = (b64encode(sha256(script.encode()).digest()).decode() for script in scripts)
    # Only these scripts run, and nothing is fetched from anywhere else.
    policy = (
        "default-src 'none'; base-uri 'none'; form-action 'none'; img-src data:; "
        f"style-src 'unsafe-inline'; connect-src '{'none' if packed else 'self'}'; script-src "
        + " ".join(f"'sha256-{digest}'" for digest in hashes)
    )
    data = (
        f'<script type="text/plain" id="packed/{path}">{text}</script>'
        for path, text in (packed or {}).items()
    )
    tags = "\n".join([*data, *(f"<script>{script}</script>" for script in scripts)])
    return _part("page.html").format(policy=policy, style=_part("page.css"), scripts=tags).encode()


def single_file(report: Report) -> tuple[bytes, int]:
    """The document, and the number of steps whose samples it had no room for."""
    overview, room = report.overview(), SAMPLE_BYTES
    queues = [
        [(number, kind, step) for step in _spread(run["samples"][kind])]
        for number, run in enumerate(overview["runs"])
        for kind in KINDS
    ]
    packed = {}
    for number, kind, step in (one for turn in zip_longest(*queues) for one in turn if one):
        text = _packed(report.samples(number, kind, step))
        if (room := room - len(text)) < 0:
            break
        packed[f"samples/{number}/{kind}/{step}"] = text
    for number, run in enumerate(overview["runs"]):
        for kind, steps in run["samples"].items():
            run["samples"][kind] = [n for n in steps if f"samples/{number}/{kind}/{n}" in packed]
    left_out = sum(map(len, queues)) - len(packed)
    packed["overview"] = _packed(overview | {"left_out": left_out})
    return document(packed), left_out


def _spread(steps: Sequence[int]) -> Iterator[int]:
    """The last, the first, then ever finer between: wherever this is cut, it covers the run."""
    yield from steps[-1:]
    for n in sorted(range(len(steps) - 1), key=lambda n: -(n & -n or len(steps))):
        yield steps[n]


def _packed(value: Any) -> str:
    """As base64, no text of a run's can be taken for markup."""
    return b64encode(gzip.compress(encoded(value), compresslevel=4, mtime=0)).decode()


def encoded(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
