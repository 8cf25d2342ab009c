"""A `torch.compile` backend that turns plain attention code into fused kernels."""

from . import functional
from .backend import explain
from .backend import register as _register
from .report import Report, Site, record

__all__ = ["Report", "Site", "explain", "functional", "record"]
__version__ = "0.1.0"

_register()
