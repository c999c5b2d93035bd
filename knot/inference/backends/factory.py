"""Selection of the fastest exact backend for a model."""

from typing import Any

from knot.inference import model_runner
from knot.inference.backends import forking
from knot.inference.backends.padded import PaddedEngine
from knot.inference.backends.t5 import T5Engine
from knot.inference.backends.tree_attention import (
    FLEX_GPU_CONFIG,
    TreeAttentionEngine,
    get_scheduler_config,
)
from knot.inference.kv_cache import compute_max_slots, get_kv_cache_budget
from knot.inference.protocol import Engine
lazy from knot.inference import flex_runner

# These RoPE types scale every position by the total sequence length.
_LENGTH_DEPENDENT_ROPE_TYPES = ("dynamic", "longrope")


def _can_share_prefixes(config: Any) -> bool:
    """Return whether a token's keys and values are independent of the tokens after it."""
    rope_parameters = str(getattr(config, "rope_parameters", ""))
    if any(rope_type in rope_parameters for rope_type in _LENGTH_DEPENDENT_ROPE_TYPES):
        return False
    return not getattr(config, "use_bidirectional_attention", False)


def _create_tree_engine(model: Any, memory_divisor: int, *, use_flex: bool) -> Engine:
    config, max_slots, runner = get_scheduler_config(model), compute_max_slots(model), None
    if use_flex:
        runner = flex_runner.FlexRunner(model)
        if model.device.type == "cuda":  # It needs no memory for masks and gathered keys.
            config, max_slots = FLEX_GPU_CONFIG, 2 * max_slots
    config = config.divide_sizes(memory_divisor)
    return TreeAttentionEngine(model, config, max_slots // memory_divisor, runner)


def create_engine(
    model: Any, batch_tokens: int, attention: str = "sdpa", memory_divisor: int = 1
) -> Engine:
    """Return the fastest engine whose results equal those of the model's own forward pass.

    Args:
        model: a frozen transformers model with a language-modeling head. It is not modified.
        batch_tokens: the token budget of one padded forward pass.
        attention: `flex` selects FlexAttention if the architecture allows it.
        memory_divisor: divides the sizes of the forward passes and of the KV cache.
    """
    batch_tokens = max(1, batch_tokens // memory_divisor)
    config = model.config
    # The tree-attention and T5 backends read `Linear.weight` directly, which would bypass an
    # adapter or a quantizer.
    has_plain_weights = not (
        getattr(config, "quantization_config", None) or hasattr(model, "peft_config")
    )
    if _can_share_prefixes(config):
        use_flex = attention == "flex" and config.model_type in flex_runner.MODEL_TYPES
        if use_flex or (has_plain_weights and config.model_type in model_runner.MODEL_TYPES):
            return _create_tree_engine(model, memory_divisor, use_flex=use_flex)
        if config.model_type in (*model_runner.MODEL_TYPES, *forking.MODEL_TYPES):
            cache_bytes = get_kv_cache_budget(model) // memory_divisor
            return forking.ForkingEngine(model, batch_tokens, cache_bytes)
    if has_plain_weights and config.model_type == "t5":
        return T5Engine(model, batch_tokens)
    return PaddedEngine(model, batch_tokens)
