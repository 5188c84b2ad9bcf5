"""`tierd demo` shows a real model's conversation come back from RAM, and then from disk."""

from collections import Counter
from typing import TYPE_CHECKING, Any

import click

from tierd.cli import arguments, output
from tierd.cli.child import ChildDaemon
from tierd.cli.parsing import JSON, command
from tierd.core.errors import StartError
from tierd_client import Client

if TYPE_CHECKING:
    from tierd.cli.model import Engine, Reply

_REPLY_TOKENS = 16
_OTHERS = 4
_BLOCK = 256  # This many tokens are a whole number of blocks, whatever the block size.


@command(*arguments.MODEL_OPTIONS, JSON)
@click.option("--tokens", default=4096, help="the conversation's length")
def demo(
    device: str, model_name: str | None, folder: str | None, tokens: int, as_json: bool
) -> int:
    if not 2 * _BLOCK <= tokens <= 131_072:
        raise StartError(f"--tokens must be from {2 * _BLOCK} to 131072")
    arguments.require(device, "transformers")
    from tierd.cli.model import Engine, conversation, load

    model, length = load(model_name or arguments.DEFAULT_MODEL, device), tokens // _BLOCK * _BLOCK
    pool_tokens = length + length // 8 + _BLOCK
    prompt = conversation(model, length + 1, seed=0)
    others = [conversation(model, pool_tokens // _OTHERS + 1, seed + 1) for seed in range(_OTHERS)]
    size = 3 * pool_tokens * model.token_bytes + (8 << 20)
    story = _Story(as_json)
    story.say(f"{model.label}, on {device}. The engine has room for {pool_tokens:,} tokens.\n")
    with (
        ChildDaemon(size, 2 * size, folder) as daemon,
        Client(daemon.address, "demo", timeout=60) as client,
    ):
        engine = Engine(client, model, pool_tokens)
        engine.reply(others[0][:_BLOCK], 2)  # Warm up, so that no timing includes start-up.

        first = engine.reply(prompt, _REPLY_TOKENS)
        story.step(f"A conversation of {len(prompt):,} tokens is computed", engine, prompt, first)
        _serve(engine, others)
        story.step(f"{_OTHERS} other conversations push it out", engine, prompt)
        story.step("It returns, from RAM", engine, prompt, engine.reply(prompt, _REPLY_TOKENS))

        _serve(engine, others)
        daemon.wait_until_written()
        daemon.kill()
        daemon.start()
        story.step("It is pushed out again; the daemon is killed and restarted", engine, prompt)
        story.step("It returns, from disk", engine, prompt, engine.reply(prompt, _REPLY_TOKENS))

    same = all(reply.tokens == first.tokens for reply in story.replies)
    restored = all(reply.loaded_tokens == length for reply in story.replies[1:])
    if model.tokenizer:
        text = model.tokenizer.decode(first.tokens, skip_special_tokens=True)
        story.say(f"\nThe reply: {text!r}")
    verdict = f"The {_REPLY_TOKENS} tokens were the same all three times."
    if not (same and restored):
        verdict = "FAILED: " + ("a part was recomputed" if same else "the tokens differ")
    data = {"model": model.label, "steps": story.steps, "same_tokens": same, "restored": restored}
    output.report(as_json, data, verdict)
    return int(not (same and restored))


def _serve(engine: "Engine", prompts: list[list[int]]) -> None:
    for prompt in prompts:
        engine.reply(prompt, 1)


class _Story:
    """Prints the demo's steps as they happen, and keeps them for the JSON report."""

    def __init__(self, quiet: bool) -> None:
        self.steps: list[dict[str, Any]] = []
        self.replies: list[Reply] = []
        self._quiet = quiet

    def say(self, text: str) -> None:
        if not self._quiet:
            print(text, flush=True)

    def step(
        self, what: str, engine: "Engine", prompt: list[int], reply: "Reply | None" = None
    ) -> None:
        tiers = Counter(engine.tiers(prompt))
        self.steps.append({"step": what, "blocks": tiers})
        self.say(f"{len(self.steps)}. {what}.")
        if reply:
            self.replies.append(reply)
            seconds = self.steps[-1]["first_token_seconds"] = reply.first_token_seconds
            recompute = self.replies[0].first_token_seconds
            gain = f", {recompute / seconds:.0f}x sooner than the {recompute:.3f} s of a recompute"
            self.say(f"     first token: {seconds:.3f} s{gain if len(self.replies) > 1 else ''}")
        places = ", ".join(f"{count} in {tier}" for tier, count in tiers.items())
        self.say(f"     its blocks:  {places}")
