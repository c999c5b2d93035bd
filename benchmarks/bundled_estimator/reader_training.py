"""Train the reader: to point at the reference answer among a question's best sentences."""

from collections.abc import Sequence
from random import Random

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from knot.features.cross_encoder import CrossEncoder, get_word_indices
from knot.features.reader import Reader, build_reader_input
from knot.records import Record
from knot.runtime.progress import create_progress_bar
from knot.text.bm25 import argsort_descending, compute_bm25
from knot.text.tokenization import contains_phrase, extract_keywords, split_words

_EPOCHS, _BATCH, _RIVALS = 4, 16, 2

# For each window: token states [tokens, features], and which tokens are the answer's.
ReaderExample = list[tuple[Tensor, Tensor]]


@torch.no_grad()
def encode_reader_example(record: Record, cross: CrossEncoder) -> ReaderExample:
    texts = record.texts
    answer = record.references[0]
    ranked = [texts[i] for i in argsort_descending(compute_bm25(record.question, texts))]
    answer_texts = [text for text in ranked if contains_phrase(text, answer)][:1]
    selected = (
        answer_texts + [text for text in ranked if not contains_phrase(text, answer)][:_RIVALS]
    )
    answer_words, encoded_windows = set(extract_keywords(answer)), []
    for windows, sentences, output in cross.iter_forward_passes(
        [(record.question, t) for t in selected if answer_texts]
    ):
        states = build_reader_input(output.hidden_states)
        for i, window in enumerate(windows):
            text = selected[window.pair]
            marks = [
                window.pair == 0 and not answer_words.isdisjoint(extract_keywords(s))
                for s in split_words(text)
            ]
            answering = torch.tensor(marks)[get_word_indices(text, window)]
            encoded_windows.append((states[i, sentences[i]].half().cpu(), answering))
    return encoded_windows if any(marks.any() for _, marks in encoded_windows) else []


def compute_answer_log_probs(reader: Reader, examples: Sequence[ReaderExample]) -> list[Tensor]:
    """Return, for each example, the log of the share that each of its answer's tokens gets."""
    states, marks = zip(*(window for example in examples for window in example), strict=True)
    token_mask = pad_sequence([torch.ones_like(row) for row in marks], batch_first=True)
    logits = reader(pad_sequence(list(states), batch_first=True).float(), token_mask)[token_mask]
    sizes = [sum(len(row) for _, row in example) for example in examples]
    parts = zip(logits.split(sizes), torch.cat(marks).split(sizes), strict=True)
    return [part.log_softmax(0)[answering] for part, answering in parts]


def train_reader(examples: Sequence[ReaderExample], seed: int) -> Reader:
    torch.manual_seed(seed)
    reader, rng, order = Reader(), Random(seed), [each for each in examples if each]
    steps = _EPOCHS * -(-len(order) // _BATCH)
    optimizer = torch.optim.AdamW(reader.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
    with create_progress_bar("reader", steps, "batch") as bar:
        for _ in range(_EPOCHS):
            rng.shuffle(order)
            for start in range(0, len(order), _BATCH):
                shares = compute_answer_log_probs(reader, order[start : start + _BATCH])
                # The answer as a whole should win, and each of its words should take part.
                losses = [-(share.logsumexp(0) + share.mean()) for share in shares]
                optimizer.zero_grad()
                torch.stack(losses).mean().backward()
                optimizer.step()
                schedule.step()
                bar.update()
    return reader.eval()
