"""Tells what a file is, and checks its zip structure. It needs no torch, so a wrong file is refused at once."""

from __future__ import annotations

import io
import zipfile
import zlib
from pathlib import Path

MAX_BYTES = 2**38
MAX_ENTRIES = 100_000
MAX_EXPANSION, SPARE_BYTES = 4, 2**28  # unpacked, the entries may take this many times the file's size, and this more
EXPORT = "export the model with torch.export.export, and write it with torch.export.save"
ZIP_FAULTS = zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError, OverflowError


class BadFile(Exception):
    """One line with the cause and the fix. It follows the file's name."""


def damaged(why: object) -> BadFile:
    return BadFile(f"is truncated or damaged ({first_line(why)}); copy or export it again")


def first_line(text: object) -> str:
    return (str(text).strip() or type(text).__name__).splitlines()[0][:200]


def check_head(path: Path) -> None:
    try:
        if not path.is_file():
            raise BadFile(
                "is no regular file; name the .pt2 file" if path.exists() else "does not exist; check the path"
            )
        if path.stat().st_size > MAX_BYTES:
            raise BadFile(f"is larger than the limit of {MAX_BYTES >> 30} GiB; export the model in parts")
        with path.open("rb") as file:
            head = file.read(64)
    except OSError as error:
        raise BadFile(f"cannot be read ({error.strerror}); check the path and its permissions") from error
    if not head.startswith(b"PK\x03\x04"):
        raise BadFile(f"is {_kind_by_head(head, path)}")


def check_container(path: Path) -> dict[str, int]:
    """The size of each entry, by its name within the archive's one folder."""
    check_head(path)
    try:
        with zipfile.ZipFile(path) as archive:
            sizes = _sizes(archive, path.stat().st_size)
            if kind := _kind_by_names(sizes):
                raise BadFile(f"is {kind}")
            _read_through(archive)
    except (*ZIP_FAULTS, OSError) as error:
        raise damaged(error) from error
    return sizes


def check_inner(data: bytes) -> None:
    """An archive within the archive, which torch will unpack too."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            _sizes(archive, len(data))
    except ZIP_FAULTS as error:
        raise damaged(f"its example inputs: {error}") from error


def _sizes(archive: zipfile.ZipFile, size: int) -> dict[str, int]:
    entries = [x for x in archive.infolist() if not x.is_dir()]
    if len(entries) > MAX_ENTRIES:
        raise BadFile(f"has more than the limit of {MAX_ENTRIES:,} entries; export the model in parts")
    if sum(x.file_size for x in entries) > MAX_EXPANSION * size + SPARE_BYTES:
        limit = f"{MAX_EXPANSION} times its size plus {SPARE_BYTES >> 20} MiB"
        raise BadFile(f"would unpack to more than the limit of {limit}; use it as torch.export.save wrote it")
    # Torch's reader ignores case, and would not skip a first archive ahead of this one.
    if len({x.filename.lower() for x in entries}) < len(entries) or min(x.header_offset for x in archive.infolist()):
        raise ValueError("it has two entries of one name, or data ahead of its first")
    in_one_folder = len({x.filename.partition("/")[0] for x in entries}) == 1
    return {x.filename.partition("/")[2] if in_one_folder else f"/{x.filename}": x.file_size for x in entries}


def _read_through(archive: zipfile.ZipFile) -> None:
    """Torch does not check the sums, and can be told to write zeros for them."""
    for entry in archive.infolist():
        if entry.CRC:
            with archive.open(entry) as file:
                while file.read(2**24):
                    pass


def _kind_by_head(head: bytes, path: Path) -> str:
    if not head:
        return "empty; copy or export it again"
    if b"PK\x03\x04".startswith(head):
        return "truncated; copy or export it again"
    if head[8:9] == b"{" and head[4:8] == bytes(4):
        return f"a safetensors file, with weights but no graph; load them, {EXPORT}"
    if head.startswith(b"\x80"):
        return f"a pickle, such as an old state dict, with no graph; load it, {EXPORT}"
    if head.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer; fetch the file with `git lfs pull`"
    if head.startswith(b"\x08") or path.suffix == ".onnx":
        return f"an ONNX model; in PyTorch, {EXPORT}"
    return f"not a .pt2 archive; {EXPORT}"


def _kind_by_names(names: dict[str, int]) -> str | None:
    if "archive_format" in names:
        compiled = "models/model.json" not in names and any(x.startswith("data/aotinductor/") for x in names)
        return (
            "an AOTInductor package, which is compiled already; use the export that it came from" if compiled else None
        )
    if "constants.pkl" in names:
        return f"a TorchScript module; from its Python source, {EXPORT}"
    if "data.pkl" in names:
        return f"a state dict or another object from torch.save, with no graph; load it, {EXPORT}"
    if "/serialized_exported_program.json" in names:
        return "in the format of torch 2.7 and earlier; load it with torch.export.load, and save it again"
    return f"a zip file, but not a .pt2 archive; {EXPORT}"
