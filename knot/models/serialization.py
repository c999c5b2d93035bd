"""Model directories and checkpoints. Reading one never runs code that it names."""

import zipfile
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save
from torch import Tensor
from xxhash import xxh3_128_hexdigest

from knot.config import BaseConfig, EncoderConfig, ModelConfig, validate_config
from knot.errors import KnotError, check_format_version, summarize_error
from knot.models.heads import HeadFactory
from knot.models.network import Network
from knot.runtime.storage import PathLike, read_json, write_atomically, write_bytes, write_json

MODEL_FORMAT = 2
BUNDLED_MODEL_DIRECTORY = Path(__file__).resolve().parents[1] / "assets" / "model"
# In a stored model, an absent option is a disabled part and not today's default.
_ABSENT_OPTIONS: dict[str, Any] = {
    "signals": [],
    "cross_encoder": None,
    "shortlist": None,
    "embedding_weight": 1,
    "feature_dropout": 0,
    "rivals": False,
    "anneal": False,
    "tokens": False,
    "attention_heads": 0,
}

_CHECKSUM_KEY = "xxh3_128"

Weights = dict[str, Tensor]
Head = Literal["answer_change", "tokens", "support"]
_V1_HEADS: list[Head] = ["answer_change"]


class LabelsReference(TypedDict):
    """Where the labels were written, and a fingerprint of their train and dev rows."""

    path: str | None
    contents: str


class TrainingMetadata(TypedDict):
    """How a model was trained.

    `seen` has hashes of its train and dev questions. `heads` names the heads that had labels; in
    format version 1 it is absent, and only the answer-change head exists.
    """

    config: dict[str, Any]
    teacher: dict[str, Any] | None
    labels: LabelsReference
    seen: list[str]
    heads: NotRequired[list[Head]]


class ModelMetadata(BaseConfig):
    """Everything but the weights that is needed to rebuild an estimator."""

    format_version: int = MODEL_FORMAT
    encoder: EncoderConfig
    encoder_width: int
    model: ModelConfig
    training: TrainingMetadata

    @property
    def trained_heads(self) -> frozenset[Head]:
        """The heads that were trained on labels, for this model or for its `model.init`."""
        return frozenset(self.training.get("heads", _V1_HEADS))


def save_model(directory: Path, metadata: ModelMetadata, weights: Weights) -> None:
    content = save(weights, {_CHECKSUM_KEY: xxh3_128_hexdigest(save(weights))})
    with write_atomically(directory) as temporary_directory:
        write_json(temporary_directory / "config.json", metadata.model_dump())
        write_bytes(temporary_directory / "model.safetensors", content)


def resolve_model_path(path: PathLike) -> Path:
    """Return the model directory or `.ckpt` file of `path`.

    Args:
        path: a run directory, a model directory, a `.ckpt` file, or the word `bundled`.
    """
    path = BUNDLED_MODEL_DIRECTORY if path == "bundled" else Path(path).expanduser()
    if not path.exists():
        raise KnotError(f"no run directory, model directory or checkpoint at {path}")
    if path.is_file() or (path / "model.safetensors").exists():
        return path
    for candidate in (path / "model", path / "checkpoints" / "best.ckpt"):
        if candidate.exists():
            return candidate
    raise KnotError(f"{path} holds no Knot model")


def _read_weights(path: Path) -> Weights:
    weights = load_file(path)
    with safe_open(path, "pt") as file:
        checksum = (file.metadata() or {}).get(_CHECKSUM_KEY)  # Optional in this format.
    if checksum and checksum != xxh3_128_hexdigest(save(weights)):
        raise ValueError("checksum mismatch")
    return weights


def _read_checkpoint(path: Path) -> tuple[Any, Weights]:
    with zipfile.ZipFile(path) as archive:  # `torch.load` does not verify the checksums.
        if member := archive.testzip():
            raise zipfile.BadZipFile(member)
    checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    weights = {
        name.removeprefix("network."): weight
        for name, weight in checkpoint["state_dict"].items()
        if name.startswith("network.")
    }
    return checkpoint["knot"], weights


def parse_metadata(fields: dict[str, Any]) -> ModelMetadata:
    """Validate the contents of a `config.json`, or the `knot` entry of a checkpoint."""
    if isinstance(fields.get("model"), dict):
        fields = fields | {"model": _ABSENT_OPTIONS | fields["model"]}
    return validate_config(ModelMetadata, fields)


def read_model(path: PathLike) -> tuple[ModelMetadata, Weights]:
    path = resolve_model_path(path)
    try:
        if path.is_dir():
            fields, weights = (
                read_json(path / "config.json"),
                _read_weights(path / "model.safetensors"),
            )
        else:
            fields, weights = _read_checkpoint(path)
        version = fields["format_version"]
    except Exception as error:
        raise KnotError(f"{path} is damaged or not a Knot model ({type(error).__name__})") from None
    check_format_version(version, MODEL_FORMAT, path)
    if any(weight.isnan().any() for weight in weights.values()):
        raise KnotError(f"{path} is damaged: its weights contain NaN")
    try:
        return parse_metadata(fields), weights
    except KnotError as error:
        raise KnotError(f"{path} is damaged: {summarize_error(error)}") from None


def load_network(path: PathLike, head: HeadFactory | None = None) -> tuple[ModelMetadata, Network]:
    """Rebuild a stored network.

    Args:
        head: the class of the head, if the model was trained with a custom one.
    """
    metadata, weights = read_model(path)
    network = Network(metadata.model, metadata.encoder_width, head)
    try:
        network.load_state_dict(weights)
    except RuntimeError:
        problem = "has other weights than the given head" if head else "is damaged"
        raise KnotError(f"{path} {problem}: its weights do not fit its config") from None
    return metadata, network
