"""The retry policy: exponential backoff with jitter. Each retry is logged."""

import logging
import random
import re
import time
from collections.abc import Callable, Mapping
from email.utils import mktime_tz, parsedate_tz

from zephon_prep.errors import RetriesExhaustedError, RetryableError, escape_control_characters, format_count

log = logging.getLogger("zephon_prep")

INITIAL_DELAY_SECONDS = 0.25
MAX_DELAY_SECONDS = 30.0
MAX_RETRY_AFTER_SECONDS = 900.0


def call_with_retries[T](attempt: Callable[[], T], retries: int) -> T:
    """Call `attempt`, with at most `retries` consecutive retries. An attempt that made progress resets the count."""
    failure_count = 0
    while True:
        try:
            return attempt()
        except RetryableError as error:
            failure_count = 1 if error.progressed else failure_count + 1
            if failure_count > retries or error.retry_after > MAX_RETRY_AFTER_SECONDS:
                raise RetriesExhaustedError(
                    f"{error}; retries exhausted after {format_count(failure_count, 'attempt')}. "
                    "Run again later, or raise --retries."
                ) from None
            backoff = min(MAX_DELAY_SECONDS, INITIAL_DELAY_SECONDS * 2 ** min(failure_count - 1, 16))
            delay = error.retry_after + backoff * random.uniform(0.5, 1)
            log.warning(
                "%s; retry %d of %d in %.1f s", escape_control_characters(str(error)), failure_count, retries, delay
            )
            time.sleep(delay)


def parse_retry_after(headers: Mapping[str, str]) -> float:
    """Return the delay in seconds that Retry-After or the Hugging Face Hub's RateLimit header requests."""
    value = headers.get("Retry-After", "").strip()
    if rate_limit := re.search(r"\br=0;\s*t=(\d+)", headers.get("RateLimit", "")):
        value = value or rate_limit[1]
    return float(value) if value.isdecimal() else max(0, (parse_date(value) or 0) - time.time())


def parse_date(date: str) -> float | None:
    parsed = parsedate_tz(date)
    return mktime_tz(parsed) if parsed else None
