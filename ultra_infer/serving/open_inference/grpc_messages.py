"""The protocol's gRPC messages, with the fields that this server reads or writes.

They are made from a table, in a pool of their own. Generated code would tie the server to one release of protobuf, and
would clash with the same names in a client library that a program also imports.
"""

import re
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_PACKAGE = "inference"
_Field = descriptor_pb2.FieldDescriptorProto

_NAME_AND_VERSION = "string name = 1; string version = 2"
_TENSOR = "string name = 1; string datatype = 2; repeated int64 shape = 3"
_INFER_HEAD = "string model_name = 1; string model_version = 2; string id = 3"
_CONTROL = "string repository_name = 1; string model_name = 2; map ModelRepositoryParameter parameters = 3"

_MESSAGES = {
    "ServerLiveRequest": "",
    "ServerLiveResponse": "bool live = 1",
    "ServerReadyRequest": "",
    "ServerReadyResponse": "bool ready = 1",
    "ModelReadyRequest": _NAME_AND_VERSION,
    "ModelReadyResponse": "bool ready = 1",
    "ServerMetadataRequest": "",
    "ServerMetadataResponse": f"{_NAME_AND_VERSION}; repeated string extensions = 3",
    "ModelMetadataRequest": _NAME_AND_VERSION,
    "ModelMetadataResponse": """
        string name = 1; repeated string versions = 2; string platform = 3;
        repeated TensorMetadata inputs = 4; repeated TensorMetadata outputs = 5""",
    "TensorMetadata": _TENSOR,
    "ModelInferRequest": f"""
        {_INFER_HEAD}; map InferParameter parameters = 4; repeated InferInputTensor inputs = 5;
        repeated InferRequestedOutputTensor outputs = 6; repeated bytes raw_input_contents = 7""",
    "InferInputTensor": f"{_TENSOR}; map InferParameter parameters = 4; InferTensorContents contents = 5",
    "InferRequestedOutputTensor": "string name = 1; map InferParameter parameters = 2",
    "InferParameter": """
        bool bool_param = 1; int64 int64_param = 2; string string_param = 3; double double_param = 4;
        uint64 uint64_param = 5""",
    "InferTensorContents": """
        repeated bool bool_contents = 1; repeated int32 int_contents = 2; repeated int64 int64_contents = 3;
        repeated uint32 uint_contents = 4; repeated uint64 uint64_contents = 5; repeated float fp32_contents = 6;
        repeated double fp64_contents = 7; repeated bytes bytes_contents = 8""",
    "ModelInferResponse": f"{_INFER_HEAD}; repeated TensorMetadata outputs = 5; repeated bytes raw_output_contents = 6",
    "ModelStreamInferResponse": "string error_message = 1; ModelInferResponse infer_response = 2",
    "ModelConfigRequest": _NAME_AND_VERSION,
    "ModelConfigResponse": "ModelConfig config = 1",
    "ModelConfig": """
        string name = 1; string platform = 2; int32 max_batch_size = 4; repeated ModelInput input = 5;
        repeated ModelOutput output = 6; ModelDynamicBatching dynamic_batching = 11;
        map ModelParameter parameters = 14; string backend = 17""",
    "ModelInput": "string name = 1; DataType data_type = 2; Format format = 3; repeated int64 dims = 4",
    "ModelOutput": "string name = 1; DataType data_type = 2; repeated int64 dims = 3",
    "ModelDynamicBatching": "uint64 max_queue_delay_microseconds = 2",
    "ModelParameter": "string string_value = 1",
    "ModelStatisticsRequest": _NAME_AND_VERSION,
    "ModelStatisticsResponse": "repeated ModelStatistics model_stats = 1",
    "ModelStatistics": f"""
        {_NAME_AND_VERSION}; uint64 last_inference = 3; uint64 inference_count = 4; uint64 execution_count = 5;
        InferStatistics inference_stats = 6; repeated InferBatchStatistics batch_stats = 7""",
    "InferStatistics": """
        StatisticDuration success = 1; StatisticDuration fail = 2; StatisticDuration queue = 3;
        StatisticDuration compute_input = 4; StatisticDuration compute_infer = 5; StatisticDuration compute_output = 6;
        StatisticDuration cache_hit = 7; StatisticDuration cache_miss = 8""",
    "InferBatchStatistics": """
        uint64 batch_size = 1; StatisticDuration compute_input = 2; StatisticDuration compute_infer = 3;
        StatisticDuration compute_output = 4""",
    "StatisticDuration": "uint64 count = 1; uint64 ns = 2",
    "RepositoryIndexRequest": "string repository_name = 1; bool ready = 2",
    "RepositoryIndexResponse": "repeated ModelIndex models = 1",
    "ModelIndex": f"{_NAME_AND_VERSION}; string state = 3; string reason = 4",
    "RepositoryModelLoadRequest": _CONTROL,
    "RepositoryModelLoadResponse": "",
    "RepositoryModelUnloadRequest": _CONTROL,
    "RepositoryModelUnloadResponse": "",
    "ModelRepositoryParameter": "",
}
"""Each message's fields. A `map` has strings as its keys."""

_DATA_TYPES = "INVALID BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 STRING BF16"
_ENUMS = {"DataType": [f"TYPE_{name}" for name in _DATA_TYPES.split()], "Format": ["FORMAT_NONE"]}
"""Each enum's names, in the order of their numbers."""


def message_class(name: str) -> Any:
    """Return the class of a message, such as ModelInferRequest."""
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"{_PACKAGE}.{name}"))


def _make_pool() -> descriptor_pool.DescriptorPool:
    file = descriptor_pb2.FileDescriptorProto(name="inference.proto", package=_PACKAGE, syntax="proto3")
    for name, value_names in _ENUMS.items():
        enum = file.enum_type.add(name=name)
        for number, value_name in enumerate(value_names):
            enum.value.add(name=value_name, number=number)

    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for label, type_name, field_name, number in re.findall(r"(?:(repeated|map) )?(\w+) (\w+) = (\d+)", fields):
            if label == "map":
                type_name = _add_map_entry(message, field_name, type_name)
            _add_field(message, field_name, int(number), type_name, is_repeated=bool(label))

    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


def _add_map_entry(message: descriptor_pb2.DescriptorProto, field_name: str, value_type: str) -> str:
    """Add the nested message of which protobuf makes a map, and return its name."""
    entry = message.nested_type.add(name=f"{field_name.title()}Entry")
    entry.options.map_entry = True
    _add_field(entry, "key", 1, "string")
    _add_field(entry, "value", 2, value_type)
    return f"{message.name}.{entry.name}"


def _add_field(
    message: descriptor_pb2.DescriptorProto, name: str, number: int, type_name: str, is_repeated: bool = False
) -> None:
    field = message.field.add(name=name, number=number)
    field.label = _Field.LABEL_REPEATED if is_repeated else _Field.LABEL_OPTIONAL
    if type_name.islower():
        field.type = _Field.Type.Value(f"TYPE_{type_name.upper()}")
    else:
        field.type = _Field.TYPE_ENUM if type_name in _ENUMS else _Field.TYPE_MESSAGE
        field.type_name = f".{_PACKAGE}.{type_name}"


_POOL = _make_pool()
