"""Triton's own clients, over gRPC and on the extensions of HTTP."""

import queue

import numpy as np
import pytest

import support
import ultra_infer as ui
from support.servers import serving

pytestmark = pytest.mark.live

KEY = {"authorization": "Bearer secret"}
X = np.float32([[1, 2.5], [4, 3]])


@pytest.fixture(scope="module")
def server(configs):
    models = [configs[name] for name in ("double", "echo", "table", "colours")]
    with serving(*models, "--grpc-port", 0, "--api-key", "secret", "--model-control") as running:
        running.http.headers.update(KEY)
        yield running


@pytest.fixture
def client(server):
    import tritonclient.grpc

    with tritonclient.grpc.InferenceServerClient(server.grpc_address) as connected:
        yield connected


def inputs_of(arrays):
    from tritonclient.grpc import InferInput
    from tritonclient.utils import np_to_triton_dtype

    return [
        InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]


def refusal(call, *arguments, **keywords):
    from tritonclient.utils import InferenceServerException

    with pytest.raises(InferenceServerException) as caught:
        call(*arguments, **keywords)
    return caught.value.status().removeprefix("StatusCode."), caught.value.message()


def test_each_field_has_the_number_and_type_that_tritons_has():
    from tritonclient.grpc import service_pb2

    from ultra_infer.serving.open_inference.grpc_messages import message_class
    from ultra_infer.serving.open_inference.grpc_methods import METHODS

    def compare(ours, theirs):
        for field in ours.fields:
            other = theirs.fields_by_name[field.name]
            assert (field.number, field.type, field.is_repeated) == (other.number, other.type, other.is_repeated)
            if field.message_type:
                compare(field.message_type, other.message_type)
            for value in field.enum_type.values if field.enum_type else ():
                assert other.enum_type.values_by_name[value.name].number == value.number

    for name in ["ModelStreamInferResponse", *(method + end for method in METHODS for end in ("Request", "Response"))]:
        compare(message_class(name).DESCRIPTOR, getattr(service_pb2, name).DESCRIPTOR)


def test_it_gets_the_librarys_tensors(client, configs):
    arrays = {"half": np.float16([[0.1, -2], [3, 65504]]), "text": np.array(["", "naïve 🙂"], object)}
    arrays |= {"flag": np.array([True, False]), "big": np.array([2**53 + 1, -1])}
    with ui.load(configs["echo"]) as task:
        expected = task.predict(arrays)
    result = client.infer("echo", inputs_of(arrays), request_id="7", parameters={"mine": 1.5}, priority=2, headers=KEY)
    assert result.get_response().id == "7"
    assert [text.decode() for text in result.as_numpy("text2")] == list(expected.pop("text2"))
    for name, array in expected.items():
        np.testing.assert_array_equal(result.as_numpy(name), array, strict=True)


def test_a_message_may_be_larger_than_grpcs_own_default_limit(client):
    rows = 600_000
    arrays = {"half": np.ones((rows, 2), "float16"), "text": np.array(["a"] * rows, object)}
    arrays |= {"flag": np.ones(rows, bool), "big": np.arange(rows)}
    result = client.infer("echo", inputs_of(arrays), headers=KEY, compression_algorithm="gzip")
    np.testing.assert_array_equal(result.as_numpy("big2"), -arrays["big"])


def test_typed_contents_work_and_the_reply_has_a_request_id(server):
    import grpc
    from tritonclient.grpc import service_pb2, service_pb2_grpc

    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 2], "contents": {"fp32_contents": [1, 2]}}
    with grpc.insecure_channel(server.grpc_address) as channel:
        infer = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer
        request = service_pb2.ModelInferRequest(model_name="double", inputs=[tensor])
        response, call = infer.with_call(request, metadata=[*KEY.items(), ("x-request-id", "mine")])
        assert np.frombuffer(response.raw_output_contents[0], "float32").tolist() == [2, 4]
        assert dict(call.initial_metadata())["x-request-id"] == "mine"

        with pytest.raises(grpc.RpcError, match="not a valid ModelInferRequest"):
            channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(b"\xff\xff", metadata=[*KEY.items()])


def test_the_key_and_the_limits_are_those_of_http(client, server):
    assert client.is_server_live() and client.is_server_ready()
    assert refusal(client.get_server_metadata)[0] == "UNAUTHENTICATED"
    assert refusal(client.infer, "double", inputs_of({"x": X}))[0] == "UNAUTHENTICATED"
    for name, rows, columns, status, words in [
        ("double", 2000, 2, "RESOURCE_EXHAUSTED", "max_body_bytes"),
        ("double", 600, 2, "RESOURCE_EXHAUSTED", "max_tensor_bytes"),
        ("double", 1, 3, "INVALID_ARGUMENT", "'x'"),
        ("colours", 1, 2, "INVALID_ARGUMENT", "/v1/models/colours/predict"),
        ("duble", 1, 2, "NOT_FOUND", "Did you mean 'double'"),
    ]:
        code, message = refusal(client.infer, name, inputs_of({"x": np.ones((rows, columns), "float32")}), headers=KEY)
        assert code == status and words in message
    assert server.metric("requests_total", route="grpc_ModelInfer", status="413") == 2


def test_a_stream_answers_in_order_and_goes_on_after_an_error(client):
    answers = queue.Queue()
    client.start_stream(lambda result, error: answers.put(error or result.as_numpy("value").tolist()), headers=KEY)
    for index in (2, 99, 0):
        client.async_stream_infer("table", inputs_of({"index": np.array([index])}))
    first, error, last = (answers.get(timeout=60) for _ in range(3))
    client.stop_stream()
    assert (first, last) == ([30], [10]) and "out of" in str(error)


def test_both_clients_see_the_same_metadata_config_statistics_and_classes(client, server):
    from tritonclient import grpc, http

    over_http = http.InferenceServerClient(server.url.removeprefix("http://"))
    tensor = http.InferInput("x", X.shape, "FP32").set_data_from_numpy(X)
    for each, module, inputs in ((over_http, http, [tensor]), (client, grpc, inputs_of({"x": X}))):
        result = each.infer(
            "double", inputs, outputs=[module.InferRequestedOutput("y", class_count=1)], headers={**KEY}
        )
        assert result.as_numpy("y").tolist() == [[b"5.000000:1"], [b"8.000000:0"]]

    assert [*client.get_model_metadata("double", "1", headers=KEY).inputs[0].shape] == [-1, 2]
    config = client.get_model_config("table", headers=KEY).config
    assert config.max_batch_size == over_http.get_model_config("table", headers=KEY)["max_batch_size"] == 8
    assert config.input[0].data_type == grpc.model_config_pb2.TYPE_INT64
    (statistics,) = client.get_inference_statistics("double", headers=KEY).model_stats
    (as_json,) = over_http.get_inference_statistics("double", headers=KEY)["model_stats"]
    assert statistics.inference_stats.success.ns == as_json["inference_stats"]["success"]["ns"] > 0

    for each in (over_http, client):
        each.unload_model("double", headers=KEY)
        assert not each.is_model_ready("double", headers=KEY)
        assert client.get_model_repository_index(headers=KEY).models[0].reason == "unloaded"
        each.load_model("double", headers=KEY)
        assert over_http.get_model_repository_index(headers=KEY)[0]["state"] == "READY"
    assert refusal(client.load_model, "double", config="{}", headers=KEY)[0] == "INVALID_ARGUMENT"


def test_a_port_in_use_is_refused_and_an_open_stream_does_not_hold_up_sigterm(configs):
    import tritonclient.grpc

    with serving(configs["double"], "--grpc-port", 0) as server:
        port = server.grpc_address.rpartition(":")[2]
        done = support.cli("serve", configs["double"], "--port", 0, "--grpc-port", port)
        assert done.returncode == 2 and "--grpc-port" in done.stderr

        client = tritonclient.grpc.InferenceServerClient(server.grpc_address)
        answers = queue.Queue()
        client.start_stream(lambda result, error: answers.put(result))
        client.async_stream_infer("double", inputs_of({"x": X}))
        assert answers.get(timeout=60) is not None
    client.close()
