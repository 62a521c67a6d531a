"""Requests to one bucket through TensorStore: bounded in time, and failing as `os` does."""

import errno
import functools
import os
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from weft_orbax.storage import aws

# Above the most workers that we start, so that no request spends its time in TensorStore's queue.
_REQUESTS_AT_ONCE = 128
_ERRNOS = {
    "NOT_FOUND": errno.ENOENT,
    "PERMISSION_DENIED": errno.EACCES,
    "UNAUTHENTICATED": errno.EACCES,
    "OUT_OF_RANGE": errno.ERANGE,
    "INVALID_ARGUMENT": errno.EINVAL,
    "DEADLINE_EXCEEDED": errno.ETIMEDOUT,
    "ABORTED": errno.ETIMEDOUT,  # Every retry failed.
}
_LISTING_ATTEMPTS = 3
# Ordinary answers to reads, and statuses that TensorStore retries.
_NO_REFUSAL = {"404", "412", "416", "408", "429"}
# TensorStore appends its source locations and other notes, as [name='value'].
_NOTES = re.compile(r" \[[\w .-]+='.*", re.DOTALL)


def request(url: str, timeout: float, start: Callable[[Any, str], Any]) -> Any:
    """The result of the future that `start(kvstore, key)` gives, for the object at `url`."""
    scheme, _, bucket, key = f"{url}/".split("/", 3)
    settings = aws.destination() if scheme == "s3:" else {}
    if _first_process() != os.getpid():
        raise OSError(
            errno.ENOTSUP,
            "TensorStore can't be used in a forked process; use the 'spawn' start method",
            url,
        )
    driver = "s3" if scheme == "s3:" else "gcs"
    try:
        future = start(_kvstore(driver, bucket, timeout, **settings), key[:-1])
        try:
            return future.result(timeout)
        finally:
            future.cancel()
    except TimeoutError:
        code = errno.ETIMEDOUT
        reason = f"no answer in {timeout:g} s (on a slow link, raise timeout or lower threads)"
    except ValueError as error:
        status, _, reason = _NOTES.sub("", str(error)).partition(": ")
        code, reason = _ERRNOS.get(status, errno.EIO), reason or status
    through = f", through {settings['endpoint']}" if "endpoint" in settings else ""
    raise OSError(code, f"{os.strerror(code)}{through}: {reason}", url)


def keys_below(url: str, timeout: float) -> list[str]:
    """The relative key of every object under a folder, at any depth: a KvStore has no other way."""
    # On GCS, TensorStore takes a refused page of a listing for an empty last one, and a collection
    # that trusted the result would delete live packs. The only trace is in its count of HTTP
    # statuses. That is one count for the whole process, so a listing gets several chances.
    for _ in range(_LISTING_ATTEMPTS):
        before = _refusals(url)
        keys = request(f"{url}/", timeout, lambda kvstore, prefix: (kvstore / prefix).list())
        if not (refused := _refusals(url) - before):
            return [key.decode(errors="replace") for key in keys]
    code = errno.EACCES if refused.keys() & {"401", "403"} else errno.EIO
    raise OSError(code, f"{os.strerror(code)}: the listing got HTTP status {min(refused)}", url)


def _refusals(url: str) -> Counter[str]:
    import tensorstore

    metrics = tensorstore.experimental_collect_matching_metrics("/tensorstore/http/response_codes")
    rows = [row for metric in metrics for row in metric["values"]] if url.startswith("gs:") else []
    counts = {str(row["code"]): row["value"] for row in rows}
    return Counter({s: n for s, n in counts.items() if s[0] == "4" and s not in _NO_REFUSAL})


@functools.cache
def _first_process() -> int:
    return os.getpid()


@functools.lru_cache(maxsize=32)
def _kvstore(driver: str, bucket: str, timeout: float, **settings: str) -> Any:
    import tensorstore

    context = {
        f"{driver}_request_retries": _retries(timeout),
        f"{driver}_request_concurrency": {"limit": _REQUESTS_AT_ONCE},
    }
    if driver == "s3" and os.environ.get("AWS_ACCESS_KEY_ID"):
        # The default chain would find these too, but first logs errors about absent profiles.
        context["aws_credentials"] = {"type": "environment"}
    spec = {"driver": driver, "bucket": bucket, "context": context, **settings}
    return tensorstore.KvStore.open(spec).result(timeout)


def _retries(timeout: float) -> dict[str, Any]:
    """Retries that end before the timeout does, so that the error can give their cause."""
    first, longest = min(timeout / 100, 0.1), min(timeout / 8, 30)
    count, waited = 0, 0.0
    while waited < timeout / 2 and count < 1000:
        waited += min(first * 2**count, longest)
        count += 1
    return {"max_retries": count, "initial_delay": f"{first:f}s", "max_delay": f"{longest:f}s"}
