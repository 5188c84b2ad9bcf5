"""Appends a line for each request to a trace that `tierd replay` reads.

An id is a keyed hash of a block's fingerprint. The key is random and never stored, so nobody can
test a guessed prompt against the file, and ids from two runs of the daemon are unrelated.
"""

import asyncio
import json
import logging
import os
import secrets
import time
from contextlib import suppress
from hashlib import blake2b

import numpy as np

from tierd.core.blocks import Fingerprints
from tierd.core.errors import StartError
from tierd.runtime import metrics
from tierd.runtime.tasks import spawn_vital
from tierd.runtime.workers import Workers
from tierd.settings.schema import RecordSettings
from tierd.store.uses import Request

log = logging.getLogger(__name__)

_MAX_QUEUED_BLOCKS = 1 << 21
_LINE_WEIGHT = 64  # A line takes as much memory as this many blocks.


class Recorder:
    """Writes closed requests on a thread of its own, and drops them when that falls behind."""

    def __init__(self, settings: RecordSettings) -> None:
        self._settings = settings
        self._key = secrets.token_bytes(32)
        self._epoch = time.time() - time.monotonic()
        self._thread = Workers("record", 1)
        self._queue: list[tuple[float, list[Fingerprints]]] = []
        self._queued = 0
        self._writing: asyncio.Task[None] | None = None
        self._stopped = False

    async def open(self) -> None:
        path, flags = self._settings.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT
        try:
            # Without O_NONBLOCK, a FIFO that has no reader would hang the start.
            self._file = await self._thread.run(os.open, path, flags | os.O_NONBLOCK, 0o640)
            self._size = (await self._thread.run(os.fstat, self._file)).st_size
        except OSError as error:
            raise StartError(f"cannot use record.path {path}: {error.strerror}") from None

    def add(self, request: Request) -> None:
        weight = _LINE_WEIGHT + sum(map(len, request.pieces))
        if self._stopped or self._queued + weight > _MAX_QUEUED_BLOCKS:
            metrics.RECORDED_REQUESTS.labels("dropped").inc()
            return
        self._queue.append((request.started, request.pieces))
        self._queued += weight
        if not self._writing:
            self._writing = spawn_vital(self._drain())

    async def flush(self, seconds: float) -> None:
        if self._writing:
            await asyncio.wait([self._writing], timeout=seconds)

    async def _drain(self) -> None:
        while self._queue:
            batch, self._queue, self._queued = self._queue, [], 0
            written = await self._thread.run(self._write, batch)
            metrics.RECORDED_REQUESTS.labels("written").inc(written)
            metrics.RECORDED_REQUESTS.labels("dropped").inc(len(batch) - written)
        self._writing = None

    def _write(self, batch: list[tuple[float, list[Fingerprints]]]) -> int:
        for written, request in enumerate(batch):
            if self._stopped:
                return written
            if problem := self._append(self._line(*request)):
                self._stopped = True
                log.warning("stopped recording to %s: %s", self._settings.path, problem)
                return written
        return len(batch)

    def _append(self, line: bytes) -> str | None:
        if self._size + len(line) > self._settings.size:
            return "it has reached record.size"
        try:
            if os.write(self._file, line) == len(line):
                self._size += len(line)
                return None
            problem = "there is no space left"
        except OSError as error:
            problem = str(error)
        with suppress(OSError):
            os.ftruncate(self._file, self._size)  # Half a line would spoil the trace.
        return problem

    def _line(self, started: float, pieces: list[Fingerprints]) -> bytes:
        ids = [self._id(each) for each in dict.fromkeys(np.concatenate(pieces).tolist())]
        tokens = self._settings.block_tokens
        line = {
            "timestamp": round((self._epoch + started) * 1000),
            "input_length": len(ids) * tokens,
            "output_length": 0,
            "block_tokens": tokens,
            "hash_ids": ids,
        }
        return json.dumps(line, separators=(",", ":")).encode() + b"\n"

    def _id(self, fingerprint: int) -> int:
        digest = blake2b(fingerprint.to_bytes(8, signed=True), digest_size=8, key=self._key)
        return int.from_bytes(digest.digest()) >> 11  # Any JSON reader keeps 53 bits.
