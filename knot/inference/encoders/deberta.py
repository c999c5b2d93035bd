"""A DeBERTa-v3 sequence classifier in plain torch, for the entailment models.

It does less work than transformers' own: relative positions are projected once, attention reads
only the distances that occur in a batch, and the linear layers skip the padding.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, scaled_dot_product_attention

from knot.inference.encoders.layers import (
    EncoderLayer,
    StoredEmbedding,
    StoredLayerNorm,
    load_linear,
)
from knot.runtime.hub import Checkpoint

_REQUIRED_FIELDS = {
    "architectures": ["DebertaV2ForSequenceClassification"],
    "hidden_act": "gelu",
    "pooler_hidden_act": "gelu",
    "relative_attention": True,
    "share_att_key": True,
    "pos_att_type": ["p2c", "c2p"],
    "norm_rel_ebd": "layer_norm",
    "position_buckets": 256,
    "max_relative_positions": -1,
    "position_biased_input": False,
    "type_vocab_size": 0,
}
_UNSUPPORTED_FIELDS = ("conv_kernel_size", "embedding_size")
_PROJECTION_NAMES = ("query_proj", "key_proj", "value_proj")


def is_plain_deberta(config: Mapping[str, Any]) -> bool:
    """Return whether `DebertaClassifier` implements the model of the `config.json` in `config`."""
    has_required = all(config.get(name) == value for name, value in _REQUIRED_FIELDS.items())
    return has_required and not any(map(config.get, _UNSUPPORTED_FIELDS))


def _get_position_rows(length: int, bucket_count: int, max_distance: int) -> Tensor:
    """Return the embedding row of each distance from `1 - length` to `length - 1`.

    A distance of up to `bucket_count / 2` has a row of its own. Larger ones share rows on a
    logarithmic scale.
    """
    distances, exact_limit = torch.arange(1 - length, length), bucket_count // 2
    scale = torch.tensor((max_distance - 1) / exact_limit).log()
    excess = (distances.abs().clamp(min=exact_limit) / exact_limit).log() / scale
    sizes = distances.abs().clamp(max=exact_limit) + (excess * (exact_limit - 1)).ceil().long()
    return (bucket_count + distances.sign() * sizes).clamp(0, 2 * bucket_count - 1)


def _score_distances(vectors: Tensor, table: Tensor) -> Tensor:
    """Return scores [heads, B, T, T], where `[h, b, i, j]` is for the distance `i - j`.

    Args:
        vectors: [heads, B, T, head width].
        table: [2T - 1, heads, head width], for the distances from `T - 1` down to `1 - T`.
    """
    head_count, row_count, length, _ = vectors.shape
    products = (vectors.flatten(1, 2) @ table.permute(1, 2, 0)).contiguous()
    width = 2 * length - 1
    # Row i needs the columns from T - 1 - i on, so each row starts one column further left.
    return products.as_strided(
        (head_count, row_count, length, length),
        (row_count * length * width, length * width, width - 1, 1),
        length - 1,
    )


class DebertaClassifier(nn.Module):
    """Computes the logits of `DebertaV2ForSequenceClassification` in evaluation mode.

    Args:
        checkpoint: one for whose config `is_plain_deberta` holds.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        config = checkpoint.config
        self._bucket_sizes = config["position_buckets"], config["max_position_embeddings"]
        self.words = StoredEmbedding(checkpoint, "embeddings.word_embeddings")
        self.embedding_norm = StoredLayerNorm(checkpoint, "embeddings")
        layers = [
            EncoderLayer(checkpoint, f"encoder.layer.{index}", _PROJECTION_NAMES)
            for index in range(config["num_hidden_layers"])
        ]
        self.layers: Any = nn.ModuleList(layers)
        self.pooler = load_linear(checkpoint, "pooler.dense")
        self.classifier = load_linear(checkpoint, "classifier")
        positions = checkpoint.load_tensor("encoder.rel_embeddings.weight")
        positions = StoredLayerNorm(checkpoint, "encoder")(positions)
        # The queries and keys of the relative positions: [layers, 2, rows, heads, head width].
        tables = [layer.project_heads(positions)[:, :2].transpose(0, 1) for layer in layers]
        self._scale = 1 / math.sqrt(3 * tables[0].shape[-1])
        self.position_tables = nn.Buffer(torch.stack(tables) * self._scale)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """Return logits [B, labels]. Both arguments are [B, T], with padding on the right."""
        row_count, length = input_ids.shape
        rows, columns = attention_mask.nonzero(as_tuple=True)
        # The index of each token among the packed states. Padding repeats the last token.
        packed_indices = attention_mask.flatten().cumsum(0).view(row_count, length) - 1
        position_rows = _get_position_rows(length, *self._bucket_sizes).to(input_ids.device)
        reversed_rows = position_rows.flip(0)
        states = self.embedding_norm(self.words(input_ids[rows, columns]))
        padding_bias = attention_mask[:, None].to(states.dtype).log()
        for layer, (position_queries, position_keys) in zip(
            self.layers, self.position_tables, strict=True
        ):
            heads = layer.project_heads(states).permute(1, 2, 0, 3)
            query, key, value = heads[:, :, packed_indices]
            bias = _score_distances(query, position_keys[reversed_rows]) + padding_bias
            bias += _score_distances(key, position_queries[position_rows]).mT
            attended = scaled_dot_product_attention(query, key, value, bias, scale=self._scale)
            attended = attended.permute(1, 2, 0, 3)
            if layer is self.layers[-1]:  # The pooler reads only the first token of each row.
                states = layer(states[packed_indices[:, 0]], attended[:, 0])
            else:
                states = layer(states, attended[rows, columns])
        logits: Tensor = self.classifier(gelu(self.pooler(states)))
        return logits
