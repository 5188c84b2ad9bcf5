"""Runs vLLM's CUDA wheel on a CPU: Llama-style models and greedy decoding only.

Plain torch stands in for the native ops that the wheel lacks. The scheduler, the connector code,
the model and the HTTP server stay vLLM's own.
"""


def platform():
    return "vllm_plain_cpu.plain_platform.PlainCpuPlatform"
