import argparse
from collections import Counter
from typing import TYPE_CHECKING, Any

from tierd.cli import arguments, output
from tierd.cli.child import ChildDaemon
from tierd.cli.model import options
from tierd.core.errors import StartError
from tierd_client import Client

if TYPE_CHECKING:
    from tierd.cli.model.engine import Engine, Reply

_REPLY_TOKENS = 16
_OTHERS = 4
_BLOCK = 256  # a multiple of every block size


def configure(parser: argparse.ArgumentParser) -> None:
    options.add(parser)
    parser.add_argument("--tokens", type=int, default=4096, help="the conversation's length")
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    if not 2 * _BLOCK <= args.tokens <= 131_072:
        raise StartError(f"--tokens must be from {2 * _BLOCK} to 131072")
    options.require(args.device, "transformers")
    from tierd.cli.model.conversation import conversation
    from tierd.cli.model.engine import Engine
    from tierd.cli.model.load import load
    from tierd_client.transformers.shapes import find_shapes

    model, length = (
        load(args.model or options.DEFAULT_MODEL, args.device),
        args.tokens // _BLOCK * _BLOCK,
    )
    pool_tokens = length + length // 8 + _BLOCK
    prompt = conversation(model, length + 1, seed=0)
    others = [conversation(model, pool_tokens // _OTHERS + 1, seed + 1) for seed in range(_OTHERS)]
    size = 3 * pool_tokens * sum(shape.token_bytes for shape in find_shapes(model.network)) + (
        8 << 20
    )
    story = _Story(args.json)
    story.say(f"{model.label}, on {args.device}. The engine has room for {pool_tokens:,} tokens.\n")
    with (
        ChildDaemon(size, 2 * size, args.folder) as daemon,
        Client(daemon.address, "demo", timeout=60) as client,
    ):
        engine = Engine(client, model, pool_tokens)
        engine.reply(others[0][:_BLOCK], 2)  # so that no timing includes start-up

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
        story.say(
            f"\nThe reply: {model.tokenizer.decode(first.tokens, skip_special_tokens=True)!r}"
        )
    verdict = f"The {_REPLY_TOKENS} tokens were the same all three times."
    if not (same and restored):
        verdict = "FAILED: " + ("a part was recomputed" if same else "the tokens differ")
    data = {"model": model.label, "steps": story.steps, "same_tokens": same, "restored": restored}
    output.report(args, data, verdict)
    return int(not (same and restored))


def _serve(engine: "Engine", prompts: list[list[int]]) -> None:
    for prompt in prompts:
        engine.reply(prompt, 1)


class _Story:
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
        self.say(
            f"     its blocks:  {', '.join(f'{count} in {tier}' for tier, count in tiers.items())}"
        )
