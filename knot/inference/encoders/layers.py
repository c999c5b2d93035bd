"""The layers that BERT and DeBERTa have in common, in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, layer_norm

from knot.runtime.hub import Checkpoint


def _create_parameter(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def load_linear(checkpoint: Checkpoint, *names: str) -> nn.Linear:
    """Return one layer that computes the concatenated outputs of the stored layers `names`."""
    with torch.random.fork_rng(devices=[]):  # Loading a model must not consume random numbers.
        linear = nn.Linear(1, 1)
    linear.weight, linear.bias = (
        _create_parameter(torch.cat([checkpoint.load_tensor(f"{name}.{kind}") for name in names]))
        for kind in ("weight", "bias")
    )
    linear.out_features, linear.in_features = linear.weight.shape
    return linear


class StoredLayerNorm(nn.Module):
    """The layer normalization `name`.LayerNorm of `checkpoint`."""

    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        super().__init__()
        self.weight, self.bias = (
            _create_parameter(checkpoint.load_tensor(f"{name}.LayerNorm.{kind}"))
            for kind in ("weight", "bias")
        )
        self._epsilon = checkpoint.config["layer_norm_eps"]

    def forward(self, states: Tensor) -> Tensor:
        return layer_norm(states, self.weight.shape, self.weight, self.bias, self._epsilon)


class StoredEmbedding(nn.Module):
    """The embedding table `name` of `checkpoint`.

    Rows are converted after the lookup, so that on a CPU the table stays memory-mapped and only
    the rows in use are read.
    """

    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        super().__init__()
        self.weight = _create_parameter(checkpoint.tensors[f"{name}.weight"].to(checkpoint.device))
        self._dtype = checkpoint.dtype

    def forward(self, ids: Tensor) -> Tensor:
        return self.weight[ids].to(self._dtype)


class EncoderLayer(nn.Module):
    """A post-normalization transformer layer, whose caller computes the attention.

    Args:
        checkpoint: holds the weights.
        name: the prefix of the layer's weights.
        projection_names: the names of its query, key and value projections.
    """

    def __init__(self, checkpoint: Checkpoint, name: str, projection_names: Sequence[str]) -> None:
        super().__init__()
        self._head_count = checkpoint.config["num_attention_heads"]
        self.projection = load_linear(
            checkpoint, *(f"{name}.attention.self.{suffix}" for suffix in projection_names)
        )
        self.attention_output = load_linear(checkpoint, f"{name}.attention.output.dense")
        self.attention_norm = StoredLayerNorm(checkpoint, f"{name}.attention.output")
        self.expansion = load_linear(checkpoint, f"{name}.intermediate.dense")
        self.contraction = load_linear(checkpoint, f"{name}.output.dense")
        self.output_norm = StoredLayerNorm(checkpoint, f"{name}.output")

    def project_heads(self, states: Tensor) -> Tensor:
        """Return the queries, keys and values of `states`: [..., 3, heads, head width]."""
        heads: Tensor = self.projection(states).unflatten(-1, (3, self._head_count, -1))
        return heads

    def forward(self, states: Tensor, attended: Tensor) -> Tensor:
        """Return the layer's output for its input `states` and their attention result.

        Args:
            states: [..., width].
            attended: [..., heads, head width].
        """
        states = self.attention_norm(self.attention_output(attended.flatten(-2)).add_(states))
        output: Tensor = self.output_norm(
            self.contraction(gelu(self.expansion(states))).add_(states)
        )
        return output
