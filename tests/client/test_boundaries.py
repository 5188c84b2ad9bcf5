"""Rules about what the source may touch. They read its syntax trees, and so need no engine."""

import ast
import re
from pathlib import Path

import tierd
import tierd_client

CLIENT = Path(tierd_client.__file__).parent
ADAPTER = [path for path in (CLIENT / "vllm").rglob("*.py") if path.name != "compat.py"]

# vLLM's connector and offloading interfaces, and the types in their signatures.
INTERFACE = re.compile(
    r"vllm\.(config|distributed\.(kv_events|kv_transfer)|v1\.(kv_offload|kv_cache_interface"
    r"|outputs|request|core\.sched\.output|metrics\.cache_hit_source))\."
)
# These belong to vLLM's block pool, model runner, layers, scheduler and engine core.
INTERNAL_ATTRIBUTES = {
    *("cached_block_hash_to_block", "hash_block_size", "kv_event_queue", "block_hash"),
    *("model_runner", "get_model", "get_draft_model", "update_requests", "lora_manager", "loras"),
    *("static_forward_context", "get_attn_backend", "pause_state", "input_queue"),
}
NOT_VLLMS = {"_asdict", "_fields", "_non_persistent_buffers_set"}  # NamedTuple's and torch's.
STACK_WALKING = {
    *("_getframe", "_getframemodulename", "_current_frames", "currentframe", "getouterframes"),
    *("inspect.stack", "inspect.trace", "extract_stack", "walk_stack", "walk_tb"),
    *("f_back", "f_locals", "f_globals", "tb_frame", "tb_next"),
    *("gc.get_objects", "gc.get_referrers"),  # Searching the heap for a caller is no better.
}


def nodes(paths):
    return [(path, node) for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def imported(node):
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def attribute(node):
    """The name after a dot, or the one given to getattr and its like."""
    if isinstance(node, ast.Call) and re.fullmatch("(get|set|has)attr", ast.unparse(node.func)):
        return getattr(node.args[1], "value", "") if isinstance(node.args[1], ast.Constant) else ""
    return node.attr if isinstance(node, ast.Attribute) else ""


def test_only_compat_imports_vllms_internals():
    names = [(path.name, name) for path, node in nodes(ADAPTER) for name in imported(node)]
    from_vllm = [(file, name) for file, name in names if name.split(".")[0] == "vllm"]
    assert from_vllm
    assert not [each for each in from_vllm if not INTERFACE.match(each[1]) or "._" in each[1]]


def test_only_compat_uses_vllms_private_attributes():
    ours = set(NOT_VLLMS)
    for _, node in nodes([*ADAPTER, CLIENT / "adapter/weights.py"]):
        if isinstance(node, ast.FunctionDef):
            ours.add(node.name)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            ours.add(node.attr if ast.unparse(node.value) == "self" else "")
    used = [
        (path.name, attribute(node))
        for path, node in nodes(ADAPTER)
        if not ast.unparse(node).startswith("compat.")
    ]
    private = [each for each in used if re.match("_[a-z]", each[1])]
    assert private
    assert not [each for each in private if each[1] not in ours]
    assert not [each for each in used if each[1] in INTERNAL_ATTRIBUTES]


def test_nothing_walks_the_call_stack():
    found = []
    for path, node in nodes([*CLIENT.rglob("*.py"), *Path(tierd.__path__[0]).rglob("*.py")]):
        names = [*imported(node), ast.unparse(node) if isinstance(node, ast.Attribute) else ""]
        names += [attribute(node), *(name.rpartition(".")[2] for name in names)]
        found += [f"{path}:{node.lineno}" for name in names if name in STACK_WALKING]
    assert not found
