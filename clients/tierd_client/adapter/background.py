from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from tierd_client._transport.resources import need_stack, no_thread
from tierd_client.errors import OutOfResources

T = TypeVar("T")


def submit(pool: ThreadPoolExecutor, work: Callable[[], T]) -> Future[T]:
    """If the pool can get no thread, the future fails with OutOfResources and `work` never runs."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    try:
        need_stack()
        pool.submit(run)
    except (OutOfResources, RuntimeError) as error:
        if future.cancel():  # The pool has queued the job all the same.
            failed: Future[T] = Future()
            failed.set_exception(no_thread(error) if isinstance(error, RuntimeError) else error)
            return failed
    return future
