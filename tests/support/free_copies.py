"""A stand-in for a GPU whose copies take no time. As a script, it runs `tierd` on it.

What is then left of a transfer is tierd's own work. Only the test pattern is really copied.
"""

import os
import sys

from tests.support.cuda_stand_in import StandInDriver, real

_PATTERN_BYTES = 4096
_DONE = (real.CUresult.CUDA_SUCCESS,)


class FreeDriver(StandInDriver):
    """The calls that a transfer makes skip the stand-in's checks, which would swamp the figures."""

    def cuCtxPushCurrent(self, context):
        self._cuCtxPushCurrent(context)
        return _DONE

    def cuCtxPopCurrent(self):
        return (*_DONE, *self._cuCtxPopCurrent())

    def cuMemcpyHtoDAsync(self, pointer, address, size, stream):
        if size < _PATTERN_BYTES:
            self._cuMemcpyHtoDAsync(pointer, address, size, stream)
        return _DONE

    def cuMemcpyDtoHAsync(self, address, pointer, size, stream):
        if size < _PATTERN_BYTES:
            self._cuMemcpyDtoHAsync(address, pointer, size, stream)
        return _DONE

    def cuEventRecord(self, event, stream):
        while stream:
            stream.pop(0)()
        return _DONE

    def cuEventSynchronize(self, event):
        return _DONE


if __name__ == "__main__":
    from tierd.cli.main import main

    sys.modules["cuda.bindings.driver"] = FreeDriver(os.environ["STAND_IN_FOLDER"], "daemon")
    sys.exit(main())
