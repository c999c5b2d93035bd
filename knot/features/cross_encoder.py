"""The frozen cross-encoder. One forward pass over a unit gives all model-based signals."""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer
from torch import Tensor
lazy from transformers import AutoModelForSequenceClassification

from knot.config import EncoderConfig
from knot.features.encoder import Encoder, Pair, Tensors
from knot.features.pair_tokenizer import PairTokenizer, Window
from knot.features.reader import Reader, build_reader_input
from knot.features.response import extract_claim
from knot.inference.encoders.bert import BertClassifier, is_plain_bert
from knot.inference.linear import optimize_linear_layers
from knot.records import Record
from knot.runtime.hub import WEIGHTS_FILE_NAME, hash_weights
from knot.text.tokenization import split_words

# The reader logit of a word that has no token, and of every word when there is no reader.
MIN_WORD_LOGIT = -20.0


@lru_cache(maxsize=1024)
def _find_word_ends(text: str) -> NDArray[np.int_]:
    """Return the end offset of each word. The cache keeps the cost per window constant."""
    return np.cumsum([len(word) for word in split_words(text)])


def get_word_indices(text: str, window: Window) -> Tensor:
    """Return the index in `split_words(text)` of each token of `text` in `window`."""
    ends = _find_word_ends(text)
    indices = np.searchsorted(ends, list(window.offsets.values()), side="right")
    return torch.from_numpy(indices.clip(max=len(ends) - 1))


class CrossEncoder(Encoder):
    """Encodes each unit and then the response, and sets every key of `EncoderOutput`.

    The rows of a text that spans several windows are those of its most relevant window.

    Args:
        reader: computes the `words` output; with None, every word gets `MIN_WORD_LOGIT`.
    """

    _window_overlap = 24

    def __init__(
        self,
        settings: EncoderConfig,
        reader: Reader | None,
        device: str = "auto",
        cache_dir: Path | None = None,
    ) -> None:
        super().__init__(settings, device, cache_dir)
        self.reader = reader and reader.to(self.device).eval().requires_grad_(False)
        self._identity["reader"] = reader and hash_weights(reader)

    @cached_property
    def _bert_tokenizer_path(self) -> Path | None:
        """The tokenizer file of a plain BERT, or None if transformers must load the model."""
        source = self._source
        if is_plain_bert(source.config_fields) and source.find_file(WEIGHTS_FILE_NAME):
            return source.find_file("tokenizer.json")
        return None

    @cached_property
    def _pair_tokenizer(self) -> PairTokenizer:
        if not self._bert_tokenizer_path:
            return super()._pair_tokenizer
        with self._source.convert_load_errors():
            tokenizer = Tokenizer.from_file(str(self._bert_tokenizer_path))
        return PairTokenizer(tokenizer, self.settings.max_length)

    @cached_property
    def _model(self) -> Any:
        source = self._source
        if not self._bert_tokenizer_path:
            return optimize_linear_layers(source.load_model(AutoModelForSequenceClassification))
        return optimize_linear_layers(source.load_plain_model(BertClassifier, "bert."))

    def _get_texts(self, record: Record) -> list[str]:
        claim = extract_claim(record)
        return [*record.texts, claim] if claim else record.texts

    def _get_output_shapes(self, record: Record) -> dict[str, tuple[int, ...]]:
        texts = self._get_texts(record)
        return super()._get_output_shapes(record) | {
            "relevance": (len(texts),),
            "meaning": (len(texts), self.width),
            "words": (sum(len(_find_word_ends(text)) for text in texts),),
        }

    def iter_forward_passes(
        self, pairs: Sequence[Pair]
    ) -> Iterator[tuple[list[Window], Tensor, Any]]:
        """Yield each batch of `pairs` as (windows, mask of the texts' tokens, model output)."""
        for windows, inputs in self._iter_batches(pairs):
            text_mask = torch.zeros(inputs["input_ids"].shape, dtype=torch.bool)
            for row, window in zip(text_mask, windows, strict=True):
                row[list(window.offsets)] = True
            output = self._model(**inputs, output_hidden_states=True)
            yield windows, text_mask.to(self.device), output

    def _encode_pairs(self, pairs: Sequence[Pair]) -> list[Tensors]:
        results = [
            {"words": torch.full([len(_find_word_ends(text))], MIN_WORD_LOGIT)} for _, text in pairs
        ]
        for windows, text_mask, output in self.iter_forward_passes(pairs):
            layers = output.hidden_states
            middle_layer = layers[len(layers) // 2].float()
            state_sums = (text_mask[:, None].float() @ middle_layer)[:, 0].cpu()
            rows = {
                "relevance": output.logits[:, -1].float().cpu(),
                "embeddings": layers[-1][:, 0].float().cpu(),
                "meaning": torch.nn.functional.normalize(state_sums),
            }
            logits = None
            if self.reader:
                logits = self.reader(build_reader_input(layers).float(), text_mask).cpu()
            for index, window in enumerate(windows):
                result = results[window.pair]
                if "relevance" not in result or rows["relevance"][index] > result["relevance"]:
                    result |= {name: values[index : index + 1] for name, values in rows.items()}
                if logits is not None and len(result["words"]):
                    word_indices = get_word_indices(pairs[window.pair][1], window)
                    token_logits = logits[index, list(window.offsets)]
                    result["words"].scatter_reduce_(0, word_indices, token_logits, "amax")
        return results
