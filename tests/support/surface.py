"""What users depend on besides the RPCs, as lines of text: names, flags, settings and metrics.

`make surface` runs this to add new lines to the samples. It never removes one.
"""

import dataclasses
import dis
import inspect
import json
import os
import re
import sys
import tomllib
from contextlib import closing
from functools import reduce
from importlib import import_module
from itertools import pairwise
from pkgutil import resolve_name
from unittest import mock

import click
import yaml

from tests.support.tools import CHART, ROOT, SAMPLES
from tierd.cli import parsing
from tierd.runtime.metrics import REGISTRY
from tierd.settings.schema import SETTINGS, Settings
from tierd.settings.tenants import TenantSettings
from tierd_client import Client
from tierd_client.adapter.metrics import HealthMonitor
from tierd_client.llama.metrics import Metrics as LlamaMetrics

MODULES = (
    "tierd_client",
    "tierd_client.copy_to",
    "tierd_client.engine_keys",
    "tierd_client.router",
    "tierd_client.torch",
    "tierd_client.transformers",
    "tierd.tiers.shared.base",
    "tierd.tiers.shared.conformance",
)
NAMES = ("tierd.cli.main:main", "tierd.errors:StartError")
# Users get these from a call and never build one, so their constructors may change.
_RETURNED = ("tierd_client:Blocks",)
_MAKERS = ("__init__", "__new__")
_OURS = ("tierd", "tierd_client")


def sample(part):
    """`part` is "tierd", or the name of an engine whose adapter needs its own environment."""
    return SAMPLES / f"surface-{part}.txt"


def facts(part, known=()):
    """`known` has the sample's lines. Their names count even if they are inherited or imported."""
    listed = [re.split("[ (]", line)[1] for line in known]
    listed = [name for name in listed if ":" in name and name.startswith(_OURS)]
    sections = {"tierd": _tierd, "vllm": _vllm, "sglang": _sglang}
    return list(dict.fromkeys(sections[part](listed)))


def broken(known, now):
    """The known lines that do not hold for the facts `now`."""
    signatures = dict(line.split("(", 1) for line in now if line.startswith("def "))

    def holds(line):
        name, _, parameters = line.partition("(")
        return line in now or (name in signatures and _accepts(signatures[name], parameters))

    return [line for line in known if not holds(line)]


def check(part):
    known = sample(part).read_text().splitlines()
    lost = broken(known, facts(part, known))
    assert not lost, "users depend on these, which are gone or changed:\n" + "\n".join(lost)


def _accepts(new, old):
    """Whether every call that fitted the old parameters means the same with the new ones."""
    new, old = (inspect.signature(eval(f"lambda {each[:-1]}: 0")).parameters for each in (new, old))
    for position, was in enumerate(old.values()):
        now = new.get(was.name)
        if not now or now.kind != was.kind or was.default not in (was.empty, now.default):
            return False
        if was.kind <= was.VAR_POSITIONAL and list(new).index(was.name) != position:
            return False
    added = [each for each in new.values() if each.name not in old]
    return all(each.default is not each.empty or str(each).startswith("*") for each in added)


def _tierd(listed):
    for name in (*(name for module in MODULES for name in _exports(module)), *NAMES):
        yield from _python(name, listed)
    yield from _moved(listed)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    yield from (f"script {name} = {target}" for name, target in project["scripts"].items())
    yield from (f"extra {name}" for name in project["optional-dependencies"] if name != "dev")
    for scheme, target in project["entry-points"]["tierd.backends"].items():
        yield f"backend {scheme} = {resolve_name(target).__name__}"
    for section in (_commands, _settings, _client_variables, _metrics, _llama_metrics, _chart):
        yield from section()


def _vllm(listed):
    yield from _adapter("vllm", listed, resolve_name("tierd_client.vllm.settings:Settings"))
    specs = resolve_name("vllm.v1.kv_offload.base:OffloadingSpec").__subclasses__()
    (spec,) = filter(_is_ours, specs)
    for name, metric in spec.build_metric_definitions({}).items():
        kind = type(metric).__name__.removeprefix("Offloading").removesuffix("Metadata").lower()
        yield f"metric {name} {kind} {{{', '.join(metric.labelnames)}}}"


def _sglang(listed):
    yield from _adapter("sglang", listed, resolve_name("tierd_client.sglang.storage:Settings"))
    for group in resolve_name("tierd_client.sglang.storage:_families")():
        for metric in group.values():
            yield f"metric {metric._name} {metric._type} {{{', '.join(metric._labelnames)}}}"


def _adapter(engine, listed, options):
    for name in _exports(f"tierd_client.{engine}"):
        yield from _python(name, listed)
    yield from (f"option {each.name} = {each.default!r}" for each in dataclasses.fields(options))


def _is_ours(thing):
    return thing.__module__.partition(".")[0] in _OURS


def _exports(module):
    """The module's `__all__`, or else the functions and classes that it defines."""
    inside = vars(import_module(module))
    defined = [name for name, each in inside.items() if getattr(each, "__module__", "") == module]
    return [f"{module}:{name}" for name in inside.get("__all__", defined) if name[0] != "_"]


def _moved(listed):
    """A name that its module imports from elsewhere is still there for users."""
    for name in listed:
        module, _, inside = name.partition(":")
        if "." not in inside and hasattr(import_module(module), inside):
            yield from _python(name, listed)


def _python(name, listed):
    if not inspect.isclass(thing := resolve_name(name)):
        yield _function(name, thing)
        return
    yield f"class {name}"
    ours = [each for each in thing.__mro__ if _is_ours(each)]
    for base in thing.__mro__[1:]:
        if base.__name__[0] != "_" and base not in (BaseException, object):
            yield f"base {name} {base.__name__}"
    if inspect.isabstract(thing):  # One more would break every subclass that users have written.
        yield f"abstract {name} {', '.join(sorted(thing.__abstractmethods__))}"
    constructors = [getattr(each, how) for each in ours for how in _MAKERS if how in vars(each)]
    if constructors and name not in _RETURNED:
        yield _function(name, constructors[0], skip=1)
    members = {member for each in ours for member in vars(each)}
    members |= {each.rpartition(".")[2] for each in listed if each.startswith(f"{name}.")}
    steps = [step for each in constructors for step in dis.get_instructions(each)]
    stores = [(owner, step) for owner, step in pairwise(steps) if step.opname == "STORE_ATTR"]
    assigned = {step.argval for owner, step in stores if owner.argrepr.endswith("self")}
    assigned |= {member for each in ours for member in inspect.get_annotations(each)}
    for member in sorted(assigned | members & set(dir(thing))):
        if member[0] == "_" and member not in ("__enter__", "__exit__"):
            continue
        if inspect.isfunction(value := getattr(thing, member, None)) or inspect.ismethod(value):
            yield _function(f"{name}.{member}", value)
        else:
            yield f"attribute {name}.{member}"
    if issubclass(thing, Exception) and hasattr(thing, "reason"):
        yield f"reason {name} {thing.reason}"


class _Opaque:
    """Stands for a default that has no stable text."""

    def __repr__(self):
        return "..."


def _function(name, function, skip=0):
    parameters = []
    for each in list(inspect.signature(function).parameters.values())[skip:]:
        if each.default is not each.empty and not _is_plain(each.default):
            each = each.replace(default=_Opaque())
        if str(each).startswith("*"):  # No caller can use this name.
            each = each.replace(name="args" if each.kind == each.VAR_POSITIONAL else "named")
        parameters.append(each.replace(annotation=each.empty))
    kind = " async" * inspect.iscoroutinefunction(function)
    return f"def {name}{kind}{inspect.Signature(parameters)}"


def _is_plain(value):
    return value is None or value == () or type(value) in (bool, int, float, str, bytes)


def _commands():
    commands = {f"tierd {name}": parsing.load_command(name) for name in sorted(parsing.COMMANDS)}
    for name, command in {"tierd": parsing.tierd, **commands}.items():
        yield f"command {name}"
        for each in command.get_params(click.Context(command, **parsing.tierd.context_settings)):
            if isinstance(each, click.Argument):
                shape = "optional " * (not each.required) + "repeated " * (each.nargs < 0)
                yield f"argument {name} {shape}{each.human_readable_name.strip('[] .')}"
                continue
            for flag in sorted(each.opts):
                yield f"flag {name} {flag}{'' if each.is_flag else ' VALUE'}"
                yield from (f"choice {name} {flag} {x}" for x in getattr(each.type, "choices", ()))


def _settings():
    for name, setting in SETTINGS.items():
        yield f"setting {name} {setting.flag} {setting.variable}"
        default = reduce(getattr, name.split("."), Settings())
        if default and _is_plain(default) and name != "cluster.node":  # That is the host's name.
            yield f"default {name} = {default!r}"
    yield from (f"setting tenants.NAME.{name}" for name in TenantSettings._fields[1:])


def _client_variables():
    """The adapters read theirs through `Client`, which does not connect until it is used."""
    with mock.patch.object(os, "environ", mock.Mock(wraps={})) as environment:
        Client().close()
    asked = {call.args[0] for call in environment.get.call_args_list}
    return [f"variable {name}" for name in sorted(asked) if name.startswith("TIERD_")]


def _metrics():
    for family in REGISTRY.collect():
        if family.name.startswith("tierd_"):
            pairs = {pair for each in family.samples for pair in each.labels.items()}
            labels = sorted({label for label, _ in pairs} - {"le"})
            yield f"metric {family.name} {family.type} {{{', '.join(labels)}}}"
            for label in sorted(set(labels) - {"model", "tenant"}):  # Users choose those values.
                values = sorted(value for name, value in pairs if name == label)
                yield from (f"label {family.name} {label}={value}" for value in values)


def _llama_metrics():
    monitor = HealthMonitor(Client("/nonexistent/tierd.sock"), "", ())
    with closing(monitor):
        for family in LlamaMetrics(monitor).collect():
            yield f"metric {family.name} {family.type} {{{', '.join(family.samples[0].labels)}}}"


def _chart(values=None, prefix=""):
    for key, value in (values or yaml.safe_load((CHART / "values.yaml").read_text())).items():
        if value and isinstance(value, dict):
            yield from _chart(value, f"{prefix}{key}.")
        else:
            yield f"value {prefix}{key} = {json.dumps(value)}"


if __name__ == "__main__":
    part = sys.argv[1] if sys.argv[1:] else "tierd"
    import_module("tests.engines")  # It turns the engines' telemetry off.
    with sample(part).open("a+") as file:
        file.seek(0)
        known = file.read().splitlines()
        file.writelines(f"{line}\n" for line in facts(part, known) if line not in known)
