import os
import time

import torch
from vllm import _cpu_ops
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.worker.cpu_worker import CPUWorker

from vllm_plain_cpu import attention, batches


class Worker(CPUWorker):
    def __init__(self, *arguments, **named):
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        os.environ["VLLM_CPU_SIM_MULTI_NUMA"] = "1"  # Or each replica needs a NUMA node of its own.
        cpu_attn._get_attn_isa = lambda *_, **__: "vec"
        for name, op in (attention.OPS | batches.OPS).items():
            setattr(_cpu_ops, name, op)
        super().__init__(*arguments, **named)

    def model_seconds(self):
        """In the model itself since the first call: by the clock, and of its thread's CPU."""
        if not hasattr(self, "_seconds"):
            self._seconds = [0.0, 0.0]

            def count(sign):
                self._seconds[0] += sign * time.perf_counter()
                self._seconds[1] += sign * time.thread_time()

            self.get_model().register_forward_pre_hook(lambda *_: count(-1))
            self.get_model().register_forward_hook(lambda *_: count(1))
        return self._seconds
