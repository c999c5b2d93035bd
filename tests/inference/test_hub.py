import gc
import weakref

import pytest
import torch
import transformers as tf
from conftest import build_tiny_model

from knot.inference.backends.factory import create_engine
from knot.runtime.hub import PretrainedModel, pad_token_ids


@pytest.fixture
def checkpoint(tmp_path):
    build_tiny_model("gpt_neox", 60).bfloat16().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_model_stays_cached_exactly_as_long_as_an_engine_uses_it(checkpoint):
    source = PretrainedModel(checkpoint)
    engine = create_engine(source.load_model(tf.AutoModelForCausalLM), 64)
    gc.collect()
    model = PretrainedModel(checkpoint).load_model(tf.AutoModelForCausalLM)
    assert next(model.parameters()) is next(engine.model.parameters())
    parameter_reference = weakref.ref(next(model.parameters()))
    del model, engine
    gc.collect()
    assert parameter_reference() is None


def test_gpu_weights_are_loaded_with_a_device_map_and_not_moved(checkpoint, monkeypatch):
    """The request is redirected to the CPU. `test_cuda.py` measures host memory with a GPU."""
    device_maps, from_pretrained = [], tf.AutoModelForCausalLM.from_pretrained

    def load_on_cpu(*arguments, device_map, **options):
        device_maps.append(device_map)
        assert options["use_kernels"] is False
        return from_pretrained(*arguments, device_map="cpu", **options)  # Requires accelerate.

    monkeypatch.setattr(tf.AutoModelForCausalLM, "from_pretrained", load_on_cpu)
    monkeypatch.setattr(tf.PreTrainedModel, "to", lambda *_: pytest.fail("moved after loading"))
    source = PretrainedModel(checkpoint, dtype="float32")
    source.device = torch.device("cuda:1")
    assert source.load_model(tf.AutoModelForCausalLM).dtype == torch.float32
    assert device_maps == [torch.device("cuda:1")]


@pytest.mark.parametrize(
    ("left", "expected_ids", "expected_mask"),
    [
        (False, [[0, 7], [5, 0], [0, 0]], [[1, 1], [1, 0], [0, 0]]),
        (True, [[0, 7], [0, 5], [0, 0]], [[1, 1], [0, 1], [0, 0]]),
    ],
)
def test_pad_token_ids_masks_only_the_padding(left, expected_ids, expected_mask):
    input_ids, attention_mask = pad_token_ids([[0, 7], [5], []], torch.device("cpu"), left=left)
    assert (input_ids.tolist(), attention_mask.tolist()) == (expected_ids, expected_mask)
