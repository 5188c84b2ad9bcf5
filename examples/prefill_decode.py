"""A proxy that has one vLLM prefill each prompt, and another decode it, as llm-d's sidecar does.

    python examples/prefill_decode.py PREFILLER_URL DECODER_URL [--port 8000]

Both engines have the tierd connector, and their daemons are in one fleet. The proxy only hands the
`kv_transfer_params` of the prefiller's reply to the decoder. It needs aiohttp, which vLLM has.
"""

import argparse
from functools import partial

from aiohttp import ClientError, ClientSession, ClientTimeout, TCPConnector, web

PREFILL = {
    "kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False},
    "max_tokens": 1,
    "max_completion_tokens": 1,
    "stream": False,
}
LEFT_OUT_OF_PREFILL = ("stream_options", "min_tokens")


async def relay(request, answer):
    """Streams an engine's answer to the caller."""
    headers = {"Content-Type": answer.headers.get("Content-Type", "text/plain")}
    response = web.StreamResponse(status=answer.status, headers=headers)
    await response.prepare(request)
    async for piece in answer.content.iter_any():
        await response.write(piece)
    return response


async def send(http, url, request, body=None):
    headers = {"Authorization": key} if (key := request.headers.get("Authorization")) else {}
    try:
        return await http.request(request.method, url + request.path, json=body, headers=headers)
    except ClientError as error:
        raise web.HTTPBadGateway(text=f"cannot reach {url}: {error}") from None


async def complete(http, prefiller, decoder, request):
    try:
        body = {**await request.json()}
    except (TypeError, ValueError):
        raise web.HTTPBadRequest(text="the body must be a JSON object") from None
    prefill = {name: body[name] for name in body if name not in LEFT_OUT_OF_PREFILL} | PREFILL
    async with await send(http, prefiller, request, prefill) as answer:
        if not answer.ok:
            return await relay(request, answer)
        body["kv_transfer_params"] = (await answer.json()).get("kv_transfer_params")
    async with await send(http, decoder, request, body) as answer:
        return await relay(request, answer)


async def models(http, decoder, request):
    async with await send(http, decoder, request) as answer:
        return await relay(request, answer)


async def application(prefiller, decoder):
    http = ClientSession(connector=TCPConnector(limit=0), timeout=ClientTimeout(sock_connect=10))
    app = web.Application(client_max_size=64 << 20)
    app.on_cleanup.append(lambda _: http.close())
    app.router.add_get("/v1/models", partial(models, http, decoder))
    for path in ("/v1/completions", "/v1/chat/completions"):
        app.router.add_post(path, partial(complete, http, prefiller, decoder))
    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prefiller")
    parser.add_argument("decoder")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    given = parser.parse_args()
    app = application(given.prefiller.rstrip("/"), given.decoder.rstrip("/"))
    web.run_app(app, host=given.host, port=given.port, handler_cancellation=True)
