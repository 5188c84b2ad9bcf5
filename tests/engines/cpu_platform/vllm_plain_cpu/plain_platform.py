import os

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class PlainCpuPlatform(CpuPlatform):
    ray_device_key = "GPU"  # Ray places workers only on devices, which a node may merely declare.

    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # which selects the model runner that needs no Triton

    @classmethod
    def import_kernels(cls):
        """The wheel's kernels need CUDA."""

    @classmethod
    def check_and_update_config(cls, config):
        if config.parallel_config.worker_cls == "auto":
            config.parallel_config.worker_cls = "vllm_plain_cpu.worker.Worker"
        config.compilation_config.custom_ops = ["none"]
        config.kernel_config.enable_jit_warmup = False
        # CpuPlatform always spawns its processes. This one lets the user choose, as a GPU's does.
        method = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        super().check_and_update_config(config)
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = method
