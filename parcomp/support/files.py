"""Reading files as people save them, and writing files so that a crash loses nothing."""

from __future__ import annotations

import json
import os
import re
import stat
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from parcomp.errors import ParcompError

StrPath = str | os.PathLike[str]

MAX_FILE_BYTES = 2 << 30

DRAFT_NAME = re.compile(r"\.[0-9a-f]{32}\.part")
"""Of the file that `atomic_writer` leaves behind if it is killed."""

# `Path` turns `gs://bucket` into `gs:/bucket`. A single letter is a drive, not a scheme.
_URL = re.compile(r"\s*([a-z][a-z0-9+.:-]+):/", re.IGNORECASE)


def local_path(path: StrPath) -> Path:
    """Refuses a URL, which `Path` would take for a folder of this host."""
    text = os.fspath(path)
    if url := _URL.match(text):
        cause = f"this is a {url[1]}:// URL, and parcomp reads and writes only files"
        raise ParcompError(f"{cause}; give a path, such as one where the storage is mounted", text)
    return Path(text)


def read_bytes(path: StrPath, limit: int = MAX_FILE_BYTES) -> bytes:
    """The content of a file, or of standard input for `-`."""
    too_large = ParcompError(f"the file is over the limit of {limit >> 20} MiB", str(path))
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            if os.fstat(file.fileno()).st_size > limit:
                raise too_large
            chunks, size = [], 0
            while chunk := file.read(1 << 26):
                chunks.append(chunk)
                size += len(chunk)
                if size > limit:
                    raise too_large
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        raise ParcompError(f"cannot read it: {cause.lower()}; check the path", str(path)) from None
    return b"".join(chunks)


def decode_text(data: bytes, place: str) -> str:
    """Text with plain line ends, from UTF-8, UTF-16 or UTF-32."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ParcompError("this is not text; save it as UTF-8", f"{place}:{line}") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ParcompError("this is not text (a NUL byte); save it as UTF-8", f"{place}:{line}")
    if not text.strip():
        raise ParcompError("the file is empty; check the path and what wrote it", f"{place}:1")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def read_text(path: StrPath, limit: int = MAX_FILE_BYTES) -> str:
    return decode_text(read_bytes(path, limit), str(path))


@contextmanager
def atomic_writer(path: StrPath) -> Iterator[BinaryIO]:
    """A file that replaces `path` only once it is whole."""
    try:
        # Renaming over a device or a pipe, such as /dev/null, would destroy it.
        is_stream = os.fspath(path).startswith(("/dev/stdout", "/dev/stderr", "/dev/fd/"))
        if is_stream or (os.path.exists(path) and not stat.S_ISREG(os.stat(path).st_mode)):
            with open(path, "ab") as stream:
                yield stream
            return
        target = Path(os.path.realpath(path))
        draft = target.with_name(f".{uuid.uuid4().hex}.part")
        try:
            with open(draft, "xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                draft.chmod(stat.S_IMODE(target.stat().st_mode))
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        cause = (error.strerror or str(error)).lower()
        raise ParcompError(f"cannot write it: {cause}; choose another path", str(path)) from None


def write_text(path: StrPath, text: str) -> None:
    with atomic_writer(path) as file:
        file.write(text.encode())
