"""AT2 (Cohen-Wang et al. 2025) as a method for likelihood labels. Needs `pip install at2`.

The features, the linear model and the loss are the package's. Its trainer collects labels of its
own, so a plain loop fits the model to the labels that Knot gets.
"""

from functools import cached_property
from types import SimpleNamespace

import numpy as np
import torch
from at2.attribution.features import AttentionFeatureExtractor
from at2.attribution.score_estimators import LinearScoreEstimator
from at2.attribution.trainer import PearsonCorrelationLoss
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from knot.evaluation.drop_table import DropEstimate
from knot.likelihoods import build_span_matrix
from knot.runtime.storage import hash_values
from knot.teachers.prompts import PARAGRAPH, fill_template


class AttentionFeatures:
    """Computes [targets, units, heads] for a table, and stores it in `directory`."""

    def __init__(self, model_name, directory):
        self.model_name, self.directory = model_name, directory
        config = AutoConfig.from_pretrained(model_name)
        self.extractor = AttentionFeatureExtractor(
            config.num_hidden_layers, config.num_attention_heads, config.model_type
        )
        directory.mkdir(parents=True, exist_ok=True)

    @cached_property
    def model(self):
        return AutoModelForCausalLM.from_pretrained(self.model_name, dtype=torch.float32)

    @cached_property
    def tokenizer(self):
        return AutoTokenizer.from_pretrained(self.model_name)

    @torch.no_grad()
    def compute_features(self, table):
        record = table.record
        message = fill_template(PARAGRAPH, record.question, record.texts, record.turns)
        prompt = self.tokenizer.apply_chat_template(
            [{"role": "user", "content": message}], tokenize=False, add_generation_prompt=True
        )
        context, response = (
            self.tokenizer(text, return_offsets_mapping=True) for text in (prompt, record.response)
        )
        ids = torch.tensor([context["input_ids"] + response["input_ids"]])
        states = self.model.model(ids, output_hidden_states=True).hidden_states
        task, start = SimpleNamespace(model=self.model, hidden_states=states), len(context[0])
        weights = self.extractor(task, start, ids.shape[1])[:, :start].numpy()
        lengths = np.array([len(text) for text in record.texts])
        starts = prompt.index("\n".join(record.texts)) + np.cumsum(lengths + 1) - lengths - 1
        units = build_span_matrix(context["offset_mapping"], np.c_[starts, starts + lengths])
        spans = [(0, len(record.response)), *(s[:2] for s in record.statements)]
        targets = build_span_matrix(response["offset_mapping"], spans)
        targets /= targets.sum(0).clip(1)
        return np.einsum("qt,qkh,ku->tuh", targets, weights, units, optimize=True)

    def __call__(self, table):
        path = self.directory / f"{hash_values(self.model_name, table.record.to_json())}.npy"
        if not path.exists():
            np.save(path, self.compute_features(table))
        return torch.from_numpy(np.load(path)).float()


def fit_at2(features, tables, step_count, learning_rate, *, non_negative):
    """Return the method that AT2 learns from the statements of `tables`."""
    row_count = max(len(table.removed) for table in tables)
    tables = [table for table in tables if len(table.removed) == row_count]
    inputs = torch.cat([torch.tensor(t.removed).float() @ features(t)[1:] for t in tables])
    labels = torch.cat([torch.tensor(t.drops.T[1:]).float() for t in tables])
    estimator = LinearScoreEstimator(features.extractor, non_negative=non_negative)
    optimizer = torch.optim.Adam(estimator.parameters(), learning_rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
    for _ in range(step_count):
        optimizer.zero_grad()
        PearsonCorrelationLoss()(estimator(inputs)[..., 0], labels).backward()
        torch.nn.utils.clip_grad_norm_(estimator.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        estimator.project_parameters()

    @torch.no_grad()
    def estimate_tables(tables, min_share=0):
        """Like Knot, predict no drop for a unit below `min_share` of the largest score."""
        for table in tables:
            scores = estimator(features(table))[..., 0].double().numpy()
            is_kept = abs(scores) >= min_share * abs(scores).max(1, keepdims=True)
            yield DropEstimate(scores, table.removed @ (scores * is_kept).T)

    return estimate_tables
