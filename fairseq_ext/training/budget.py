"""How far a run has come."""

from typing import Any


def share_spent(budget: Any, updates: float, seconds: float, epochs: float = 0.0) -> float:
    """Of --max-update, --stop-time-hours or --max-epoch, whichever is nearest; 0 if none is set."""
    limits = budget.max_update, 3600 * budget.stop_time_hours, budget.max_epoch if epochs else 0
    used = updates, seconds, epochs
    return max((part / limit for part, limit in zip(used, limits, strict=True) if limit > 0), default=0.0)
