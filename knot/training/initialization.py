"""The weights that training starts from: random ones, or those of a stored estimator."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from knot.config import EncoderConfig, ModelConfig
from knot.errors import KnotError
from knot.features.reader import load_reader
from knot.models.heads import HeadFactory
from knot.models.network import Network
from knot.models.serialization import Head, load_network, read_model
from knot.runtime.hub import hash_weights
from knot.runtime.storage import hash_values

_ARCHITECTURE_OPTIONS = (
    *("width", "layers", "head", "factors", "lexical"),
    *("gate", "rank_head", "signals", "rivals", "attention_heads"),
)
_VERSIONED_OPTIONS = ("signals", "rivals", "attention_heads")


@dataclass(frozen=True)
class InitialWeights:
    """Describes the weights that were loaded into a new network.

    Attributes:
        fingerprint: identifies them. None if all weights are random.
        seen: hashes of the questions that the estimator in `model.init` was trained on.
        heads: the heads that it had labels for.
    """

    fingerprint: str | None = None
    seen: frozenset[str] = frozenset()
    heads: frozenset[Head] = frozenset()


def inherit_options(config: ModelConfig, stored: Mapping[str, Any]) -> ModelConfig:
    """Return `config` with the `stored` value of each of those options that has its default."""
    defaults = ModelConfig()
    unset = [name for name in stored if getattr(config, name) == getattr(defaults, name)]
    return config.model_copy(update={name: stored[name] for name in unset})


def inherit_init_options(config: ModelConfig) -> ModelConfig:
    """Take the options whose defaults differ between releases from `model.init`, if it is set."""
    if not config.init:
        return config
    stored = read_model(config.init)[0].model
    return inherit_options(config, {name: getattr(stored, name) for name in _VERSIONED_OPTIONS})


def load_initial_weights(
    network: Network, encoder: EncoderConfig, head: HeadFactory | None
) -> InitialWeights:
    """Load the estimator in `model.init` into `network`, or else only the frozen reader.

    A token head that `model.init` does not supply comes from `model.token_init`.
    """
    config, has_token_weights = network.settings, False
    fingerprint, seen, heads = None, frozenset[str](), frozenset[Head]()
    if config.init:
        metadata, source = load_network(config.init, head)
        _check_same_options("model", metadata.model, config, _ARCHITECTURE_OPTIONS)
        _check_same_options("encoder", metadata.encoder, encoder, ("model", "pooling"))
        network.load_state_dict(source.state_dict(), strict=False)
        fingerprint, seen = hash_weights(source), frozenset(metadata.training["seen"])
        heads, has_token_weights = metadata.trained_heads, source.tokens is not None
    elif network.reader is not None:
        network.reader.load_state_dict(load_reader(config.reader).state_dict())
        fingerprint = hash_weights(network.reader)
    if network.tokens is None:
        heads -= {"tokens"}
    elif config.token_init and not has_token_weights:
        _load_token_head(network, config.token_init)
        fingerprint = hash_values(fingerprint, hash_weights(network.tokens))
    return InitialWeights(fingerprint, seen, heads)


def _load_token_head(network: Network, path: str) -> None:
    """Load all but the projection of a causal encoder, which is specific to that encoder."""
    metadata, weights = read_model(path)
    if "tokens" not in metadata.trained_heads:
        raise KnotError(f"model.token_init: {path} has no trained token head")
    names = [n for n in weights if n.startswith("tokens.") and not n.startswith("tokens.causal.")]
    network.load_state_dict({name: weights[name] for name in names}, strict=False)


def _check_same_options[Config: (ModelConfig, EncoderConfig)](
    section: str, stored: Config, requested: Config, names: tuple[str, ...]
) -> None:
    for name in names:
        if (value := getattr(stored, name)) != getattr(requested, name):
            raise KnotError(f"model.init was trained with {section}.{name}={value}")
