"""A small extractive reader that scores each token of a unit as part of the answer."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from knot.errors import KnotError

WEIGHTS = Path(__file__).resolve().parents[1] / "assets" / "reader.safetensors"
# One `hash_overlap_keys` value per line, for each training question and its SQuAD article.
TRAINING_HASHES = WEIGHTS.with_name("reader_training_hashes.txt")
_INPUT_LAYERS = (4, 5, 6)
_ENCODER_WIDTH = 384
_HIDDEN_WIDTH = 64


def build_reader_input(hidden_states: Sequence[Tensor]) -> Tensor:
    """Concatenate the reader's input layers of the cross-encoder's `hidden_states`."""
    return torch.cat([hidden_states[layer] for layer in _INPUT_LAYERS], -1)


class Reader(nn.Module):
    """Gives each token a logit that is comparable across the units of a question."""

    def __init__(self) -> None:
        super().__init__()
        input_width = _ENCODER_WIDTH * len(_INPUT_LAYERS)
        self.project = nn.Sequential(nn.Dropout(0.1), nn.Linear(input_width, _HIDDEN_WIDTH))
        self.context = nn.Conv1d(_HIDDEN_WIDTH, _HIDDEN_WIDTH, 5, padding=2)
        self.score = nn.Linear(_HIDDEN_WIDTH, 1)

    def forward(self, states: Tensor, unit_mask: Tensor) -> Tensor:
        """Return logits [windows, tokens].

        Args:
            states: [windows, tokens, features], from `build_reader_input`.
            unit_mask: [windows, tokens] bool, True on the unit's tokens.
        """
        hidden = nn.functional.gelu(self.project(states)) * unit_mask[..., None]
        logits: Tensor = self.score(hidden + nn.functional.gelu(self.context(hidden.mT).mT))
        return logits[..., 0]


def load_reader(path: str | None = None) -> Reader:
    """Load a reader from the safetensors file `path`; by default, the bundled weights."""
    reader = Reader()
    try:
        reader.load_state_dict(load_file(Path(path).expanduser() if path else WEIGHTS))
    except OSError, SafetensorError, RuntimeError:
        raise KnotError(f"{path or WEIGHTS} does not contain reader weights") from None
    return reader


def load_reader_training_hashes(reader: Reader | None) -> frozenset[str]:
    """Return the `hash_overlap_keys` values that the test set of a network must exclude.

    Args:
        reader: the network's reader, or None if it has none. Model files do not record what
            their reader was trained on, so every reader is assumed to have seen the training
            questions of the bundled one.
    """
    if reader is None:
        return frozenset()
    return frozenset(TRAINING_HASHES.read_text(encoding="ascii").split())
