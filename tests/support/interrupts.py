"""Interrupts a call at a moment when the daemon is in the middle of it."""

import signal
import threading
from contextlib import contextmanager

import pytest

from tests.support.daemon import eventually


@contextmanager
def signal_when(ready, kind=KeyboardInterrupt):
    """Sends a real SIGINT, whose handler raises `kind`, as soon as `ready` is true."""

    def handler(*_):
        raise kind

    def send():
        eventually(ready, 30)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous, sender = signal.signal(signal.SIGINT, handler), threading.Thread(target=send)
    try:
        with pytest.raises(kind):
            sender.start()
            yield
    finally:
        sender.join()
        signal.signal(signal.SIGINT, previous)


def settle(daemon):
    eventually(lambda: not daemon.metric("queue_depth"))


def hanging(daemon):
    return (daemon.folder / "hanging").exists
