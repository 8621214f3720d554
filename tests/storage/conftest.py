import pytest

from zephon_prep.storage import retry


@pytest.fixture(autouse=True)
def shorten_retry_delays(monkeypatch):
    monkeypatch.setattr(retry, "INITIAL_DELAY_SECONDS", 0.002)
