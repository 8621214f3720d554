import pytest

from zephon_prep.pipeline import plan


@pytest.fixture(autouse=True)
def allow_small_units(monkeypatch):
    """Let a small chunk size put small shards into different units."""
    monkeypatch.setattr(plan, "MIN_UNIT_BYTES", 1)
