"""What the tests of vLLM and SGLang share. They run in the environments of `make test-engines`."""

import os
import sys

# No telemetry, nothing off loopback, and by default one thread for each process.
os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    OMP_NUM_THREADS="1",
    PATH=os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
)
# Or each of an engine's processes compiles all of its imports again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
