"""Backends of other packages import StartError from here. See `tierd.tiers.shared.base`."""

from tierd.core.errors import StartError as StartError
