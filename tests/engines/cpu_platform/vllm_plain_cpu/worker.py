import torch
from vllm import _cpu_ops
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.worker.cpu_worker import CPUWorker

from vllm_plain_cpu import attention, batches


class Worker(CPUWorker):
    def __init__(self, *arguments, **named):
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        cpu_attn._get_attn_isa = lambda *_, **__: "vec"
        for name, op in (attention.OPS | batches.OPS).items():
            setattr(_cpu_ops, name, op)
        super().__init__(*arguments, **named)
