"""Reading files as people save them, and writing files so that a crash loses nothing."""

from __future__ import annotations

import codecs
import os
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

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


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
    """Text with plain line ends, from UTF-8 or from anything that has a byte-order mark."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding)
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
