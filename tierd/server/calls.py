"""Runs calls. gRPC and the call socket both come through here, so they check and count alike."""

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError, Message
from prometheus_client import Histogram

from tierd.core.errors import Invalid, Refusal
from tierd.runtime import metrics
from tierd.runtime.tasks import Signal
from tierd.runtime.workers import TENANT
from tierd.server import requests
from tierd.server.auth import Auth, Identity
from tierd.server.clients import Clients
from tierd.server.service import Service
from tierd.store.call import Call
from tierd.v1 import block_store_pb2 as pb

MAX_CALLS = 4096


class Method(NamedTuple):
    """One RPC of the API."""

    work: Callable[..., Any]  # its handler in `Service`
    request: type[Message]
    timer: Histogram | None  # None for a stream


class Calls:
    """The API's methods, and the calls that are running."""

    def __init__(self, service: Service, clients: Clients, auth: Auth, changed: Signal) -> None:
        self.running: dict[asyncio.Task[Any], Call] = {}
        self.auth = auth
        self.methods = {
            each.name: Method(
                getattr(service, each.name.lower()),
                getattr(pb, each.input_type.name),
                None if each.server_streaming else metrics.CALL_SECONDS.labels(each.name.lower()),
            )
            for each in pb.DESCRIPTOR.services_by_name["BlockStore"].methods
        }
        self._clients = clients
        self._changed = changed

    def identify(self, tenant: str, token: str) -> Identity:
        """Also makes the running task that tenant's."""
        identity = self.auth.identify(tenant, token)
        TENANT.set(identity.tenant)
        return identity

    def open(
        self, method: Method, data: bytes, identity: Identity, seconds: float | None
    ) -> tuple[Call, Any]:
        """Decodes a request, and checks who sends it."""
        try:
            request = method.request.FromString(data)
        except DecodeError:
            raise Invalid(f"the message is not a {method.request.__name__}") from None
        tenant, namespace = identity.tenant, getattr(request, "namespace", None)
        if identity.admin and namespace is not None and not self.auth.is_listed(tenant):
            raise Invalid(f"there is no tenant {tenant!r}: name the one that this call is for")
        call = Call(tenant, requests.deadline(seconds), admin=identity.admin)
        if namespace is not None:
            call.model = requests.label("namespace.model", namespace.model)
            call.key_scheme = requests.label("namespace.key_scheme", namespace.key_scheme)
        if (caller := getattr(request, "caller", None)) is not None:
            call.pod = requests.label("caller.pod", caller.pod)
            call.request_id = requests.label("caller.request_id", caller.request_id)
            client = self._clients.attached.get(caller.client_id)
            if client and client.engine.tenant == tenant:
                call.engine, call.pod = client.engine, call.pod or client.engine.pod
        return call, request

    def hurry(self, call: Call) -> None:
        """Makes a call answer with what it has. Cancelling it would free memory under a copy."""
        call.deadline, call.on_progress = 0, None
        self._changed.fire()


def count_refusal(refusal: Refusal) -> None:
    metrics.REFUSALS.labels(refusal.reason).inc()
    metrics.TENANT_REFUSALS.labels(metrics.tenant_label(TENANT.get())).inc()
