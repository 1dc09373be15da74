"""Per-port history in Parquet: every sample at first, and coarser with age."""

from fabwatch.store.history.history import History
from fabwatch.store.history.settings import HistorySettings

__all__ = ["History", "HistorySettings"]
