"""Each backend is compared with the model's own forward pass, unbatched and without a cache."""

from functools import cache, partial
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers as tf
from conftest import build_tiny_model
from torch.nn.attention.flex_attention import BlockMask

from knot import KnotError
from knot.inference import block_mask, flex_runner
from knot.inference.backends import forking
from knot.inference.backends.factory import create_engine
from knot.inference.backends.forking import ForkingEngine
from knot.inference.backends.padded import PaddedEngine
from knot.inference.backends.retrying import RetryingEngine
from knot.inference.backends.t5 import T5Engine
from knot.inference.backends.tree_attention import CPU_CONFIG, SchedulerConfig, TreeAttentionEngine
from knot.inference.fork_scheduler import schedule_prefill
from knot.inference.model_runner import ModelRunner
from knot.inference.protocol import StopCondition

TREE_ARCHITECTURES = [
    *("llama", "llama_biased", "llama_yarn", "qwen2", "qwen2_sliding", "qwen3"),
    *("mistral", "mistral_full"),
]
FORKING_ARCHITECTURES = [
    *("qwen3_5", "qwen3_5_moe", "gemma2", "gemma3", "gpt2", "mixtral", "qwen2_moe", "qwen3_moe"),
]
FLEX_ARCHITECTURES = [
    *("llama_biased", "qwen2_sliding", "qwen3", "mistral", "mixtral", "qwen2_moe", "qwen3_moe"),
    *("qwen3_5", "qwen3_5_moe"),
]
T5_ACTIVATIONS = {"t5_gated": "gated-gelu", "t5_relu": "relu"}
ENGINE_CLASSES = {
    **dict.fromkeys(TREE_ARCHITECTURES, TreeAttentionEngine),
    **dict.fromkeys(FORKING_ARCHITECTURES, ForkingEngine),
    **dict.fromkeys(T5_ACTIVATIONS, T5Engine),
    **dict.fromkeys(["llama_dynamic", "gpt_neox"], PaddedEngine),
}
VOCABULARY_SIZE = 60
STOP_CONDITION = StopCondition(6, lambda token_ids: token_ids[-1] % 7 == 2)
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


@pytest.fixture
def two_threads():
    """Enable pipelining, whose two workers then have one thread each."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(thread_count)


def run_block_sparse_attention(query, keys, values, *, block_mask, scale):
    """Read a `BlockMask` as the compiled kernel does. The uncompiled one ignores block lists."""

    def expand_blocks(counts, indices):
        blocks = BlockMask.from_kv_blocks(counts, indices, compute_q_blocks=False).to_dense()[0, 0]
        return blocks.kron(blocks.new_ones(block_mask.BLOCK_SIZE)).bool()

    rows, columns = torch.arange(query.shape[2])[:, None], torch.arange(keys.shape[2])
    mask = block_mask.mask_mod(0, 0, rows, columns)
    mask &= expand_blocks(block_mask.kv_num_blocks, block_mask.kv_indices)
    mask |= expand_blocks(block_mask.full_kv_num_blocks, block_mask.full_kv_indices)
    return torch.nn.functional.scaled_dot_product_attention(query, keys, values, mask, scale=scale)


@pytest.fixture
def uncompiled_flex(monkeypatch):
    """Blocks are small, so that short prompts have skipped, masked and unmasked ones."""
    monkeypatch.setattr(block_mask, "BLOCK_SIZE", 8)
    monkeypatch.setattr(flex_runner, "get_attention_kernel", lambda _: run_block_sparse_attention)


@cache
def get_model(architecture, device):
    """Return a small random model. Tests share it, which is safe because engines only read it."""
    torch.manual_seed(0)
    if architecture in T5_ACTIVATIONS:
        config = tf.T5Config(
            vocab_size=VOCABULARY_SIZE,
            **{"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 3},
            feed_forward_proj=T5_ACTIVATIONS[architecture],
            initializer_factor=4.0,
            decoder_start_token_id=0,
        )
        return tf.T5ForConditionalGeneration(config).eval().requires_grad_(False).to(device)
    with TemporaryDirectory() as directory:
        build_tiny_model(architecture, VOCABULARY_SIZE).save_pretrained(directory)
        model = tf.AutoModelForCausalLM.from_pretrained(directory).requires_grad_(False)
    model.generation_config.update(do_sample=True, temperature=0.7, repetition_penalty=5.0)
    for name, parameter in model.named_parameters():
        if "bias" in name or "norm" in name:  # Zeros and ones would hide an omitted term.
            parameter.add_(torch.randn_like(parameter) * 0.2)
    return model.to(device)


def create_pairs(seed, count=16):
    """Return scoring pairs whose prompts share prefixes, contain each other and repeat."""
    rng = np.random.default_rng(seed)
    sizes = (20, 19, 3, 1, 24)
    prefix, *units = (rng.integers(3, VOCABULARY_SIZE, size).tolist() for size in sizes)
    return [
        (sum((u for u in units if rng.random() < 0.6), prefix), rng.integers(5, 7, i % 4).tolist())
        for i in range(count)
    ]


@torch.inference_mode()
def compute_logits(model, prompt, output_ids):
    """Return the logits of the first output token, and those after each of `output_ids`."""
    if model.config.is_encoder_decoder:
        decoder_input_ids = torch.tensor([[0, *output_ids]], device=model.device)
        input_ids = torch.tensor([prompt], device=model.device)
        return model(input_ids, decoder_input_ids=decoder_input_ids, use_cache=False).logits[0]
    input_ids = torch.tensor([[*prompt, *output_ids]], device=model.device)
    return model(input_ids, use_cache=False).logits[0, len(prompt) - 1 :]


class Reference(NamedTuple):
    pairs: list
    outputs: dict
    log_probs: dict


@cache
def compute_reference(architecture, seed):
    model = get_model(architecture, "cpu")
    pairs = create_pairs(seed, 30 if architecture in T5_ACTIVATIONS else 16)

    @cache
    def generate_greedily(prompt):
        output_ids = []
        while not (output_ids and STOP_CONDITION.should_stop(output_ids)):
            output_ids.append(int(compute_logits(model, prompt, output_ids)[-1].argmax()))
        return output_ids

    outputs, log_probs = {}, {}
    for i, (prompt, continuation) in enumerate(pairs):
        outputs[i] = generate_greedily(tuple(prompt))
        distributions = compute_logits(model, prompt, continuation).log_softmax(-1)
        log_probs[i] = [float(distributions[k, token]) for k, token in enumerate(continuation)]
    assert len(set(map(tuple, outputs.values()))) > 2
    return Reference(pairs, outputs, log_probs)


def collect_outputs(engine_outputs):
    """Return the results by request index, and the total number of reused tokens."""
    results, reused_token_count = {}, 0
    for output in engine_outputs:
        assert results.keys().isdisjoint(output.results)
        results |= output.results
        reused_token_count += output.reused_token_count
    return results, reused_token_count


def assert_matches_reference(engine, reference):
    """Check generation and scoring, and return the number of tokens that both reused."""
    prompts = [prompt for prompt, _ in reference.pairs]
    group_ids = "aab" * len(prompts)
    outputs, generation_count = collect_outputs(engine.generate(prompts, STOP_CONDITION, group_ids))
    assert outputs == reference.outputs
    log_probs, scoring_count = collect_outputs(engine.score_tokens(reference.pairs))
    assert log_probs.keys() == reference.log_probs.keys()
    for i, expected in reference.log_probs.items():
        assert log_probs[i].device.type == "cpu"
        assert log_probs[i].tolist() == pytest.approx(expected, abs=1e-3)
        assert float(log_probs[i].sum()) == pytest.approx(sum(expected), abs=1e-3)
    return generation_count + scoring_count


def capture_model_state(model):
    """Return the module classes, hooks, configs, tensors and logits of `model`."""
    return {
        "modules": [
            (name, type(m), len(m._forward_pre_hooks)) for name, m in model.named_modules()
        ],
        "config": model.config.to_dict(),
        "generation_config": model.generation_config.to_dict(),
        "tensors": [tensor.tolist() for tensor in (*model.parameters(), *model.buffers())],
        "logits": compute_logits(model, list(range(3, 40)), [5, 6]).tolist(),
    }


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ENGINE_CLASSES)
def test_default_engine_matches_reference_and_leaves_model_unchanged(
    architecture, device, monkeypatch
):
    monkeypatch.setattr(forking, "_CPU_PASS_OVERHEAD_TOKENS", 0)
    monkeypatch.setattr(forking, "_GPU_PASS_OVERHEAD_TOKENS", 0)
    model, reference = get_model(architecture, device), compute_reference(architecture, 0)
    initial_state = capture_model_state(model)
    engine = create_engine(model, 300 if architecture in T5_ACTIVATIONS else 100)
    assert type(engine) is ENGINE_CLASSES[architecture]
    reused_token_count = assert_matches_reference(engine, reference)
    if type(engine) in (TreeAttentionEngine, ForkingEngine):
        assert reused_token_count > 500
    else:
        assert reused_token_count == 0
    assert capture_model_state(model) == initial_state


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", T5_ACTIVATIONS)
def test_padded_engine_matches_reference_for_seq2seq_models(architecture, device):
    engine = PaddedEngine(get_model(architecture, device), 200)
    assert_matches_reference(engine, compute_reference(architecture, 0))


@pytest.mark.parametrize("architecture", [*TREE_ARCHITECTURES, *T5_ACTIVATIONS])
def test_pipelined_engine_matches_reference(architecture, two_threads):
    engine = create_engine(get_model(architecture, "cpu"), 300)
    assert_matches_reference(engine, compute_reference(architecture, 0))


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "t5_relu", "gpt_neox"])
def test_engine_yields_nothing_for_empty_input(architecture):
    engine = create_engine(get_model(architecture, "cpu"), 100)
    assert list(engine.generate([], STOP_CONDITION, [])) == list(engine.score_tokens([])) == []


@pytest.mark.parametrize(
    ("max_slots", "config"),
    [
        (1, SchedulerConfig(3, 2, 1, 0, 0, 1)),
        (90, SchedulerConfig(1, 1, 3, 99, 9, 2)),
        (150, SchedulerConfig(7, 3, 8, 20, 2, 3)),
        (9999, SchedulerConfig(999, 999, 999, 999, 999, 999)),
    ],
)
def test_tree_engine_results_do_not_depend_on_batch_sizes(max_slots, config, two_threads):
    engine = TreeAttentionEngine(get_model("qwen2_sliding", "cpu"), config, max_slots)
    assert_matches_reference(engine, compute_reference("qwen2_sliding", max_slots))


def test_reused_token_count_is_reported_once_for_each_call():
    engine = TreeAttentionEngine(get_model("llama", "cpu"))
    prompts = [[3, 4, 5, 6], [3, 4, 5, 7], [3, 8]]
    for _ in range(2):
        assert collect_outputs(engine.generate(prompts, STOP_CONDITION, "abc"))[1] == 3 + 1
        assert collect_outputs(engine.score_tokens([(p, [9]) for p in prompts]))[1] == 3 + 1


def test_output_equal_to_its_reference_is_verified_several_tokens_at_a_time(monkeypatch):
    engine = TreeAttentionEngine(
        get_model("llama", "cpu"), CPU_CONFIG._replace(max_lookup_tokens=0)
    )
    batch_sizes, run_forward = [], ModelRunner.run_forward

    def record_batch_size(runner, token_ids, *arguments):
        batch_sizes.append(len(token_ids))
        return run_forward(runner, token_ids, *arguments)

    monkeypatch.setattr(ModelRunner, "run_forward", record_batch_size)
    stop_condition = StopCondition(8, lambda _: False)
    outputs, _ = collect_outputs(engine.generate([[3, 4], [3, 4]], stop_condition, "qq"))
    assert outputs[0] == outputs[1] and len(outputs[0]) == 8
    assert batch_sizes == [2, 1, 1, 1, 1 + 4, 1, 1, 1, 3]


@pytest.mark.parametrize(
    ("max_cache_bytes", "pass_overhead_tokens", "expects_reuse"),
    [(1, 0, False), (400_000, 0, True), (10**9, 10**9, False)],
)
def test_forking_engine_uses_padded_batches_unless_forking_is_cheaper(
    max_cache_bytes, pass_overhead_tokens, expects_reuse
):
    engine = ForkingEngine(get_model("qwen3_5", "cpu"), 17, max_cache_bytes, pass_overhead_tokens)
    reused_token_count = assert_matches_reference(engine, compute_reference("qwen3_5", 1))
    assert (reused_token_count > 0) == expects_reuse


@pytest.mark.parametrize("seed", range(5))
def test_prefill_schedule_covers_each_sequence_once_in_order(seed):
    sequences = sorted(prompt for prompt, _ in create_pairs(seed, 30))
    processed = [[] for _ in sequences]
    for batch in schedule_prefill(sequences, 40):
        [length] = {segment.length for segment in batch}
        assert length * len(batch) <= 40
        for segment in batch:
            token_ids = sequences[segment.sequence_indices[0]][segment.start : segment.stop]
            for i in segment.sequence_indices:
                processed[i] += token_ids
    assert processed == sequences


def test_factory_does_not_bypass_an_adapter(monkeypatch):
    model = get_model("llama", "cpu")
    monkeypatch.setattr(model, "peft_config", {}, raising=False)
    assert type(create_engine(model, 64)) is ForkingEngine


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", FLEX_ARCHITECTURES)
def test_flex_engine_matches_reference_and_leaves_model_unchanged(architecture, device, request):
    if device == "cpu":
        request.getfixturevalue("uncompiled_flex")
    model = get_model(architecture, device)
    initial_state = capture_model_state(model)
    engine = create_engine(model, 100, "flex")
    assert type(engine._runner) is flex_runner.FlexRunner
    assert assert_matches_reference(engine, compute_reference(architecture, 0)) > 500
    assert capture_model_state(model) == initial_state


@pytest.mark.parametrize("architecture", ["qwen2_sliding", "qwen3_5"])
def test_flex_engine_results_do_not_depend_on_batch_sizes(architecture, uncompiled_flex):
    model, config = get_model(architecture, "cpu"), SchedulerConfig(13, 5, 4, 20, 2, 3)
    engine = TreeAttentionEngine(model, config, 150, flex_runner.FlexRunner(model))
    assert_matches_reference(engine, compute_reference(architecture, 0))


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_flex_engine_matches_reference_with_torch_flex_attention():
    reference = compute_reference("qwen2_sliding", 0)
    engine = create_engine(get_model("qwen2_sliding", "cpu"), 100, "flex")
    log_probs, _ = collect_outputs(engine.score_tokens(reference.pairs))
    for i, expected in reference.log_probs.items():
        assert log_probs[i].tolist() == pytest.approx(expected, abs=1e-3)


def test_flex_engine_keeps_grouped_experts_and_does_not_bypass_an_adapter(
    uncompiled_flex, monkeypatch
):
    model = get_model("qwen3_5_moe", "cpu")
    monkeypatch.setattr(model, "peft_config", {}, raising=False)
    with model.lm_head.register_forward_hook(lambda _, __, logits: logits * 0):
        engine = create_engine(model, 100, "flex")
    assert engine._runner._model.config._experts_implementation in ("auto", "grouped_mm")
    [output] = engine.score_tokens([([3, 4], [5])])
    assert float(output.results[0]) == pytest.approx(-np.log(VOCABULARY_SIZE))


def test_flex_engine_raises_knot_error_if_the_kernel_does_not_compile(monkeypatch):
    def compile_kernel(_):
        raise torch._dynamo.exc.TorchDynamoException("Failed to find C compiler")

    monkeypatch.setattr(flex_runner, "get_attention_kernel", compile_kernel)
    engine = create_engine(get_model("llama", "cpu"), 100, "flex")
    with pytest.raises(KnotError, match=r"C compiler; use teacher\.attention=sdpa"):
        list(engine.score_tokens([([3, 4], [5])]))


def limit_pass_size(model, max_tokens, allowed_pass_count=0):
    """Simulate a device whose memory shrinks to `max_tokens` after `allowed_pass_count` passes."""
    pass_sizes = []

    def check_memory(_, inputs):
        pass_sizes.append(inputs[0].numel())
        if len(pass_sizes) > allowed_pass_count and pass_sizes[-1] > max_tokens:
            raise torch.OutOfMemoryError

    return model.get_input_embeddings().register_forward_pre_hook(check_memory)


@pytest.mark.parametrize(
    ("architecture", "attention", "allowed_pass_count"),
    [("llama", "sdpa", 0), ("llama", "flex", 0), ("gpt2", "sdpa", 2), ("gpt_neox", "sdpa", 7)],
)
def test_retrying_engine_finishes_with_smaller_passes_after_out_of_memory(
    architecture, attention, allowed_pass_count, uncompiled_flex, monkeypatch, caplog
):
    monkeypatch.setattr("gc.collect", lambda: 0)
    model, reference = get_model(architecture, "cpu"), compute_reference(architecture, 0)
    with limit_pass_size(model, 70, allowed_pass_count):
        engine = RetryingEngine(partial(create_engine, model, 200, attention))
        assert_matches_reference(engine, reference)
    assert "Out of memory; retrying with 1/2" in caplog.text


def test_retrying_engine_raises_knot_error_if_no_pass_fits(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)
    model = get_model("llama", "cpu")
    engine = RetryingEngine(partial(create_engine, model, 200, "sdpa"))
    with limit_pass_size(model, 0), pytest.raises(KnotError, match="even at the smallest batch"):
        list(engine.score_tokens([([3, 4], [5])]))
