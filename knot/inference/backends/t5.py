"""The backend for T5, whose bidirectional encoder cannot share prefixes.

On a CPU the encoder runs on concatenated prompts, without padding or masks. The decoder removes
each sequence from the batch when it finishes.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence
from transformers.activations import NewGELUActivation

from knot.inference.backends.padded import PaddedEngine, encode_padded
from knot.inference.decoding import decode_greedily
from knot.inference.linear import apply_linear, to_linear_layout
from knot.inference.pipeline import run_pipelined
from knot.inference.protocol import EngineOutput, ScoringPair, StopCondition, TokenIds
from knot.runtime.hub import batch_by_length

_ENCODER_BATCH_TOKENS = 512


def _apply_feed_forward(dense: Any, states: Tensor) -> Tensor:
    is_gated = hasattr(dense, "wi_0")
    hidden = apply_linear(dense.wi_0 if is_gated else dense.wi, states)
    if isinstance(dense.act, NewGELUActivation):
        hidden = gelu(hidden, approximate="tanh")  # One kernel, where `dense.act` runs eight.
    else:
        hidden = dense.act(hidden)
    if is_gated:
        hidden.mul_(apply_linear(dense.wi_1, states))
    return apply_linear(dense.wo, hidden)


def _apply_self_attention(
    attention: Any, states: Tensor, lengths: list[int], position_bias: Tensor
) -> Tensor:
    """Attend within each prompt. `states` is the concatenation of prompts of these `lengths`."""
    queries, keys, values = (
        apply_linear(linear, states)
        .contiguous()
        .view(1, len(states), attention.n_heads, -1)
        .transpose(1, 2)
        .split(lengths, 2)
        for linear in (attention.q, attention.k, attention.v)
    )
    outputs = []
    for query, key, value, length in zip(queries, keys, values, lengths, strict=True):
        bias = position_bias[..., :length, :length]
        output = scaled_dot_product_attention(query, key, value, bias, scale=1.0)
        outputs.append(output[0].transpose(0, 1))
    return apply_linear(attention.o, torch.cat(outputs).flatten(1))


def _run_encoder(
    encoder: Any, prompts: Sequence[Sequence[int]], position_bias: Tensor
) -> list[Tensor]:
    """Return the [tokens, d_model] encoder output of each prompt."""
    lengths = [len(prompt) for prompt in prompts]
    token_ids = torch.tensor(list(chain.from_iterable(prompts)))
    states = to_linear_layout(encoder.embed_tokens(token_ids))
    for block in encoder.block:
        attention, feed_forward = block.layer
        normed = attention.layer_norm(states)
        states += _apply_self_attention(attention.SelfAttention, normed, lengths, position_bias)
        states += _apply_feed_forward(feed_forward.DenseReluDense, feed_forward.layer_norm(states))
    return list(encoder.final_layer_norm(states).split(lengths))


def _encode_prompts(model: Any, prompts: Sequence[Sequence[int]]) -> dict[str, Any]:
    """Return the same as `encode_padded`, encoding each distinct prompt once on a CPU."""
    # Padded batches are faster on a GPU, and float16 needs the model's overflow clamping.
    if model.device.type != "cpu" or model.dtype == torch.float16:
        return encode_padded(model, prompts)
    unique_prompts = list(dict.fromkeys(map(tuple, prompts)))
    max_length = max(map(len, unique_prompts))
    first_attention = model.encoder.block[0].layer[0].SelfAttention
    position_bias = first_attention.compute_bias(max_length, max_length).contiguous()
    offsets = dict(zip(unique_prompts, accumulate(map(len, unique_prompts)), strict=True))
    groups = groupby(unique_prompts, lambda prompt: offsets[prompt] // _ENCODER_BATCH_TOKENS)
    outputs = run_pipelined(
        lambda batch, _: _run_encoder(model.encoder, batch, position_bias),
        [list(batch) for _, batch in groups],
        model.device,
    )
    states = dict(zip(unique_prompts, chain.from_iterable(outputs), strict=True))
    padded_states = pad_sequence([states[tuple(prompt)] for prompt in prompts], batch_first=True)
    attention_mask = torch.arange(max_length) < torch.tensor([[len(p)] for p in prompts])
    return {"encoder_outputs": (padded_states,), "attention_mask": attention_mask}


class T5Engine:
    """An `Engine` for T5 models.

    Args:
        model: a `T5ForConditionalGeneration` without adapters or quantization.
        batch_tokens: the token budget of one scoring pass, including padding.
    """

    def __init__(self, model: Any, batch_tokens: int) -> None:
        self._padded_engine = PaddedEngine(model, batch_tokens, _encode_prompts)
        self._model = self._padded_engine.model

    def score_tokens(self, pairs: Sequence[ScoringPair]) -> Iterator[EngineOutput[Tensor]]:
        return self._padded_engine.score_tokens(pairs)

    @torch.inference_mode()
    def generate(
        self, prompts: Sequence[TokenIds], stop_condition: StopCondition, group_ids: Sequence[str]
    ) -> Iterator[EngineOutput[TokenIds]]:
        lengths = [len(prompt) for prompt in prompts]
        for batch in batch_by_length(lengths, 4 * self._padded_engine.batch_tokens):
            yield from self._generate_batch(batch, [prompts[i] for i in batch], stop_condition)

    def _generate_batch(
        self, indices: Sequence[int], prompts: Sequence[TokenIds], stop_condition: StopCondition
    ) -> Iterator[EngineOutput[TokenIds]]:
        inputs = _encode_prompts(self._model, prompts)

        def run_step(token_ids: Tensor, kept_rows: Tensor | None) -> Tensor:
            if kept_rows is not None:
                inputs["cache"].reorder_cache(kept_rows)
                inputs["encoder_outputs"] = (inputs["encoder_outputs"][0][kept_rows],)
                inputs["attention_mask"] = inputs["attention_mask"][kept_rows]
            output = self._model(decoder_input_ids=token_ids, use_cache=True, **inputs)
            inputs["cache"] = output.cache
            logits: Tensor = output.logits[:, -1]
            return logits

        start_ids = [self._padded_engine.decoder_start_ids] * len(prompts)
        logits = run_step(torch.tensor(start_ids, device=self._model.device), None)
        return decode_greedily(indices, logits, run_step, stop_condition)
