"""The public names. Importing them registers the backend and our operators with torch."""

from . import functional
from .compile.backend import explain, register
from .offline.packages import package
from .offline.programs import rewrite
from .report import Report, Site, record

__all__ = ["Report", "Site", "explain", "functional", "package", "record", "rewrite"]

register()
