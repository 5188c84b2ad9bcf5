from tierd.policy.adaptive.policy import Adaptive

__all__ = ["Adaptive"]
