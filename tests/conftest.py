import functools
import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers as tf
from fake_server import FakeServer
from filelock import FileLock

from knot import LocalTeacher, compose_config
from knot.cli import main
from knot.cli.garbage_collection import reduce_collection_frequency

reduce_collection_frequency()
if "PYTEST_XDIST_WORKER" in os.environ:  # One thread for each worker.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_RUN = ["data.size.train=10", "data.size.dev=3", "data.size.test=4", "model.epochs=4"]


def pytest_collection_modifyitems(items):
    """One worker starts with a file that needs `trained`, and the other with the slow files."""
    needs_training = [item.path for item in items if "trained" in item.fixturenames]
    slow_paths = {item.path for item in items if item.get_closest_marker("slow")}
    first_paths, later_paths = needs_training[:1], set(needs_training)
    items.sort(
        key=lambda item: (
            item.path not in first_paths,
            item.path not in slow_paths,
            item.path in later_paths,
        )
    )


@pytest.fixture(scope="session", autouse=True)
def cache_dir(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KNOT_CACHE_DIR", str(directory))
        # The suite gives the same results beside a GPU; test_cuda.py names it.
        patch.setattr("knot.runtime.hub.get_default_device", lambda: "cpu")
        patch.setattr("knot.runtime.hub.has_native_bfloat16", lambda: False)
        yield directory


@pytest.fixture(scope="session", autouse=True)
def _cache_hub_tokenizers():
    """Load each Hub tokenizer once. It takes up to a second, and most commands load several."""
    load_cached = functools.cache(tf.AutoTokenizer.from_pretrained)

    def load_tokenizer(name, **options):
        load = load_cached if "revision" in options else tf.AutoTokenizer.from_pretrained
        return load(name, **options)

    with pytest.MonkeyPatch.context() as patch:
        auto_class = SimpleNamespace(from_pretrained=load_tokenizer)
        patch.setattr("knot.runtime.hub.AutoTokenizer", auto_class)
        yield


@pytest.fixture(autouse=True)
def _change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def public_data():
    directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the public benchmark files are absent")
    return directory


@pytest.fixture(scope="session")
def config():
    return compose_config


@pytest.fixture
def write():
    def write_rows(name, rows):
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
        return path

    return write_rows


@pytest.fixture
def knot(capsys):
    """Run a command, check its exit status, and return what it printed."""

    def run_command(*arguments, status=0):
        capsys.readouterr()
        actual_status = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert actual_status == status, printed.err
        return printed

    return run_command


@pytest.fixture
def server():
    with FakeServer() as fake:
        yield fake


@pytest.fixture
def bridges(write):
    """A file of questions that `fake_server.find_builder` can answer."""

    def write_records(count=3, extra=()):
        rows = [
            {
                "question": f"Who built bridge {n}?",
                "units": [f"Fog hid town {n}.", f"Voss{n} built it.", "It rained.", "Boats pass."],
            }
            for n in range(count)
        ]
        return write("bridges.jsonl", [*rows, *extra])

    return write_records


@pytest.fixture(scope="session")
def trained(tmp_path_factory, cache_dir):
    """A finished run on part of the starter set, with the real default teacher and encoder."""
    root = tmp_path_factory.getbasetemp()
    shared = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "trained"
    with FileLock(shared.with_suffix(".lock")):  # The first worker trains, and the other copies.
        if not (shared / "run" / "metrics.json").exists():
            assert (
                main(["train", *SMALL_RUN, f"output_dir={shared}/run", f"cache_dir={shared}/cache"])
                == 0
            )
    shutil.copytree(shared / "cache", cache_dir, dirs_exist_ok=True)
    return shutil.copytree(shared / "run", tmp_path_factory.mktemp("runs") / "small")


@pytest.fixture
def no_teacher(trained, monkeypatch):
    monkeypatch.setattr(
        LocalTeacher, "_generate_completions", lambda *_: pytest.fail("the teacher was called")
    )


@pytest.fixture
def no_baselines(monkeypatch):
    monkeypatch.setattr("knot.evaluation.results.fit_baselines", lambda *_: {})


def lines(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def build_tiny_model(name, vocabulary):
    sizes = {
        "vocab_size": vocabulary,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "initializer_range": 0.3,
        "eos_token_id": 2,
    }
    dense = sizes | {"intermediate_size": 64}
    hybrid = {
        "head_dim": 32,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    }
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    rope = {"rope_theta": 1e4, "factor": 2.0}
    sliding = {
        "head_dim": 8,
        "sliding_window": 16,
        "layer_types": ["sliding_attention", "full_attention"],
        "tie_word_embeddings": False,
    }
    if name == "qwen3_5_moe":  # As Qwen3.5-35B-A3B is published: experts, and a vision tower.
        vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 32}
        config = tf.Qwen3_5MoeConfig(text_config=sizes | hybrid | experts, vision_config=vision)
        return tf.Qwen3_5MoeForConditionalGeneration(config)
    configs = {
        "qwen2": lambda: tf.Qwen2Config(**dense),
        "qwen3_5": lambda: tf.Qwen3_5TextConfig(**dense, **hybrid),
        "qwen3": lambda: tf.Qwen3Config(**dense, head_dim=16),
        "llama": lambda: tf.LlamaConfig(**dense),
        "mistral_full": lambda: tf.MistralConfig(**dense, sliding_window=None),
        "qwen2_sliding": lambda: tf.Qwen2Config(
            **dense, use_sliding_window=True, sliding_window=16, max_window_layers=1
        ),
        "mistral": lambda: tf.MistralConfig(**dense, sliding_window=16),
        "llama_biased": lambda: tf.LlamaConfig(**dense, attention_bias=True, mlp_bias=True),
        "llama_yarn": lambda: tf.LlamaConfig(**dense, rope_parameters=rope | {"rope_type": "yarn"}),
        "llama_dynamic": lambda: tf.LlamaConfig(
            **dense, rope_parameters=rope | {"rope_type": "dynamic"}
        ),
        "gemma2": lambda: tf.Gemma2Config(**dense, **sliding),
        "gemma3": lambda: tf.Gemma3TextConfig(**dense, **sliding),
        "gpt2": lambda: tf.GPT2Config(**sizes, tie_word_embeddings=False),
        "gpt_neox": lambda: tf.GPTNeoXConfig(**dense),
        "mixtral": lambda: tf.MixtralConfig(**dense, num_local_experts=4),
        "qwen2_moe": lambda: tf.Qwen2MoeConfig(
            **dense, **experts, shared_expert_intermediate_size=16
        ),
        "qwen3_moe": lambda: tf.Qwen3MoeConfig(**dense, **experts),
    }
    return tf.AutoModelForCausalLM.from_config(configs[name]())


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Return the directory of a small random model with a real architecture and tokenizer."""
    root = tmp_path_factory.mktemp("models")

    def build_model(name):
        if not (root / name).exists():
            tokenizer = tf.AutoTokenizer.from_pretrained(SMOLLM)
            torch.manual_seed(0)
            model = build_tiny_model(name, len(tokenizer))
            # Qwen's checkpoints ask for sampling and a penalty, which a teacher must ignore.
            model.generation_config.update(do_sample=True, temperature=0.7, repetition_penalty=5.0)
            model.save_pretrained(root / name)
            tokenizer.save_pretrained(root / name)
        return root / name

    return build_model
