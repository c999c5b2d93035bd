"""A BERT sequence classifier in plain torch. Importing transformers' own takes several seconds."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from knot.inference.encoders.layers import (
    EncoderLayer,
    StoredEmbedding,
    StoredLayerNorm,
    load_linear,
)
from knot.runtime.hub import Checkpoint


class BertOutput(NamedTuple):
    """The fields of transformers' output that the cross-encoder reads."""

    logits: Tensor  # [B, labels]
    hidden_states: list[Tensor]  # [B, T, width], of the embeddings and of each layer


def is_plain_bert(config: Mapping[str, Any]) -> bool:
    """Return whether `BertClassifier` implements the model of the `config.json` in `config`."""
    return (
        config.get("architectures") == ["BertForSequenceClassification"]
        and config.get("hidden_act") == "gelu"
        and config.get("position_embedding_type", "absolute") == "absolute"
        and not config.get("is_decoder")
    )


class BertClassifier(nn.Module):
    """Computes what `BertForSequenceClassification` does in evaluation mode.

    Args:
        checkpoint: one for whose config `is_plain_bert` holds.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.words, self.types, self.positions = (
            StoredEmbedding(checkpoint, f"embeddings.{name}_embeddings")
            for name in ("word", "token_type", "position")
        )
        self.embedding_norm = StoredLayerNorm(checkpoint, "embeddings")
        self.layers: Any = nn.ModuleList(
            EncoderLayer(checkpoint, f"encoder.layer.{index}", ("query", "key", "value"))
            for index in range(checkpoint.config["num_hidden_layers"])
        )
        self.pooler = load_linear(checkpoint, "pooler.dense")
        self.classifier = load_linear(checkpoint, "classifier")

    def forward(
        self, input_ids: Tensor, token_type_ids: Tensor, attention_mask: Tensor, **_: Any
    ) -> BertOutput:
        positions = torch.arange(input_ids.shape[1], device=input_ids.device)
        embeddings = self.words(input_ids) + self.types(token_type_ids) + self.positions(positions)
        all_states = [self.embedding_norm(embeddings)]
        key_mask = attention_mask[:, None, None].bool()
        for layer in self.layers:
            query, key, value = layer.project_heads(all_states[-1]).permute(2, 0, 3, 1, 4)
            attended = scaled_dot_product_attention(query, key, value, key_mask)
            all_states.append(layer(all_states[-1], attended.transpose(1, 2)))
        return BertOutput(self.classifier(self.pooler(all_states[-1][:, 0]).tanh()), all_states)
