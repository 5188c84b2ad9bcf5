"""A stand-in for the part of torchvision that fails to import beside a CPU build of torch.

SGLang imports torchvision before it loads any plug-in, though a text model never calls it.
"""

import sys
from types import ModuleType

_NATIVE_OPS = "torchvision._meta_registrations"
sys.modules[_NATIVE_OPS] = ModuleType(_NATIVE_OPS)
