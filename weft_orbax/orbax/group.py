"""Agreement among the processes of a save or restore, through JAX's coordination service.

It uses no device, so it is safe on a background thread. A failure anywhere reaches every process
within a second, where a barrier would leave them waiting out its timeout.
"""

import collections
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import msgspec
import orbax.checkpoint as ocp

from weft_orbax.errors import AbortedError, UnsupportedError

T = TypeVar("T")
R = TypeVar("R")

_DEFAULT_TIMEOUT = 1200.0
_POLL = 0.5
_turns: collections.Counter[str] = collections.Counter()


class Group:
    """One operation. Every process must make its own for the same `action` and `path`."""

    def __init__(self, action: str, path: str, hosts: Any, timeout: float | None) -> None:
        """`hosts` is Orbax's MultiprocessingOptions."""
        if ocp.utils.is_pathways_backend():
            raise UnsupportedError(f"{path}: weft_orbax doesn't run on Pathways; use stock Orbax")
        self.members = tuple(sorted(hosts.active_processes or range(jax.process_count())))
        self.size = len(self.members)
        self.rank = self.members.index(ocp.multihost.process_index())
        self._path = path
        self._timeout = timeout or _DEFAULT_TIMEOUT
        self._next_poll = 0.0
        self._stopped: str | None = None
        if self.size > 1:
            if hosts.primary_host is None:
                raise UnsupportedError(
                    f"{path}: primary_host=None, for per-host storage, isn't supported"
                )
            self._client = ocp.multihost.get_jax_distributed_client()
            # Mount points may differ between hosts, so only the end of the path counts.
            name = repr(
                (action, path.split("/")[-2:], hosts.barrier_sync_key_prefix, hash(self.members))
            )
            _turns[name] += 1
            self._prefix = f"weft/{name}/{_turns[name]}"

    def agree(self, stage: str, mine: T, kind: type[T], decide: Callable[[list[T]], str]) -> str:
        """Rank 0 calls `decide` with what each rank gave, and every rank gets its answer."""
        if self.size == 1:
            self.check()
            return decide([mine])
        key = f"{self._prefix}/{stage}"
        if self.rank:
            self._client.key_value_set_bytes(f"{key}/in/{self.rank}", msgspec.msgpack.encode(mine))
            return msgspec.msgpack.decode(self._wait(f"{key}/out", 0), type=str)
        given = [self._wait(f"{key}/in/{rank}", rank) for rank in range(1, self.size)]
        answer = decide([mine, *(msgspec.msgpack.decode(item, type=kind) for item in given)])
        self._client.key_value_set_bytes(f"{key}/out", msgspec.msgpack.encode(answer))
        self._client.key_value_delete(f"{key}/in/")
        return answer

    @contextlib.contextmanager
    def sharing_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as failure:
            self.stop(f"{type(failure).__name__}: {failure}")
            raise

    def stop(self, cause: str) -> None:
        """Makes `check` raise, here and in every other process. The first cause stands."""
        self._stopped = self._stopped or cause
        if self.size > 1:
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                report = f"process {self.members[self.rank]} failed with {cause}"
                self._client.key_value_set(f"{self._prefix}/failed", report)

    def raise_earlier_failure(self) -> None:
        """Raises if another process failed before this one, which may be why this one did."""
        if self.size > 1:
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                first = self._client.key_value_try_get(f"{self._prefix}/failed")
                if not first.startswith(f"process {self.members[self.rank]} "):
                    raise AbortedError(f"{self._path}: {first}")

    def check(self) -> None:
        if self.size > 1 and not self._stopped and time.monotonic() >= self._next_poll:
            self._next_poll = time.monotonic() + _POLL
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                self._stopped = self._client.key_value_try_get(f"{self._prefix}/failed")
        if self._stopped:
            raise AbortedError(f"{self._path}: {self._stopped}")

    def _wait(self, key: str, rank: int) -> bytes:
        deadline = time.monotonic() + self._timeout
        while time.monotonic() < deadline:
            try:
                return self._client.blocking_key_value_get_bytes(key, int(_POLL * 1000))
            except jax.errors.JaxRuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise AbortedError(
                        f"{self._path}: lost the other processes: {error}"
                    ) from error
            self.check()
        raise AbortedError(
            f"{self._path}: no word from process {self.members[rank]} in {self._timeout:g} s"
        )
