"""Loads an exported program after a look at its archive, and saves one."""

from __future__ import annotations

import contextlib
import io
import json
import logging
import math
import pickle
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, cast

import torch
from torch.export import ExportedProgram

from ...compat.export import archive_reader, load_exported
from ...compat.trees import is_known_tree_type, register_tree_stand_in
from ...files import replacing
from ...spec import parse
from .container import BadFile, check_container, check_inner, damaged, first_line
from .hazards import hazards

MAX_JSON = 2**28  # bytes
MODEL, INPUTS = "models/model.json", "data/sample_inputs/model.pt"
CONFIGS = "data/weights/model_weights_config.json", "data/constants/model_constants_config.json"
PICKLES_AND_LIBRARIES = "data/aotinductor/", "data/weights/model.pt", "data/constants/model.pt"


@dataclass(frozen=True)
class Archive:
    program: ExportedProgram
    extra_files: dict[str, str]


def inspect(path: Path, trust: bool = False) -> tuple[dict[str, Any], dict[str, str]]:
    """The program's JSON and the extra files. Raises `BadFile`, and runs nothing of the file."""
    sizes = check_container(path)
    try:
        with path.open("rb") as file:
            reader = archive_reader(file)  # torch's own, so that we see what it will
            if [x for x in sizes if x.startswith("models/")] != [MODEL]:
                raise BadFile("does not hold exactly one program; save each with torch.export.save")
            if any(sizes.get(x, 0) > MAX_JSON for x in (MODEL, *CONFIGS)):
                raise BadFile(f"describes its graph in more than the limit of {MAX_JSON >> 20} MiB; export it in parts")
            model = json.loads(reader.get_record(MODEL))
            configs = [json.loads(reader.get_record(x) if x in sizes else "{}") for x in CONFIGS]
            found = (f"the entry {x!r}" for x in sizes if x.lower().startswith(PICKLES_AND_LIBRARIES))
            if not trust and (hazard := next(found, None) or next(hazards([model, *configs]), None)):
                raise _untrusted(hazard)
            if inputs := reader.get_record(INPUTS):
                check_inner(inputs)
                if not trust:
                    _check_pickle(inputs)
            for name, config in zip(CONFIGS, configs, strict=True):
                _check_tensors(config.get("config", {}), name.rpartition("/")[0], sizes)
            _check_specs(model["graph_module"]["graph"])
            return model, {x[6:]: reader.get_record(x).decode() for x in sizes if x.startswith("extra/")}
    except (AttributeError, LookupError, MemoryError, RuntimeError, TypeError, ValueError) as error:
        raise damaged(f"{type(error).__name__}: {error}") from error


def _untrusted(hazard: str) -> BadFile:
    return BadFile(f"could run code when it is loaded, as it holds {hazard}; pass --trust if you trust its source")


def _check_pickle(inputs: bytes) -> None:
    """Torch tries the same, and unpickles without limits if that fails for any reason."""
    try:
        torch.load(io.BytesIO(inputs), weights_only=True)
    except pickle.UnpicklingError as error:
        raise _untrusted("example inputs that are more than tensors and numbers") from error
    except Exception as error:
        raise BadFile(
            f"has example inputs that cannot be loaded here ({first_line(error)}); export it on the CPU"
        ) from error


def _check_tensors(config: dict[str, Any], folder: str, sizes: dict[str, int]) -> None:
    """Torch would allocate whatever an empty entry claims."""
    for name, entry in config.items():
        if (meta := entry["tensor_meta"]) and not entry["use_pickle"]:
            elements = math.prod(int(x["as_int"]) for x in meta["sizes"])
            if elements and not sizes[f"{folder}/{entry['path_name']}"]:
                raise BadFile(
                    f"has no data for {name[:60]!r}, as after an export on the meta device; export it with weights"
                )


def _check_specs(data: Any) -> None:
    for node in data["nodes"]:
        for argument in node["inputs"]:
            if "as_graph" in argument["arg"]:
                _check_specs(argument["arg"]["as_graph"]["graph"])
            if node["target"].startswith("torch.ops.attnrewrite.") and argument["name"] == "spec":
                try:
                    parse(argument["arg"]["as_string"])
                except ValueError as error:
                    raise BadFile(f"holds an attention that is {error}") from error


def load(path: Path, trust: bool = False) -> Archive:
    model, extra_files = inspect(path, trust)
    try:
        with _quietly(), path.open("rb") as file:
            if trust and (inputs := archive_reader(file).get_record(INPUTS)):
                torch.load(io.BytesIO(inputs), weights_only=False)  # imports the classes that they need
            for entry in model["graph_module"]["module_call_graph"]:
                for name in ("in_spec", "out_spec") if entry["signature"] else ():
                    _stand_in_for_unknown_types(json.loads(entry["signature"][name])[1])
            file.seek(0)
            return Archive(load_exported(file), extra_files)
    except Exception as error:
        versions = f"it was written by torch {str(model.get('torch_version'))[:20]}, and this is {torch.__version__}"
        raise BadFile(f"cannot be loaded ({first_line(error)}); {versions}. Export it again") from error


def _stand_in_for_unknown_types(spec: dict[str, Any]) -> None:
    """A model's output class need not be importable. Its name and fields go back into the file as they came."""
    if spec["type"] and not is_known_tree_type(spec["type"]):
        register_tree_stand_in(spec["type"])
    for child in spec["children_spec"]:
        _stand_in_for_unknown_types(child)


def save(archive: Archive, path: Path) -> None:
    """Torch's writer aborts the process if an exception passes through it.

    So it gets a file that never raises, and a thread of its own, where no signal handler runs.
    """
    with _quietly(), replacing(path) as file, ThreadPoolExecutor(1) as thread, _Unfailing(file) as sink:
        thread.submit(
            torch.export.save, archive.program, cast(BinaryIO, sink), extra_files=archive.extra_files
        ).result()
        if sink.error:
            raise sink.error


class _Unfailing(io.RawIOBase):
    """Keeps the first error for later. From then on, or once it is closed, it discards what it is given."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.error: Exception | None = None

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._attempt(self.file.write, data)
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._attempt(self.file.seek, offset, whence)

    def flush(self) -> None:
        self._attempt(self.file.flush)

    def _attempt(self, step: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return 0 if self.error or self.closed else step(*arguments)
        except Exception as error:
            self.error = error
            return 0


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Torch's remarks on its own internals would bury our one line."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
