"""What was rewritten, and why."""

from .recording import publish, record
from .records import Report, Site

__all__ = ["Report", "Site", "publish", "record"]
