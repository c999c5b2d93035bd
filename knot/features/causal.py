"""A frozen causal encoder, which reads the units, the question and the response in one pass."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
lazy from transformers import AutoModelForCausalLM

from knot.features.claim_words import find_claim_words
from knot.features.encoder import Encoder, Tensors
from knot.inference.linear import optimize_linear_layers
from knot.records import Record
from knot.runtime.hub import can_generate
from knot.runtime.locks import with_model_lock
from knot.runtime.storage import hash_values
from knot.teachers import prompts
from knot.teachers.prompt_tokenizer import PromptTokenizer
from knot.text.tokenization import locate_words

_MAX_WINDOW = 8192
_PREFILL_TOKENS = 512
# The attention weights of all layers are in memory for this many queries at a time.
_QUERY_TOKENS = 64
_PLACEHOLDER = "\0"


def count_attention_heads(config: Any) -> int:
    """Return the number of softmax attention heads in all layers; 0 unless `config` is causal."""
    if config.is_encoder_decoder or not can_generate(config):
        return 0
    config = config.get_text_config()
    layer_types = getattr(config, "layer_types", None) or ["attention"] * config.num_hidden_layers
    layer_count = sum("attention" in name and "linear" not in name for name in layer_types)
    return layer_count * getattr(config, "num_attention_heads", 0)


class CausalEncoder(Encoder):
    """Sets `embeddings`, `prompt_attention`, `attention` and `log_probs` of `EncoderOutput`.

    The prompt is that of a local teacher. Units that exceed the window are read in consecutive
    parts, each with the question and the response, and so is a very long response.
    """

    @cached_property
    def _model(self) -> Any:
        model = optimize_linear_layers(self._source.load_model(AutoModelForCausalLM))
        model.set_attn_implementation("eager")  # The fused kernels return no weights.
        return model

    @cached_property
    def _tokenizer(self) -> PromptTokenizer:
        return PromptTokenizer(self._source.tokenizer, chat=True)

    @cached_property
    def _window(self) -> int:
        config = self.config.get_text_config()
        return min(_MAX_WINDOW, getattr(config, "max_position_embeddings", _MAX_WINDOW))

    def _get_output_shapes(self, record: Record) -> dict[str, tuple[int, ...]]:
        unit_count, word_count = len(record.texts), len(find_claim_words(record).spans)
        head_count = count_attention_heads(self.config)
        return {
            "embeddings": (unit_count, self.width),
            "prompt_attention": (unit_count, head_count),
            "attention": (word_count, unit_count, head_count),
            "log_probs": (word_count, 2),
        }

    def _compute_cache_key(self, record: Record) -> str:
        question, claim = record.formatted_question, find_claim_words(record).text
        return hash_values("causal", question, record.turns, record.texts, claim)

    @with_model_lock
    @torch.no_grad()
    def _compute_outputs(self, records: Sequence[Record]) -> list[Tensors]:
        return [self._encode_record(record) for record in records]

    def _tokenize_prompt(self, record: Record) -> tuple[list[int], list[int]]:
        """Return the ids before and after the units, each cut to an eighth of the window."""
        marker = _PLACEHOLDER * 2
        question = record.formatted_question.replace(_PLACEHOLDER, "")
        turns = [(role, text.replace(_PLACEHOLDER, "")) for role, text in record.turns]
        message = prompts.fill_template(prompts.PARAGRAPH, question, [marker], turns)
        before, after = message.split(marker)
        head, tail = self._tokenizer.render_prompt(marker).split(marker)
        limit, encode_text = self._window // 8, self._tokenizer.encode_text
        start_ids = [] if self._tokenizer.chat else self._tokenizer.encode_prompt("")
        return (
            start_ids + encode_text(before, head)[-limit:],
            encode_text(after, tail=tail)[-limit:],
        )

    def _tokenize_claim(self, claim: str) -> tuple[list[int], Tensor]:
        """Return the ids of `claim`, and for each the index of the last word that it reaches."""
        encoding = self._source.tokenizer(
            claim,
            add_special_tokens=False,
            split_special_tokens=True,
            return_offsets_mapping=True,
            verbose=False,
        )
        starts = [word.start for word in locate_words(claim)]
        indices = np.searchsorted(starts, [end for _, end in encoding["offset_mapping"]]) - 1
        ids = encoding["input_ids"] if starts else []
        return ids, torch.from_numpy(indices.clip(min=0)[: len(ids)])

    def _prefill_cache(self, ids: list[int]) -> tuple[Tensor, Any]:
        """Return the last layer's states of `ids`, and the model's cache."""
        states, cache = [], None
        for chunk in torch.tensor([ids], device=self.device).split(_PREFILL_TOKENS, 1):
            output = self._model.base_model(chunk, cache=cache, use_cache=True)
            states.append(output.last_hidden_state[0].float().cpu())
            cache = output.cache
        return torch.cat(states), cache

    def _iter_queries(
        self, cache: Any, ids: list[int], key_units: Tensor, unit_count: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield chunks of the log-probability of `ids[1:]`, and of the attention that predicts it.

        Args:
            cache: holds the tokens before `ids`.
            ids: the last token of the prompt, and then the tokens to score.
            key_units: the unit of each cached token, or `unit_count` for the prompt's own.
            unit_count: the number of units. The attention is [tokens, unit_count, heads].
        """
        tokens = torch.tensor(ids, device=self.device)
        chunks = zip(tokens[:-1].split(_QUERY_TOKENS), tokens[1:].split(_QUERY_TOKENS), strict=True)
        for inputs, targets in chunks:
            output = self._model(inputs[None], cache=cache, output_attentions=True)
            key_units = torch.cat([key_units, torch.full([len(inputs)], unit_count)])
            layers = [
                # The keys of a sliding-window layer are the last ones.
                torch.zeros(*weights.shape[1:3], unit_count + 1, device=self.device).index_add_(
                    2, key_units[-weights.shape[3] :].to(self.device), weights[0].float()
                )
                for weights in output.attentions
                if weights is not None
            ]
            log_probs = output.logits[0].float().log_softmax(-1).gather(1, targets[:, None])
            yield log_probs[:, 0].cpu(), torch.cat(layers)[..., :-1].permute(1, 2, 0).cpu()

    def _encode_record(self, record: Record) -> Tensors:
        shapes = self._get_output_shapes(record)
        outputs = {name: torch.zeros(shape) for name, shape in shapes.items()}
        unit_count = len(record.texts)
        head, tail = self._tokenize_prompt(record)
        claim_ids, word_indices = self._tokenize_claim(find_claim_words(record).text)
        lines = [*(f"{text}\n" for text in record.texts[:-1]), record.texts[-1]]
        unit_ids = [self._tokenizer.encode_text(line) for line in lines]
        unit_lengths = torch.tensor([len(ids) for ids in unit_ids])
        tokens = torch.stack(
            [
                torch.tensor([token for ids in unit_ids for token in ids], dtype=torch.long),
                torch.arange(unit_count).repeat_interleave(unit_lengths),
            ]
        )
        claim_limit = self._window // 4
        contexts = tokens.split(self._window - claim_limit - len(head) - len(tail), 1)
        for start in range(0, max(1, len(claim_ids)), claim_limit):
            part = slice(start, start + claim_limit)
            words, log_probs = word_indices[part], []
            for context_ids, units in (tokens[:, :0], *contexts):
                states, cache = self._prefill_cache(head + context_ids.tolist() + tail[:-1])
                key_units = torch.nn.functional.pad(
                    units, (len(head), len(tail) - 1), value=unit_count
                )
                ids = tail[-1:] + (claim_ids[part] or tail[-1:])
                chunks = self._iter_queries(cache, ids, key_units, unit_count)
                values, attention = map(torch.cat, zip(*chunks, strict=True))
                log_probs.append(values[: len(words)])
                outputs["attention"].index_add_(0, words, attention[: len(words)])
                if start == 0:
                    outputs["prompt_attention"] += attention[0]
                    outputs["embeddings"].index_add_(0, units, states[key_units < unit_count])
            without_units, *with_units = log_probs
            values = torch.stack([torch.stack(with_units).amax(0), without_units], 1)
            outputs["log_probs"].index_add_(0, words, values)
        token_counts = word_indices.bincount(minlength=len(outputs["attention"])).clamp(min=1)
        outputs["attention"] /= token_counts[:, None, None]
        outputs["embeddings"] /= unit_lengths.clamp(min=1)[:, None]
        return outputs
