"""Whether a process is training in a run folder.

The run's lock is only looked at. To take it, however briefly, could turn away a run that starts.
"""

import errno
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Literal

import psutil

from etude.runs.folder import RunFolder

_LOCKS = Path("/proc/locks")  # Linux lists this machine's there
_OWN_DISKS = re.compile(r"ext[234]|xfs|btrfs|zfs|f2fs|overlay|tmpfs")


class Activity:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._sees_locks = _LOCKS.exists() and _on_own_disk(folder.path.resolve())
        self._left_as: tuple[int, ...] | None = None

    def state(self) -> Literal["running", "stopped", "unknown"]:
        """It is unknown where a run could hold a lock that does not show on this machine."""
        if _held(self._folder.path / ".lock"):
            self._sees_locks, self._left_as = True, None
            return "running"
        before, self._left_as = self._left_as, self._folder.changed()
        if before not in (None, self._left_as):  # written from a container, or kept as a mirror
            self._sees_locks = False
        return "stopped" if self._sees_locks else "unknown"


def _held(lock: Path) -> bool:
    with suppress(OSError):
        # Not by device too: on btrfs and overlays, a file's is not the one in the list.
        if re.search(rf"FLOCK .*:{lock.stat().st_ino} ", _LOCKS.read_text(encoding="utf-8")):
            return True
    if sys.platform != "win32":
        with suppress(OSError), lock.open("rb") as file:
            try:
                os.lockf(file.fileno(), os.F_TEST, 0)  # NFS shows other machines' locks this way
            except OSError as error:
                return error.errno in (errno.EACCES, errno.EAGAIN)
    return False


def _on_own_disk(path: Path) -> bool:
    kinds = {Path(disk.mountpoint): disk.fstype for disk in psutil.disk_partitions(all=True)}
    kind = next((kinds[place] for place in (path, *path.parents) if place in kinds), "")
    return bool(_OWN_DISKS.fullmatch(kind))
