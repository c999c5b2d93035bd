"""The reference backend: padded batches through the model's own forward pass."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, StoppingCriteria, StoppingCriteriaList

from knot.inference.linear import optimize_linear_layers
from knot.inference.protocol import EngineOutput, ScoringPair, StopCondition, TokenIds
from knot.inference.token_scores import gather_log_probs, split_log_probs
from knot.inference.transfer import iter_overlapped, start_download, upload_array
from knot.runtime.hub import batch_by_length, pad_token_ids

# Maps a sequence-to-sequence model and prompts to `encoder_outputs` and `attention_mask`.
EncodeFunction = Callable[[Any, Sequence[Sequence[int]]], dict[str, Any]]


class _ScoringInput(NamedTuple):
    """One batch row. `prefix` is the continuation without its last token."""

    prompt: tuple[int, ...]
    prefix: tuple[int, ...]


class _OutputCollector(StoppingCriteria):
    """Records each row's tokens until the row finishes, which excludes its trailing padding."""

    def __init__(self, row_count: int, stop_condition: StopCondition) -> None:
        self.outputs: list[TokenIds] = [[] for _ in range(row_count)]
        self._is_finished = [False] * row_count
        self._stop_condition = stop_condition

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Any:
        for row, token in enumerate(input_ids[:, -1].tolist()):
            if not self._is_finished[row]:
                self.outputs[row].append(token)
                self._is_finished[row] = self._stop_condition.should_stop(self.outputs[row])
        return torch.tensor(self._is_finished, device=input_ids.device)


def encode_padded(model: Any, prompts: Sequence[Sequence[int]]) -> dict[str, Any]:
    """Run the encoder of `model` on one padded batch, and return the decoder's keyword inputs."""
    input_ids, attention_mask = pad_token_ids(prompts, model.device)
    output = model.get_encoder()(input_ids=input_ids, attention_mask=attention_mask)
    return {"encoder_outputs": (output.last_hidden_state,), "attention_mask": attention_mask}


class PaddedEngine:
    """An `Engine` for any architecture. It shares no prefixes.

    Args:
        model: a causal or sequence-to-sequence model.
        batch_tokens: the token budget of one forward pass, including padding.
        encode_prompts: runs the encoder of a sequence-to-sequence model when scoring.

    Attributes:
        model: this engine's copy of the model, which shares the original's weights.
        decoder_start_ids: the tokens that precede every output of a sequence-to-sequence model.
    """

    def __init__(
        self, model: Any, batch_tokens: int, encode_prompts: EncodeFunction = encode_padded
    ) -> None:
        self.model = optimize_linear_layers(model)
        self.batch_tokens = batch_tokens
        self._encode_prompts = encode_prompts
        self._is_seq2seq: bool = model.config.is_encoder_decoder
        # A new config, because `do_sample=False` alone keeps the checkpoint's repetition penalty.
        defaults = model.generation_config
        self.model.generation_config = GenerationConfig(
            do_sample=False,
            pad_token_id=0,
            bos_token_id=defaults.bos_token_id,
            eos_token_id=defaults.eos_token_id,
            decoder_start_token_id=defaults.decoder_start_token_id,
            forced_bos_token_id=defaults.forced_bos_token_id,
        )
        start_ids = defaults.decoder_start_token_id, defaults.forced_bos_token_id
        self.decoder_start_ids = [token for token in start_ids if token is not None]

    def generate(
        self, prompts: Sequence[TokenIds], stop_condition: StopCondition, group_ids: Sequence[str]
    ) -> Iterator[EngineOutput[TokenIds]]:
        lengths = [len(prompt) + stop_condition.max_new_tokens for prompt in prompts]
        for batch in batch_by_length(lengths, 2 * self.batch_tokens):
            input_ids, attention_mask = pad_token_ids(
                [prompts[i] for i in batch], self.model.device, left=not self._is_seq2seq
            )
            collector = _OutputCollector(len(batch), stop_condition)
            self.model.generate(
                input_ids=input_ids,
                attention_mask=attention_mask,
                max_new_tokens=stop_condition.max_new_tokens,
                stopping_criteria=StoppingCriteriaList([collector]),
            )
            yield EngineOutput(dict(zip(batch, collector.outputs, strict=True)))

    @torch.inference_mode()
    def score_tokens(self, pairs: Sequence[ScoringPair]) -> Iterator[EngineOutput[Tensor]]:
        # Continuations that differ only in their last token, such as option letters, share a row.
        pair_indices: dict[_ScoringInput, list[int]] = {}
        for i, (prompt, continuation) in enumerate(pairs):
            row = _ScoringInput(tuple(prompt), tuple(continuation[:-1]))
            pair_indices.setdefault(row, []).append(i)
        inputs = list(pair_indices)
        lengths = [len(row.prompt) + len(row.prefix) for row in inputs]
        compute_logits = (
            self._compute_seq2seq_logits if self._is_seq2seq else self._compute_causal_logits
        )

        def start_batch(batch: list[int]) -> Callable[[], EngineOutput[Tensor]]:
            rows = [inputs[i] for i in batch]
            logits = compute_logits(rows)
            continuations, logit_rows, offset = {}, [], 0
            for row, row_logits in zip(rows, logits, strict=True):
                for i in pair_indices[row]:
                    continuations[i] = pairs[i][1]
                    logit_rows.append(offset + np.arange(len(pairs[i][1])))
                offset += len(row_logits)
            token_ids = chain.from_iterable(continuations.values())
            wait = start_download(gather_log_probs(logits, np.concatenate(logit_rows), token_ids))
            return lambda: EngineOutput(split_log_probs(wait(), continuations))

        batches = batch_by_length(lengths, self.batch_tokens)
        yield from iter_overlapped(map(start_batch, batches), self.model.device)

    def _compute_causal_logits(self, rows: Sequence[_ScoringInput]) -> list[Tensor]:
        """Return [continuation tokens, vocabulary] logits for each row."""
        # Right padding cannot affect earlier tokens, even in recurrent layers.
        input_ids, attention_mask = pad_token_ids(
            [row.prompt + row.prefix for row in rows], self.model.device
        )
        spans = [range(len(prompt) - 1, len(prompt) + len(prefix)) for prompt, prefix in rows]
        positions = sorted(set().union(*spans))
        logits_to_keep = upload_array(np.array(positions), input_ids.device)
        logits = self.model(
            input_ids, attention_mask=attention_mask, logits_to_keep=logits_to_keep, use_cache=False
        ).logits
        if logits.shape[1] != len(positions):  # Older architectures ignore `logits_to_keep`.
            logits = logits[:, logits_to_keep]
        starts = [positions.index(span.start) for span in spans]
        return [logits[i, starts[i] : starts[i] + len(span)] for i, span in enumerate(spans)]

    def _compute_seq2seq_logits(self, rows: Sequence[_ScoringInput]) -> list[Tensor]:
        """Return [continuation tokens, vocabulary] logits for each row."""
        inputs = self._encode_prompts(self.model, [row.prompt for row in rows])
        decoder_input_ids, _ = pad_token_ids(
            [[*self.decoder_start_ids, *row.prefix] for row in rows], self.model.device
        )
        logits = self.model(**inputs, decoder_input_ids=decoder_input_ids, use_cache=False).logits
        start = len(self.decoder_start_ids) - 1
        return [logits[i, start : start + len(row.prefix) + 1] for i, row in enumerate(rows)]
