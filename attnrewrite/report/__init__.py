"""What was rewritten, and why."""

from .entries import FusedCall, Precision, Timing, Unseen
from .environment import save, start_logging
from .recording import amend, correct, is_recording, note, note_direct_call, publish, record, reporting
from .records import Report
from .sites import Site

__all__ = [
    "FusedCall",
    "Precision",
    "Report",
    "Site",
    "Timing",
    "Unseen",
    "amend",
    "correct",
    "is_recording",
    "note",
    "note_direct_call",
    "publish",
    "record",
    "reporting",
    "save",
    "start_logging",
]
