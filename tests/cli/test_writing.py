"""No command destroys a model, and a write that does not finish leaves everything as it was."""

import os
import resource
import shutil
import signal
import threading
from pathlib import Path

import pytest
import torch

from attnrewrite.offline.archive import programs

WRITES = {
    "out.pt2": ("rewrite", "b.pt2", "-o", "out.pt2"),
    "out.json": ("explain", "b.pt2", "--json", "out.json"),
    "out.html": ("explain", "b.pt2", "--html", "out.html"),
}


def contents():
    return {x.name: x.read_bytes() for x in Path().iterdir()}


@pytest.fixture
def folder(saved, run):
    for name in ("a.pt2", "b.pt2", "a.model"):
        shutil.copy(saved[1], name)
    torch.save(torch.ones(3), "weights.bin")
    Path("link.json").symlink_to("a.pt2")
    for name in WRITES:
        Path(name).write_text("old")
    return contents()


@pytest.mark.parametrize("victim", ["a.pt2", "a.model", "weights.bin", "link.json", "model.py"])
@pytest.mark.parametrize(
    "command", [("explain", "--json"), ("explain", "--html"), ("rewrite", "-o", "out.pt2", "--report")]
)
def test_a_report_never_replaces_a_model(folder, refused, command, victim):
    refused(*command, victim, "b.pt2", because="may be a model")
    assert contents() == folder


def test_a_report_replaces_an_earlier_one(folder, run):
    run(*WRITES["out.json"])
    assert "sites" in Path("out.json").read_text()


def test_a_glob_after_the_output_option(folder, refused, run):
    refused("rewrite", "-o", "a.pt2", "b.pt2", because="holds another model")
    assert contents() == folder
    run("rewrite", "b.pt2", "-o", "a.pt2", "--force")
    refused("rewrite", "-o", "a.pt2", "b.pt2", because="holds another model")  # it may be the only copy
    run("rewrite", "-o", "b.pt2", "b.pt2")
    torch.save({"weight": torch.ones(3)}, "a.pt2")
    refused("rewrite", "-o", "a.pt2", "b.pt2", because="holds another model")


def test_a_program_never_replaces_source_code(folder, refused):
    refused("rewrite", "b.pt2", "-o", "model.py", because="may be a model's source")
    assert contents() == folder


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("size", [0, 500])
def test_a_write_that_fails(folder, refused, monkeypatch, name, size):
    """The limit is set only around the write, since it holds for every file of the process."""
    limits, real_open, real_unlink = resource.getrlimit(resource.RLIMIT_FSIZE), open, Path.unlink

    def limited_open(path, mode):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        return real_open(path, mode)

    def unlimited_unlink(path, **options):
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        real_unlink(path, **options)

    monkeypatch.setattr("attnrewrite.files.open", limited_open, raising=False)
    monkeypatch.setattr(Path, "unlink", unlimited_unlink)
    try:
        refused(*WRITES[name], because="File too large")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents() == folder


@pytest.fixture
def interruptible():
    """A shell starts its background jobs with SIGINT ignored, and the commands leave an ignored signal so."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_amid_torchs_writer(folder, refused, monkeypatch, interruptible, number):
    write, closed = programs._Unfailing.write, threading.Event()

    def signalling_write(sink, data):
        if not sink.closed:
            signal.pthread_kill(threading.main_thread().ident, number)
            closed.wait(60)
        return write(sink, data)

    def noting_exit(sink, *error):
        sink.close()
        closed.set()

    monkeypatch.setattr(programs._Unfailing, "write", signalling_write)
    monkeypatch.setattr(programs._Unfailing, "__exit__", noting_exit)
    handler = signal.getsignal(number)
    refused(*WRITES["out.pt2"], because=f"stopped by {number.name}")
    assert contents() == folder and signal.getsignal(number) == handler


@pytest.mark.parametrize("name", WRITES)
def test_a_signal_just_before_the_file_is_replaced(folder, refused, monkeypatch, name):
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGTERM))
    refused(*WRITES[name], because="stopped by SIGTERM")
    assert contents() == folder
