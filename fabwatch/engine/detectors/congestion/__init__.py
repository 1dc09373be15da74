"""Congestion: `waits` measures it, `roots` traces it, and `findings` describes it."""

from fabwatch.engine.detectors.congestion.detector import CongestionDetector

__all__ = ["CongestionDetector"]
