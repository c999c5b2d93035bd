"""Rebuild the bundled estimator. The same command resumes an interrupted run."""

import argparse
import logging
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from bundled_estimator.card import add_support_section, format_model_card
from bundled_estimator.corpus import PARTS, SEED, Corpus
from bundled_estimator.labeling import (
    LIKELIHOOD_PARTS,
    load_answer_change_labels,
    load_likelihood_labels,
)
from bundled_estimator.reader_training import encode_reader_example, train_reader
from bundled_estimator.support_cases import load_support_rows
from safetensors.torch import save_file
from tqdm import tqdm

from knot import EncoderConfig, KnotError, Record, TrainConfig, TrainingResult, train_estimator
from knot.datasets.splits import hash_overlap_keys
from knot.features import reader
from knot.features.cross_encoder import CrossEncoder
from knot.models.serialization import (
    BUNDLED_MODEL_DIRECTORY,
    ModelMetadata,
    Weights,
    read_model,
    save_model,
)

# From random weights, the token head needs more steps than the answer-change head tolerates.
TOKEN_HEAD_OPTIONS = {"token_init": None, "batch_size": 8, "epochs": 24, "patience": 24}


def build_reader(corpus: Corpus, path: Path) -> None:
    cross_encoder = CrossEncoder(EncoderConfig(), None)
    records = tqdm(corpus.get_reader_questions(), "encoding")
    examples = [encode_reader_example(record, cross_encoder) for record in records]
    save_file(train_reader(examples, SEED).state_dict(), path)


def train_heads(
    likelihood_labels: Sequence[Record],
    change_labels: Sequence[Record],
    output: Path,
    reader_path: Path | None,
) -> TrainingResult:
    """Train the token head, and then the answer-change head beside it."""
    config = {"model": TOKEN_HEAD_OPTIONS | {"reader": reader_path}}
    first = train_estimator(likelihood_labels, output_dir=output / "tokens", config=config)
    config = {"model": {"init": first.output_dir, "token_init": None}}
    return train_estimator(change_labels, output_dir=output / "run", config=config)


def write_model(directory: Path, metadata: ModelMetadata, weights: Weights, card: str) -> None:
    shutil.rmtree(directory, ignore_errors=True)
    save_model(directory, metadata, weights)
    (directory / "README.md").write_text(card, encoding="utf-8")


def export_model(result: TrainingResult, card: str, directory: Path) -> None:
    """Write the model and its card, without the paths of the machine that built it."""
    metadata = result.model.metadata
    metadata.training["labels"]["path"] = "labels.jsonl"
    metadata.training["config"]["model"]["init"] = None
    model = metadata.model.model_copy(update={"init": None})
    weights = result.model.network.state_dict()
    write_model(directory, metadata.model_copy(update={"model": model}), weights, card)


def add_support_head(data: Path, source: Path, output: Path, directory: Path) -> None:
    """Write to `directory` the model at `source` with a new support head, and its card."""
    rows = load_support_rows(data)
    config = {"model": {"init": source, "support_init": None}}
    result = train_estimator(rows, output_dir=output / "support", config=config)
    (metadata, weights), fitted = read_model(source), result.model
    metadata.training["seen"] = fitted.metadata.training["seen"]
    metadata.training["heads"] = sorted(fitted.trained_heads)
    weights |= fitted.network.support.state_dict(prefix="support.")
    card = add_support_section((source / "README.md").read_text(encoding="utf-8"), rows)
    write_model(directory, metadata, weights, card)


def install_reader(corpus: Corpus, reader_path: Path) -> None:
    shutil.copy(reader_path, reader.WEIGHTS)
    # Existing checkpoints contain the previous reader, so its hashes stay.
    hashes = set(reader.TRAINING_HASHES.read_text().split())
    hashes.update(*map(hash_overlap_keys, corpus.get_reader_questions()))
    reader.TRAINING_HASHES.write_text("\n".join(sorted(hashes)) + "\n")


def build_base_estimator(data: Path, output: Path, *, new_reader: bool, install: bool) -> Path:
    """Train all but the support head, and return the model's directory."""
    corpus, parts = Corpus(data, TrainConfig().cache), output / "parts"
    likelihood_labels = {p: load_likelihood_labels(corpus, p, parts) for p in LIKELIHOOD_PARTS}
    change_labels = corpus.ready + [*load_answer_change_labels(corpus, n, parts) for n in PARTS]
    reader_path = output / "reader.safetensors" if new_reader else None
    if reader_path and not reader_path.exists():
        build_reader(corpus, reader_path)
    records = [*labels for labels in likelihood_labels.values()]
    result = train_heads(records, change_labels, output, reader_path)
    card = format_model_card(result, likelihood_labels, change_labels, corpus)
    export_model(result, card, output / "base")
    if install and reader_path:
        install_reader(corpus, reader_path)
    return output / "base"


def build_estimator(
    data: Path, output: Path, *, new_reader: bool, only_support: bool, install: bool
) -> None:
    source = BUNDLED_MODEL_DIRECTORY
    if not only_support:
        source = build_base_estimator(data, output, new_reader=new_reader, install=install)
    add_support_head(data, source, output, output / "model")
    if install:
        shutil.copytree(output / "model", BUNDLED_MODEL_DIRECTORY, dirs_exist_ok=True)
    print(BUNDLED_MODEL_DIRECTORY if install else output / "model")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA", help="as described in docs/results.md")
    parser.add_argument("--output", type=Path, default=Path("runs/bundle"))
    parser.add_argument("--reader", action="store_true", help="train a new extractive reader too")
    parser.add_argument("--support", action="store_true", help="refit only the support head")
    parser.add_argument("--install", action="store_true", help="replace the package's own copy")
    options = parser.parse_args(arguments)
    try:
        build_estimator(
            options.data,
            options.output,
            new_reader=options.reader,
            only_support=options.support,
            install=options.install,
        )
    except KnotError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("knot").setLevel(logging.INFO)
    main()
