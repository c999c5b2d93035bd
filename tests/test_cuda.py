"""Tests that need a GPU. `tests/inference/test_engines.py` also uses one if it is available."""

import json
import threading
import warnings
from pathlib import Path

import lightning
import psutil
import pytest
import torch
import transformers as tf
from conftest import SMALL_RUN, lines
from pytest import approx

from knot import FunctionTeacher, Knot, KnotDataModule, KnotError, KnotModule, LocalTeacher
from knot.candidates.query import Query
from knot.candidates.retrieval import Retriever
from knot.config import READER_BASE
from knot.records import Record
from knot.runtime.hub import PretrainedModel
from knot.runtime.storage import get_package_directory, read_json

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

DEVICES = ("cpu", "cuda")
QUESTION = "Who built the Orrin bridge?"
UNITS = ["Rain fell on the town for a week.", "Mara Voss built the Orrin bridge.", "Fog."]
REMOVED = [[], [0], [1], [0, 2], [0, 1, 2]]


def require_hub_model(name):
    """Return `name`, or skip the test if the model can be neither downloaded nor read from disk."""
    try:
        PretrainedModel(name)
    except KnotError as error:
        pytest.skip(str(error))
    return name


@pytest.fixture(scope="module")
def tiny_cross_encoder(tmp_path_factory):
    """A random BERT with the name, width and depth that the bundled reader requires."""
    directory = tmp_path_factory.mktemp(READER_BASE)
    characters = "abcdefghijklmnopqrstuvwxyz0123456789.,?"
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *characters]
    tokens += [f"##{character}" for character in characters]
    vocabulary = {token: i for i, token in enumerate(tokens)}
    tf.BertTokenizer(vocab=vocabulary, model_max_length=512).save_pretrained(directory)
    torch.manual_seed(0)
    sizes = {"hidden_size": 384, "intermediate_size": 64, "num_attention_heads": 4}
    config = tf.BertConfig(vocab_size=len(tokens), num_hidden_layers=6, num_labels=1, **sizes)
    tf.BertForSequenceClassification(config).save_pretrained(directory)
    return directory


def measure_peak_host_bytes(function):
    """Return the peak growth of anonymous memory during `function()`.

    The pages of a memory-mapped checkpoint are excluded, because the kernel can evict them.
    """
    process, is_done = psutil.Process(), threading.Event()

    def get_anonymous_bytes():
        memory = process.memory_info()
        return memory.rss - memory.shared

    def sample_memory():
        while not is_done.wait(0.002):
            samples.append(get_anonymous_bytes())

    samples = [get_anonymous_bytes()]
    sampler = threading.Thread(target=sample_memory)
    sampler.start()
    try:
        function()
    finally:
        is_done.set()
        sampler.join()
    return max(samples) - samples[0]


@pytest.mark.parametrize(
    ("stored_dtype", "dtype"), [("bfloat16", "float32"), ("float32", "bfloat16")]
)
def test_loading_onto_a_gpu_makes_no_copy_of_the_model_in_host_memory(
    stored_dtype, dtype, tiny, tmp_path
):
    config = tf.LlamaConfig(
        vocab_size=1000, hidden_size=1024, intermediate_size=4096, num_hidden_layers=48
    )
    with torch.device("cuda"):
        model = tf.AutoModelForCausalLM.from_config(config, dtype=stored_dtype)
    model.save_pretrained(tmp_path)
    model_bytes = model.num_parameters() * getattr(torch, dtype).itemsize
    del model
    PretrainedModel(tiny("llama"), device="cuda").load_model(tf.AutoModelForCausalLM)  # Warm-up.
    source = PretrainedModel(tmp_path, dtype=dtype, device="cuda")
    gpu_peak = measure_peak_host_bytes(lambda: source.load_model(tf.AutoModelForCausalLM))
    assert source.load_model(tf.AutoModelForCausalLM).device.type == "cuda"
    # The control shows that the measurement detects a model in host memory.
    control = PretrainedModel(tmp_path, dtype=dtype, device="cpu")
    cpu_peak = measure_peak_host_bytes(lambda: control.load_model(tf.AutoModelForCausalLM))
    print(f"model {model_bytes >> 20} MiB; host peak {gpu_peak >> 20} (CPU load {cpu_peak >> 20})")
    assert gpu_peak < model_bytes / 4 < cpu_peak


@pytest.mark.parametrize("attention", ["sdpa", "flex"])
@pytest.mark.parametrize("architecture", ["qwen2", "qwen3_5", "qwen3_5_moe", "mistral"])
def test_gpu_teacher_matches_cpu_teacher(architecture, attention, tiny):
    directory = tiny(architecture)
    cpu = LocalTeacher(directory, dtype="float32", device="cpu")
    gpu = LocalTeacher(directory, dtype="float32", device="cuda", attention=attention)
    assert gpu.answer(QUESTION, UNITS, REMOVED) == cpu.answer(QUESTION, UNITS, REMOVED)
    arguments = (QUESTION, UNITS, REMOVED, ["A", "Mara Voss"])
    expected = cpu.log_likelihood(*arguments)
    assert gpu.log_likelihood(*arguments) == approx(expected, abs=1e-2)
    default_teacher = LocalTeacher(directory, device="cuda", attention=attention)
    assert default_teacher.identity["dtype"] == "bfloat16"
    assert default_teacher.log_likelihood(*arguments) == approx(expected, rel=0.2)
    assert len(default_teacher.answer(QUESTION, UNITS, REMOVED)) == len(REMOVED)


@pytest.mark.parametrize("attention", ["sdpa", "flex"])
def test_decoding_synchronizes_no_more_often_for_more_rows(attention, tiny):
    teacher = LocalTeacher(tiny("qwen2"), style="long", device="cuda", attention=attention)

    def count_synchronizations(unit_count):
        units = [f"Boat {n} passed." for n in range(unit_count)]
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                teacher.answer(QUESTION, units, [[n] for n in range(unit_count)])
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("synchroniz" in str(warning.message) for warning in caught)

    count_synchronizations(3)  # Loads the model and compiles its kernels.
    assert 0 < count_synchronizations(40) <= count_synchronizations(2)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_model_trained_on_a_gpu_gives_the_same_scores_on_a_cpu(precision, knot, tiny):
    knot(
        "train",
        "model=paper",
        f"teacher.model={tiny('qwen3_5_moe')}",
        "teacher.max_new_tokens=2",
        "labels.entailment=null",
        "encoder=qwen",
        f"encoder.model={tiny('qwen2')}",
        "encoder.dtype=float32",
        "trainer.accelerator=gpu",
        f"trainer.precision={precision}",
        "output_dir=run",
    )
    cpu, gpu = (Knot.load("run", device=device) for device in DEVICES)
    expected = cpu.sensitivity(QUESTION, UNITS, REMOVED)
    assert gpu.sensitivity(QUESTION, UNITS, REMOVED) == approx(expected, abs=1e-3)
    knot("evaluate", "checkpoint=run", "oracle.units=3", "trainer.accelerator=gpu", "output_dir=e")
    assert read_json(Path("e/metrics.json"))["oracle"]["rows"] == 24 * 7


def test_bundled_estimator_on_a_gpu_matches_the_cpu(config):
    require_hub_model(config().encoder.model)
    cpu, gpu = (Knot.load(device=device) for device in DEVICES)
    for response in (None, "Mara Voss"):
        expected = cpu.sensitivity(QUESTION, UNITS, REMOVED, response=response)
        actual = gpu.sensitivity(QUESTION, UNITS, REMOVED, response=response)
        assert actual == approx(expected, abs=0.02)


def test_statements_with_causal_encoder_on_a_gpu_match_the_cpu(tiny):
    encoder = {"model": tiny("qwen2"), "dtype": "float32"}
    options = {"signals": [], "cross_encoder": None, "shortlist": None}
    drops = []
    for device in DEVICES:
        module = KnotModule(options, encoder, seed=0)
        torch.nn.init.constant_(module.network.tokens.causal.attention.weight, 0.5)
        result = (
            module.to(device).to_estimator().attribute_response(QUESTION, UNITS, " ".join(UNITS))
        )
        drops.append(result.predict_log_prob_drop(REMOVED))
    assert drops[1] == approx(drops[0], abs=0.05)


@pytest.mark.parametrize("models", ["default", "tiny"])
def test_train_evaluate_score_and_review_run_on_a_gpu(models, knot, tiny, tiny_cross_encoder):
    if models == "default":
        teacher = f"teacher.model={require_hub_model('google/flan-t5-small')}"
        train_options = []
    else:
        teacher = f"teacher.model={tiny('qwen2')}"
        train_options = [
            teacher,
            f"encoder.model={tiny_cross_encoder}",
            f"model.cross_encoder.model={tiny_cross_encoder}",
            "labels.entailment=null",
        ]
    accelerator = "trainer.accelerator=gpu"
    knot("train", *SMALL_RUN, *train_options, accelerator, "output_dir=run")
    live_options = ["live.questions=2", "live.dev=2"]
    knot("evaluate", "checkpoint=run", *live_options, accelerator, "output_dir=e")
    assert "Suff@1" in Path("e/report.html").read_text(encoding="utf-8")
    for command in ("score", "review"):
        output = knot(
            command, "run/labels.jsonl", "--model=run", "--device=cuda", "--json", teacher
        )
        assert len(output.out.splitlines()) == len(lines("run/labels.jsonl"))


def test_dense_retrieval_on_a_gpu_matches_the_cpu(config, write, tmp_path, tiny_cross_encoder):
    pytest.importorskip("txtai")
    corpus = write("corpus.jsonl", [{"text": text} for text in UNITS])
    retrieval_config = config(
        f"candidates.retrieval.corpus={corpus}",
        "candidates.retrieval.search=dense",
        f"candidates.retrieval.model={tiny_cross_encoder}",
    ).candidates.retrieval
    query = Query.from_record(Record(question=QUESTION))
    cpu, gpu = (Retriever(retrieval_config, tmp_path / d, d)(query, 60) for d in DEVICES)
    assert cpu and gpu == cpu


def test_audit_on_a_gpu_matches_the_cpu(knot, tiny):
    def run_audit(accelerator):
        options = [
            f"teacher.model={tiny('qwen2')}",
            "audit.questions=1",
            f"cache_dir={accelerator}",
        ]
        path = get_package_directory("data") / "starter.jsonl"
        output = knot("audit", path, "--json", *options, f"trainer.accelerator={accelerator}")
        return json.loads(output.out)["dividends"]

    cpu, gpu = run_audit("cpu"), run_audit("gpu")
    expected = [dividend["value"] for dividend in cpu]
    assert any(expected)
    assert [dividend["value"] for dividend in gpu] == approx(expected, abs=1e-3)
    assert [dividend["sign"] for dividend in gpu] == [dividend["sign"] for dividend in cpu]


def test_user_trainer_on_a_gpu_predicts_like_the_cpu(tiny_cross_encoder, bridges):
    encoder = {"model": tiny_cross_encoder}
    module = KnotModule({"cross_encoder": encoder}, encoder, seed=0)
    teacher = FunctionTeacher(lambda _, passages: f"{len(passages)} days")
    data = KnotDataModule(bridges(10), teacher, config={"labels": {"entailment": None}})
    trainer = lightning.Trainer(max_epochs=2, accelerator="gpu", devices=1, logger=False)
    trainer.fit(module, data)
    assert trainer.test(module, data)[0]["test/mse"] > 0
    [predictions] = trainer.predict(module, data)
    trainer.save_checkpoint("mine.ckpt")
    expected = Knot.load("mine.ckpt", device="cpu").attribute_records(data.records)
    for prediction, attribution in zip(predictions, expected, strict=True):
        assert prediction.scores == approx(attribution.scores, abs=0.02)
