"""An efficient baseline that uses only `transformers`.

It sorts prompts by length, stops and extracts answers as the teacher does, and computes only the
logits that it needs.
"""

import numpy as np
import torch
import transformers as tf

from knot.teachers.answers import LEAD_IN_TOKENS, extract_answer, has_complete_first_line


class TransformersBaseline:
    """Runs the model `model_name` with the prompts, dtype and token limit of `teacher`.

    If `model` is given, it supplies the weights.
    """

    def __init__(self, teacher, model_name, model=None):
        self.teacher = teacher
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.is_seq2seq = tf.AutoConfig.from_pretrained(model_name).is_encoder_decoder
        auto_class = tf.AutoModelForSeq2SeqLM if self.is_seq2seq else tf.AutoModelForCausalLM
        if model is None:
            model = auto_class.from_pretrained(model_name, dtype=teacher.identity["dtype"])
        self.model = model.to(self.device)
        padding_side = "right" if self.is_seq2seq else "left"
        self.tokenizer = tf.AutoTokenizer.from_pretrained(model_name, padding_side=padding_side)

    def iter_batches(self, requests, batch_size):
        """Yield the request indices, padded model inputs and continuation ids of each batch."""
        texts = [self.teacher.render_prompt(request.message) for request in requests]
        prompts = self.tokenizer(texts, add_special_tokens=self.is_seq2seq, verbose=False).input_ids
        continuations = self.tokenizer(
            [request.continuation or "" for request in requests], add_special_tokens=False
        ).input_ids
        order = sorted(range(len(prompts)), key=lambda i: len(prompts[i]) + len(continuations[i]))
        for start in range(0, len(order), batch_size):
            indices = order[start : start + batch_size]
            rows = {"input_ids": [prompts[i] + continuations[i] for i in indices]}
            inputs = self.tokenizer.pad(rows, return_tensors="pt").to(self.device)
            yield indices, inputs, [continuations[i] for i in indices]

    def generate_answers(self, requests, batch_size, extra_tokens=0):
        """Like the teacher, repeat a request once if its reply ends before the answer."""
        token_limit = self.teacher.max_new_tokens + extra_tokens
        replies = self.generate_replies(requests, batch_size, token_limit)
        extractions = [
            extract_answer(raw, is_truncated=is_truncated, style="short", question=request.question)
            for request, (raw, is_truncated) in zip(requests, replies, strict=True)
        ]
        answers = [extraction.text for extraction in extractions]
        unfinished = [i for i, extraction in enumerate(extractions) if extraction.extra_tokens]
        if unfinished and not extra_tokens:
            retries = [requests[i] for i in unfinished]
            retried = self.generate_answers(retries, batch_size, LEAD_IN_TOKENS)
            for i, answer in zip(unfinished, retried, strict=True):
                answers[i] = answer
        return answers

    def generate_replies(self, requests, batch_size, token_limit):
        """Return the text of each reply, and whether it lacks an end token."""
        replies = [None] * len(requests)
        for indices, inputs, _ in self.iter_batches(requests, batch_size):
            start = 1 if self.is_seq2seq else inputs.input_ids.shape[1]

            def has_complete_line(ids, _, start=start, **__):
                texts = self.tokenizer.batch_decode(ids[:, start:], skip_special_tokens=True)
                return torch.tensor(list(map(has_complete_first_line, texts)), device=ids.device)

            output_ids = self.model.generate(
                **inputs,
                max_new_tokens=token_limit,
                do_sample=False,
                repetition_penalty=1.0,
                stopping_criteria=tf.StoppingCriteriaList([has_complete_line]),
            )[:, start:].tolist()
            for i, ids in zip(indices, output_ids, strict=True):
                text = self.tokenizer.decode(ids, skip_special_tokens=True)
                replies[i] = text, self.tokenizer.eos_token_id not in ids
        return replies

    @torch.no_grad()
    def score_requests(self, requests, batch_size):
        """Return each continuation's log-likelihood. The model must be causal."""
        scores = np.zeros(len(requests))
        for indices, inputs, continuations in self.iter_batches(requests, batch_size):
            position_ids = (inputs.attention_mask.cumsum(1) - 1).clamp(min=0)
            logit_count = max(map(len, continuations)) + 1
            output = self.model(
                **inputs, position_ids=position_ids, logits_to_keep=logit_count, use_cache=False
            )
            log_probs = output.logits[:, :-1].float().log_softmax(-1)
            target_ids = inputs.input_ids[:, 1 - logit_count :, None]
            token_log_probs = log_probs.gather(2, target_ids)[..., 0].cpu()
            for i, row, continuation in zip(indices, token_log_probs, continuations, strict=True):
                scores[i] = row[-len(continuation) :].sum()
        return scores
