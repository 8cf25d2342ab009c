"""From a graph to attention specs. Knows no device and no kernel."""

from .candidates import Candidate, find_candidates
from .mismatch import Mismatch
from .site import Match, Wiring, match

__all__ = ["Candidate", "Match", "Mismatch", "Wiring", "find_candidates", "match"]
