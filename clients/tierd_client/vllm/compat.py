"""Reaches into vLLM's model runner, where the connector's own hooks come too late."""

from collections.abc import Callable

from vllm.v1.core.sched.output import SchedulerOutput

from tierd_client.errors import Unsupported
from tierd_client.vllm.messages import StepMetadata
from tierd_client.vllm.settings import caller_with


def flush_before_blocks_change(flush: Callable[[StepMetadata], None]) -> None:
    """The runner zeroes and copies into reused blocks before it calls `handle_preemptions`."""
    runner = caller_with("update_requests")
    runner = runner or getattr(caller_with("model_runner"), "model_runner", None)
    update = getattr(type(runner), "update_requests", None)
    if not (runner and update):
        raise Unsupported(
            "tierd cannot tell when this model runner overwrites KV blocks: "
            "use one of vLLM's own runners, or leave tierd out"
        )

    def update_requests(scheduler_output: SchedulerOutput) -> None:
        step = scheduler_output.kv_connector_metadata
        if step and step.jobs_to_flush:  # a warm-up has no step
            flush(step)
        update(runner, scheduler_output)

    runner.update_requests = update_requests
