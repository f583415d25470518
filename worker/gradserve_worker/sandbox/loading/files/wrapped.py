"""One file inside gzip, bzip2, xz, zip or tar."""

import bz2
import gzip
import lzma
import shutil
import tarfile
import zipfile
from collections.abc import Callable, Iterable
from pathlib import PurePosixPath
from typing import IO, Any, BinaryIO

from gradserve_common.protocol.text import listed
from gradserve_worker.sandbox.loading.files.sniffing import UNPACK_IT, WrongFormat, start_of

_COMPRESSORS: dict[bytes, Callable[[BinaryIO], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}


def is_wrapped(start: bytes) -> bool:
    return start.startswith((b"PK", *_COMPRESSORS)) or start[257:262] == b"ustar"


def unwrap(stream: BinaryIO, into: IO[bytes]) -> None:
    """Write out the one file that the stream holds."""
    start = start_of(stream)
    if start[257:262] == b"ustar":
        with tarfile.open(fileobj=stream, mode="r:") as tar:
            inner = tar.extractfile(_only("tar", (member.name for member in tar if member.isfile())))
            assert inner is not None
            shutil.copyfileobj(inner, into)
    elif start.startswith(b"PK"):
        with zipfile.ZipFile(stream) as archive:
            name = _only("zip", (member.filename for member in archive.infolist() if not member.is_dir()))
            if archive.getinfo(name).flag_bits & 1:
                raise WrongFormat("a zip archive with a password", UNPACK_IT)
            with archive.open(name) as inner:
                shutil.copyfileobj(inner, into)
    else:
        with next(opener(stream) for magic, opener in _COMPRESSORS.items() if start.startswith(magic)) as inner:
            shutil.copyfileobj(inner, into)
    into.flush()


def _only(kind: str, names: Iterable[str]) -> str:
    files = [name for name in names if not PurePosixPath(name).name.startswith(("._", ".DS_Store"))]  # macOS adds them
    if len(files) == 1:
        return files[0]
    if "xl/workbook.xml" in files:
        raise WrongFormat("an Excel workbook", "Save the sheet as CSV, and send that with its target.")
    found = f"a {kind} archive of {len(files)} files ({listed(files, 4)})" if files else f"an empty {kind} archive"
    raise WrongFormat(found, "Unpack it, and send each batch, or each shard of a checkpoint, as a file of its own.")
