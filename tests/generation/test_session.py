import json
import shutil
import threading

import numpy as np
import onnx
import pytest

import support
import ultra_infer as ui
from support.decoders import CONTEXT, add_tokenizer, tiny_llama
from support.gpu import faked
from ultra_infer import GenerationConfig as Config
from ultra_infer import debug
from ultra_infer.graph import GraphBuilder

IDS = np.random.default_rng(0).integers(20, 40_000, 600).tolist()


def alone(model, ids, config=None):
    return model.session().generate([ids], config).tokens


def test_loading_is_lazy_and_repeatable(tiny):
    with ui.load(tiny) as model:
        assert not model.is_loaded()
        model.load()
        model.load()
        assert model.is_loaded() and model.precision == "int8"
    with pytest.raises(ui.InferenceError, match="closed"):
        model.predict("Hi")


def test_the_fused_cache_gives_what_the_standard_graph_does(model, tiny):
    with ui.load(tiny, backend="reference", precision="fp32") as standard:
        np.testing.assert_allclose(model.logits(IDS[:300])[::37], standard.logits(IDS[:300])[::37], atol=2e-3)
    assert "Buffered" not in type(model._shared.decoder.runtime().new_state()._state).__name__


def test_the_standard_graph_takes_a_batch_of_different_lengths(model):
    runtime, decoder = model._shared.decoder.runtime(), model._shared.decoder
    ids = np.array([IDS[:6], IDS[6:12]])
    empty = {name: np.concatenate([value] * 2) for name, value in decoder.signature.empty_state_inputs(6).items()}
    _, *presents = runtime.infer({"input_ids": ids, "first_logit": [0, 0], **empty})
    pasts = dict(zip((tensor.input for tensor in decoder.signature.state_spec.tensors), presents, strict=True))
    logits = runtime.infer({"input_ids": [[7], [7]], "first_logit": [0, 0], "lengths": [6, 2], **pasts})[0]
    np.testing.assert_allclose(
        logits[:, 0], [model.logits([*IDS[:6], 7])[-1], model.logits([*IDS[6:8], 7])[-1]], atol=1e-3
    )


def test_a_prompt_in_pieces_gives_the_same_as_whole(model):
    session = model.session()
    assert [session.prefill([IDS[:1]]), session.prefill([IDS[1:290], IDS[290:530]])] == [1, 530]
    assert session.generate([IDS[530:]]).tokens == alone(model, IDS)
    assert session.position == 608


def test_interleaved_sessions_do_not_disturb_each_other(model):
    streams = [model.session().stream([ids]) for ids in (IDS[:5], IDS[5:40])]
    while [piece for stream in streams if (piece := next(stream, None))]:
        pass
    assert [stream.result.tokens for stream in streams] == [alone(model, IDS[:5]), alone(model, IDS[5:40])]


def test_a_session_goes_on_from_what_it_has_said_until_it_is_reset(model):
    session = model.session()
    first = session.generate([IDS[:5]]).tokens
    assert session.generate([IDS[5:7]]).tokens == alone(model, IDS[:5] + first + IDS[5:7])
    session.reset()
    assert (session.position, session.generate([IDS[:5]]).tokens) == (0, first)


def test_a_chat_reuses_the_start_that_it_shares_however_much_it_drops(model):
    for words in (1, 300, 2, 3):
        prompt = "one two three " + "word " * words + "end"
        result = model.predict(prompt)
        assert result.tokens == alone(model, model._shared.prompter.of_chat(prompt).tokens)
    assert result.stats.prompt_tokens - 10 < result.stats.cached_tokens < result.stats.prompt_tokens


def test_each_of_a_batch_is_as_if_run_alone(model):
    prompts, config = ["Hi", "word " * 40, 7], Config(temperature=1, seed=3)
    *results, bad = model.batch_predict(prompts, config, errors="return")
    assert [r.tokens for r in results] == [model.predict(prompt, config).tokens for prompt in prompts[:2]]
    assert isinstance(bad, ui.InputError)


def test_the_budget_is_the_least_of_three_limits(model):
    assert len(alone(model, IDS[:5], Config(seq_len=7))) == 2
    session = model.session()
    session.prefill([IDS, IDS[: CONTEXT - 604]])
    result = session.generate([[5]], Config(max_new_tokens=99))
    assert (len(result.tokens), result.finish_reason, session.position) == (3, "length", CONTEXT)


@pytest.mark.parametrize(
    ("inputs", "config", "message"),
    [
        ([IDS, IDS], None, f"1205 tokens, and the context has {CONTEXT}"),
        ([[1]], Config(seq_len=6), "seq_len allows 6"),
        ([], None, "empty"),
        ([[49152]], None, "from 0 to 49151"),
        ([b"picture"], None, "only text"),
        (["\ud800"], None, "not valid Unicode"),
        ([[1]], Config(logit_bias={10**6: 1}), "vocabulary has 49152"),
        ([[1]], Config(json_schema={"type": "text"}), "json_schema"),
    ],
)
def test_a_bad_request_leaves_the_session_as_it_was(model, inputs, config, message):
    session = model.session()
    session.prefill([IDS[:5]])
    with pytest.raises(ValueError, match=message):
        session.generate(inputs, config)
    assert (session.position, session.generate([IDS[5:7]]).tokens) == (5, alone(model, IDS[:7]))


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_an_exception_in_a_callback_leaves_the_session_usable(model, error):
    def fail(piece):
        raise error

    session = model.session()
    with pytest.raises(error):
        session.generate([IDS[:5]], on_token=fail)
    assert session.generate([[9]]).tokens == alone(model, [*IDS[:5], alone(model, IDS[:5])[0], 9])


def test_a_stop_from_another_thread_is_heard_in_decoding_and_before_it(model):
    session = model.session()

    def stop(piece=None):
        (thread := threading.Thread(target=session.stop)).start()
        thread.join()

    result = session.generate([IDS[:5]], on_token=stop)
    assert (len(result.tokens), result.finish_reason) == (1, "cancelled")
    stream = session.stream([IDS])
    stop()
    assert (list(stream), stream.result.finish_reason) == ([], "cancelled")
    assert session.generate([[9]]).finish_reason == "length"


def test_the_first_token_can_end_the_text_and_the_marker_is_not_said(model):
    ending = Config(logit_bias={2: 100})
    result = model.predict("Hi", ending)
    assert (result.text, result.tokens, result.finish_reason) == ("", [], "stop")
    assert model.predict("Hi", Config(ignore_eos=True).over(ending)).tokens == [2] * 8


def test_echo_warming_and_both_callbacks(model):
    session, pieces, stats = model.session(), [], []
    session.generate(["Hello"], Config(warming=True), on_token=pieces.append, on_stats=stats.append)
    assert (session.position, pieces, stats) == (0, [], [])
    result = session.generate(["Say ", "hello"], Config(echo=True), on_token=pieces.append, on_stats=stats.append)
    assert (pieces[0], "".join(pieces), stats) == ("hello", result.text, [result.stats])
    assert (result.stats.generated_tokens, result.stats.gpu) == (8, None)
    assert min(value for name, value in result.to_dict()["stats"].items() if name not in ("gpu", "cached_tokens")) > 0


@pytest.mark.parametrize("temperature", [0, 0.4])
def test_drafts_change_no_token(model, temperature):
    few = {"logit_bias": dict.fromkeys((30, 31), 50.0), "temperature": temperature, "seed": 1, "max_new_tokens": 80}
    session, plain = model.session(), alone(model, IDS[:5], Config(**few))
    assert session.generate([IDS[:5]], Config(speculate=True, **few)).tokens == plain
    assert session.generate([[9]]).tokens == alone(model, [*IDS[:5], *plain, 9])


def test_settings_come_from_the_call_then_the_file_then_the_checkpoint(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"max_new_tokens": 3, "do_sample": False}))
    with ui.load(folder) as plain, ui.load(folder, options={"max_new_tokens": 2}) as deployed:
        assert plain.predict("Hi").tokens == plain.predict("Hi").tokens
        assert [
            len(r.tokens)
            for r in (plain.predict("Hi"), deployed.predict("Hi"), deployed.predict("Hi", Config(max_new_tokens=1)))
        ] == [3, 2, 1]
    with pytest.raises(ui.ConfigError, match="Did you mean 'temperature'"):
        Config(temprature=1)


@pytest.mark.parametrize(("precision", "most"), [("fp16", 0.002), ("int8", 0.05), ("int4", 0.6)])
def test_both_engines_read_narrow_weights_as_the_standard_graph_does(model, tiny, precision, most):
    with ui.load(tiny, backend=model.backend_name, precision=precision) as narrow:
        with ui.load(tiny, backend="reference", precision=precision) as standard:
            got, same_weights, full = (one.logits(IDS[:4]) for one in (narrow, standard, model))
        assert narrow.precision == precision
    assert np.abs(got - same_weights).mean() < 0.05 * full.std()
    assert 0 < np.abs(same_weights - full).mean() < most * full.std()


def test_int4_keeps_at_most_a_fifth_of_the_layers_weights_at_8_bits(tiny):
    with ui.load(tiny, precision="int4") as narrow:
        stored = [
            one for one in narrow._shared.decoder.graph.tensors() if "layers" in one.name and "weight" in one.name
        ]
    wide, slim = (sum(np.prod(one.dims) for one in stored if one.data_type == kind) for kind in (2, 21))
    assert 0 < wide <= 0.2 * (wide + slim)


def test_a_long_prompt_after_a_short_cached_start_gives_the_answer_of_a_new_session(model):
    ids, config = list(range(1000, 1600)), Config(temperature=0, max_new_tokens=3)
    with model.session() as new, model.session() as begun:
        begun.prefill([ids[:20]])
        assert begun.generate([ids[20:]], config).tokens == new.generate([ids], config).tokens


def test_a_dump_of_the_decoder_is_refused(tiny):
    with pytest.raises(ui.ConfigError, match="'logits' stays inside the decoder's engine"):
        ui.load(tiny, dumps=["logits"])


def test_a_device_backend_generates_with_the_samplers_graph(tiny):
    config, stub = Config(temperature=1, seed=1, max_new_tokens=4, sample_on="backend"), {"ascend": {"runtime": "stub"}}
    with (
        ui.load(tiny, precision="fp32") as cpu,
        ui.load(tiny, precision="fp32", backend="ascend", backend_options=stub) as npu,
    ):
        assert npu.predict("Hi", config).tokens == cpu.predict("Hi", config).tokens
        assert npu._shared.decoder.device_sampler() is not None


def test_gpu_memory_is_in_the_statistics(tiny):
    with faked(), ui.load(tiny, precision="fp32", backend="tensorrt") as model:
        gpu = model.predict("Hi", Config(max_new_tokens=2, sample_on="host")).stats.gpu
        assert gpu.before_load <= gpu.after_load < gpu.peak


def test_an_unsupported_architecture_names_itself_and_the_others(tmp_path):
    with pytest.raises(
        ui.UnsupportedError, match="(?s)GemmaForCausalLM.*optimum-cli .* --task text-generation .*Qwen3ForCausalLM"
    ):
        ui.load(tiny_llama(tmp_path, architectures=["GemmaForCausalLM"]))
    with pytest.raises(ui.UnsupportedError, match="longrope"):
        ui.load(tiny_llama(tmp_path, rope_scaling={"type": "longrope"}))


def test_trace_and_diff_start_from_a_prompt(tiny):
    assert len(debug.trace(tiny, "Hi", names="Attention").tensors) == 6
    assert debug.diff(tiny, "Hi", "ort", backend="openvino", precision="fp32").first_divergence is None


def test_an_exported_decoder_is_traced_from_a_prompt_under_its_own_role(tmp_path):
    g = GraphBuilder(opset=17)
    ids = g.input("input_ids", np.int64, [1, "new"])
    past = g.input("past_key_values.0.key", np.float32, [1, 1, "past", 1])
    values = g.op("Cast", ids, to=onnx.TensorProto.FLOAT)
    present = g.op("Concat", past, g.op("Reshape", values, [1, 1, -1, 1]), axis=2)
    g.output(g.op("Reshape", values, [1, -1, 1]), "logits", np.float32, [1, "new", 1])
    g.output(present, "present.0.key", np.float32, [1, 1, "total", 1])
    onnx.save(g.model(), add_tokenizer(tmp_path) / "model.onnx")
    config = {"architectures": ["LlamaForCausalLM"], "max_position_embeddings": CONTEXT}
    (tmp_path / "config.json").write_text(json.dumps(config))

    with ui.load(tmp_path) as exported:
        assert list(exported.graph_inputs("Hi")) == ["model"]
    assert debug.trace(tmp_path, "Hi").tensors


def test_the_commands_answer_a_prompt_and_hold_a_conversation(tiny):
    flags = ["--backend", "ort", "--option", "max_new_tokens=3", "--option", "temperature=0"]
    said = json.loads(support.cli("run", tiny, "Hi", "there", "--json", *flags).stdout)
    done = support.cli("chat", tiny, *flags, input="Hi there\n/help\n/image no.jpg\nAnd?\n/reset\nHi there\n")
    first, second, again = done.stdout.splitlines()
    assert first == again == said["text"].lstrip() != second
    assert done.returncode == 0 and "only text" in done.stderr and done.stderr.count("/reset starts again") == 2


def test_a_slip_on_the_command_line_is_not_taken_for_a_prompt(tiny, tmp_path):
    (rows := tmp_path / "rows.csv").write_text("prompt\nHi\n")
    support.photo("coffee").save(photo := tmp_path / "cup.jpg")
    for arguments, cause in (((tiny, rows), "batch"), ((tiny, " "), "empty"), ((photo, tiny), "model comes first")):
        done = support.cli("run", *arguments, "--backend", "ort")
        assert done.returncode == 2 and cause in done.stderr


def test_bench_reports_rates_and_kl(tiny):
    (row,) = json.loads(
        support.cli("bench", tiny, "--backend", "ort", "--precision", "int8", "--seconds", 0, "--json").stdout
    )
    assert row["kl"] > 0 and row["decode_tokens_per_second"] > 0 and row["first_token_seconds"] > 0
