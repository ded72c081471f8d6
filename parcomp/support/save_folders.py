"""Swapping the subfolder that holds a checkpoint's data, without touching anything of the user's.

A checkpoint is an index that points into one subfolder. Any other subfolder is ours only if it
holds a mark, which a save leaves in the subfolder that it is filling and in the one that it
replaces. A name alone proves nothing: a user may keep a `save-1000` of their own.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from parcomp.support.files import DRAFT_NAME, atomic_writer


def _mark_of(subfolder: Path) -> Path:
    # The mark has the subfolder's name, so a copy under another name is not marked.
    return subfolder / f".parcomp-may-remove-{subfolder.name}"


def create(subfolder: Path) -> None:
    """Several processes may create it at once. Its name must have been free before the save."""
    subfolder.mkdir(parents=True, exist_ok=True)
    _mark_of(subfolder).touch()


def is_marked(subfolder: Path) -> bool:
    return not subfolder.is_symlink() and os.path.isfile(_mark_of(subfolder))


def remove(subfolder: Path, our_files: re.Pattern[str]) -> None:
    """Removes a marked subfolder, but for the files that a user has put there."""
    # The mark goes last, so the next save finishes a removal that fails or is killed.
    with suppress(OSError):
        if not is_marked(subfolder):
            return
        for file in subfolder.iterdir():
            if our_files.fullmatch(file.name) or DRAFT_NAME.fullmatch(file.name):
                file.unlink(missing_ok=True)
        _mark_of(subfolder).unlink()
        subfolder.rmdir()


def remove_others(folder: Path, kept: Collection[Path], our_files: re.Pattern[str]) -> None:
    for subfolder in folder.iterdir():
        if subfolder not in kept:
            remove(subfolder, our_files)


def _flush(folder: Path) -> None:
    """Makes the folder's entries outlast a power cut, on the file systems that offer it."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def publish(
    index: Path, content: bytes, new: Path, old: Collection[Path], our_files: re.Pattern[str]
) -> None:
    """Replaces `index`, which points into `old`, by one that points into `new`, and tidies up."""
    for subfolder in old:
        with suppress(OSError):
            if not subfolder.is_symlink():
                _mark_of(subfolder).touch()
    _flush(new)
    with atomic_writer(index) as file:
        file.write(content)
    _flush(index.parent)
    # The save has succeeded, and the next one removes whatever is left.
    with suppress(OSError):
        _mark_of(new).unlink(missing_ok=True)
        remove_others(index.parent, [new], our_files)
