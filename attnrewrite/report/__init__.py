"""What was rewritten, and why."""

from .environment import save, start_logging
from .recording import publish, record, reporting
from .records import Report
from .sites import Site

__all__ = ["Report", "Site", "publish", "record", "reporting", "save", "start_logging"]
