"""The API as lines of text, one for each thing that a client may depend on.

`make stubs` runs this to add new lines to the baseline. It never removes one.
"""

from pathlib import Path

from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from tierd.v1 import attach_pb2, block_store_pb2, calls_pb2, peer_pb2

BASELINE = Path(__file__).parents[1] / "samples/api-v1.txt"


def files():
    modules = (block_store_pb2, attach_pb2, peer_pb2, calls_pb2)
    return [FileDescriptorProto.FromString(each.DESCRIPTOR.serialized_pb) for each in modules]


def facts(files):
    for file in files:
        for service in file.service:
            for rpc in service.method:
                takes = "stream " * rpc.client_streaming + rpc.input_type[1:]
                gives = "stream " * rpc.server_streaming + rpc.output_type[1:]
                yield f"rpc {file.package}.{service.name}/{rpc.name}({takes}) returns ({gives})"
        yield from _types(file.package, file.message_type, file.enum_type)


def broken(files):
    """The lines of the baseline that no longer hold."""
    now = set(facts(files))
    return [line for line in BASELINE.read_text().splitlines() if line not in now]


def _types(scope, messages, enums):
    for enum in enums:
        for value in enum.value:
            yield f"enum {scope}.{enum.name}.{value.name} = {value.number}"
    for message in messages:
        yield f"message {(name := f'{scope}.{message.name}')}"
        for field in message.field:
            kind = field.type_name[1:] or Field.Type.Name(field.type).removeprefix("TYPE_").lower()
            if field.label == Field.LABEL_REPEATED:
                kind = f"repeated {kind}"
            if field.HasField("oneof_index"):
                kind += f" in oneof {message.oneof_decl[field.oneof_index].name}"
            yield f"field {name}.{field.name} = {field.number}: {kind}"
        yield from _types(name, message.nested_type, message.enum_type)


if __name__ == "__main__":
    known = set(BASELINE.read_text().splitlines())
    with BASELINE.open("a") as baseline:
        baseline.writelines(f"{line}\n" for line in facts(files()) if line not in known)
