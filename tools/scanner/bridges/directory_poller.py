"""Detection of new files by polling, because a network file system sends no events for another host's writes."""

import os
import time
from dataclasses import dataclass, field
from pathlib import Path

# Modification times have a low resolution, so a second change may leave a directory's mtime the same. For
# `_RESCAN_WINDOW_S` after each change, the directory is therefore listed every `_RESCAN_INTERVAL_S` regardless.
_RESCAN_WINDOW_S = 3.0
_RESCAN_INTERVAL_S = 0.02


@dataclass
class _DirectoryListing:
    """The most recent listing of one directory. Times in seconds are on the monotonic clock."""

    names: set[str] = field(default_factory=set)
    mtime_ns: int = -1
    last_change_s: float = 0.0
    last_scan_s: float = 0.0


class DirectoryPoller:
    """Reports the files that appear under `root`, recursively. Existing and hidden files are ignored."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._listings = {root: _DirectoryListing()}
        self.poll_new_files()

    def poll_new_files(self) -> list[Path]:
        """Return the sorted paths of the files created since the last call. Raise OSError if the root is unreadable."""
        new_files: list[Path] = []
        directories = list(self._listings)
        for directory in directories:  # new subdirectories are appended during the iteration
            try:
                new_entries = self._list_new_entries(directory)
            except OSError:
                if directory == self._root:
                    raise
                # Network errors can be transient, so a directory is removed only if its parent no longer lists it.
                if directory.name not in self._listings.get(directory.parent, _DirectoryListing()).names:
                    del self._listings[directory]
                continue
            for path in new_entries:
                if path.is_dir() and not path.is_symlink():
                    self._listings[path] = _DirectoryListing()
                    directories.append(path)
                else:
                    new_files.append(path)
        return sorted(new_files)

    def _list_new_entries(self, directory: Path) -> list[Path]:
        listing = self._listings[directory]
        mtime_ns = directory.stat().st_mtime_ns
        now_s = time.monotonic()
        if mtime_ns != listing.mtime_ns:
            listing.last_change_s = now_s
        elif now_s - listing.last_change_s > _RESCAN_WINDOW_S or now_s - listing.last_scan_s < _RESCAN_INTERVAL_S:
            return []
        names = set(os.listdir(directory))  # noqa: PTH208 (a Path per entry is slow in a large directory)
        new_names = names - listing.names
        listing.names, listing.mtime_ns, listing.last_scan_s = names, mtime_ns, now_s
        return [directory / name for name in new_names if not name.startswith(".")]
