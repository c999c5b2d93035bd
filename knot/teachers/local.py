"""A Hugging Face causal or sequence-to-sequence model as the teacher."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from functools import cache, cached_property, partial
from typing import Any, get_args

from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from knot.config import Attention, LocalTeacherConfig
from knot.errors import KnotError, check_choice
from knot.inference.backends.factory import create_engine
from knot.inference.backends.retrying import RetryingEngine
from knot.inference.protocol import Engine, ScoringPair, StopCondition, TokenIds
from knot.records import Floats, Record
from knot.runtime import hub
from knot.runtime.locks import with_model_lock
from knot.runtime.storage import PathLike
from knot.teachers import prompts
from knot.teachers.answers import LEAD_IN_TOKENS, has_closing_tag, has_complete_first_line
from knot.teachers.base import Teacher
from knot.teachers.prompt_tokenizer import PromptTokenizer
from knot.teachers.protocol import (
    Capabilities,
    Completion,
    LikelihoodLevel,
    NoScoresError,
    RecordRejectedError,
    Request,
    ResultStream,
    ScoredTokens,
    unwrap_results,
)
from knot.text.response_parser import parse_response

_DEFAULTS = LocalTeacherConfig()
# For models with relative positions, such as T5, which have no position limit.
_DEFAULT_WINDOW = 2048
_MAX_UNKNOWN_FRACTION = 0.2


class LocalTeacher(Teacher):
    """Runs a model in this process. Weights are loaded at the first cache miss.

    Args:
        model: Hub id or directory.
        style: `short` keeps the first line of an answer, and `long` all of it.
        prompt: template with `{context}` and `{question}`; the default suits model and style.
        max_new_tokens: token limit of an answer; by default 16 for `short` and 128 for `long`.
        window: maximum tokens in a prompt and its answer; the default is the model's limit.
        revision: Hub branch, tag or commit.
        dtype: `float32`, `bfloat16`, `float16` or `auto`, which is bfloat16 on a GPU, and on a
            CPU that has it natively if the checkpoint is in it.
        device: a torch device; `auto` is the GPU if there is one.
        attention: `sdpa`, or `flex` for FlexAttention; it affects only speed and rounding.
        cache: directory that stores results between runs.
    """

    capabilities = Capabilities(
        is_deterministic=True,
        checks_window_locally=True,
        scores_text=True,
        scores_first_token=True,
        accepts_prompts=True,
    )
    # Threads that share the teacher share its engine and its KV cache.
    try_complete = with_model_lock(Teacher.try_complete)
    _get_results = with_model_lock(Teacher._get_results)

    def __init__(
        self,
        model: PathLike,
        *,
        style: prompts.Style = _DEFAULTS.style,
        prompt: str | None = None,
        max_new_tokens: int | None = None,
        window: int | None = None,
        revision: str | None = None,
        dtype: str = _DEFAULTS.dtype,
        device: str = "auto",
        attention: Attention = _DEFAULTS.attention,
        cache: PathLike | None = None,
    ) -> None:
        self._attention = check_choice("attention", attention, *get_args(Attention))
        self.style = style
        self.max_new_tokens = prompts.resolve_max_new_tokens(style, max_new_tokens)
        self._source = source = hub.PretrainedModel(model, revision, dtype, device)
        if not hub.can_generate(source.config):
            raise KnotError(
                f"{model} cannot write answers; name a causal or sequence-to-sequence model"
            )
        self.has_auto_dtype = (
            dtype == "auto" and source.device.type == "cpu" and source.is_bfloat16_checkpoint
        )
        # Other CPUs emulate bfloat16, which is several times slower than float32.
        if self.has_auto_dtype and hub.has_native_bfloat16():
            source.dtype = "bfloat16"
        self._is_seq2seq: bool = source.config.is_encoder_decoder
        positions = getattr(source.config.get_text_config(), "max_position_embeddings", None)
        if window and positions and window > positions:
            raise KnotError(f"window is {window}, but {model} reads {positions} tokens")
        self.window: int = window or positions or _DEFAULT_WINDOW
        self.chunk = 96 if source.device.type == "cpu" else 512
        self._tokenizer = PromptTokenizer(source.tokenizer, chat=not self._is_seq2seq)
        self._ignores_closed_block = False
        if prompt is None:
            prompt = prompts.get_default_template(style, seq2seq=self._is_seq2seq)
            self.paragraph_template = None if self._is_seq2seq else prompts.PARAGRAPH
        identity = {
            "model": source.name,
            "revision": source.revision,
            "dtype": source.dtype,
            "style": style,
            "max_new_tokens": self.max_new_tokens,
        }
        super().__init__(prompt, identity, cache)

    @with_model_lock
    def set_auto_dtype(self, dtype: str) -> None:
        if self.has_auto_dtype and dtype != self._source.dtype:
            self._source = copy(self._source)  # Copies of this teacher share the original.
            self._source.dtype = dtype
            self._set_identity(self.identity | {"dtype": dtype})
            for name in ("_model", "_engine", "_starts_with_reasoning"):
                vars(self).pop(name, None)

    def render_prompt(self, message: str) -> str:
        return self._tokenizer.render_prompt(message)

    def add_leading_space(self, answer: str) -> str:
        if self._is_seq2seq or self._tokenizer.chat or str(self.template)[-1].isspace():
            return answer
        # SentencePiece tokenizers insert the leading space themselves.
        encode = self._tokenizer.encode_text
        return answer if encode(f" {answer}")[1:] == encode(answer) else f" {answer}"

    def check_window(self, request: Request) -> None:
        unwrap_results(self._tokenize_requests([request]))

    def check_readable(self, record: Record) -> None:
        text = " ".join([record.formatted_question, *record.texts])
        if (fraction := self._tokenizer.compute_unknown_fraction(text)) > _MAX_UNKNOWN_FRACTION:
            raise RecordRejectedError(
                f"is {fraction:.0%} in characters that {self._source.name} has no tokens for; "
                "name a multilingual teacher.model"
            )

    def check_scoring(self) -> None:
        if self._starts_with_reasoning:
            raise NoScoresError(
                f"{self._source.name} starts its replies with reasoning, so the log-probabilities "
                "of its first tokens are not those of an answer; use a model that does not think"
            )

    def check_likelihood_support(self) -> LikelihoodLevel:
        self.check_scoring()
        return "tokens"

    def score(self, requests: Sequence[Request]) -> Floats:
        self.check_scoring()
        return super().score(requests)

    @cached_property
    def _starts_with_reasoning(self) -> bool:
        def probe_model(_: Sequence[Request]) -> ResultStream[float]:
            request = Request("", prompts.REASONING_PROBE, extra_tokens=prompts.PROBE_TOKENS)
            prompt = self._tokenizer.encode_prompt(request.message)
            limit = self._get_token_limit(request, prompt)
            stop_condition = StopCondition(limit, self._has_end_token)
            for output in self._engine.generate([prompt], stop_condition, [""]):
                for ids in output.results.values():
                    parsed = parse_response(self._decode_ids(ids), is_truncated=len(ids) == limit)
                    yield {0: float(parsed.has_reasoning)}

        if not self._tokenizer.has_reasoning_markers:
            return False
        # The result is cached like a score, so that a complete cache loads no weights.
        key = Request("", prompts.REASONING_PROBE, "\0reasoning")
        return bool(self._run_probe(key, probe_model))

    @cached_property
    def _model(self) -> Any:
        auto_class = AutoModelForSeq2SeqLM if self._is_seq2seq else AutoModelForCausalLM
        return self._source.load_model(auto_class)

    @cached_property
    def _engine(self) -> Engine:
        batch_tokens = self._source.batch_tokens
        return RetryingEngine(partial(create_engine, self._model, batch_tokens, self._attention))

    @cached_property
    def _end_token_ids(self) -> set[int]:
        ids = self._model.generation_config.eos_token_id
        return {self._source.tokenizer.eos_token_id, *(ids if isinstance(ids, list) else [ids])}

    def _tokenize_requests(
        self, requests: Sequence[Request]
    ) -> list[ScoringPair | RecordRejectedError]:
        """Return the ids of each prompt and continuation, or an error if they exceed the window."""
        prompt_ids = self._tokenizer.encode_prompts([request.message for request in requests])
        encode_text = cache(self._tokenizer.encode_text)
        results: list[ScoringPair | RecordRejectedError] = []
        for request in requests:
            prompt, answer = prompt_ids[request.message], encode_text(request.continuation or "")
            answer_length = self.max_new_tokens if request.continuation is None else len(answer)
            lengths = len(prompt), answer_length
            if (length := max(lengths) if self._is_seq2seq else sum(lengths)) > self.window:
                problem = f"needs {length:,} tokens, past the window of {self.window:,}"
                results.append(RecordRejectedError(f"{problem} of {self._source.name}"))
            else:
                results.append((prompt, answer))
        return results

    def _get_token_limit(self, request: Request, prompt: TokenIds) -> int:
        """Return the limit of new tokens. A power of two caps it, so that prompts share batches."""
        available = self.window if self._is_seq2seq else self.window - len(prompt)
        limit = min(self.max_new_tokens + request.extra_tokens, 1 << available.bit_length() - 1)
        return max(self.max_new_tokens, limit)

    def _has_end_token(self, ids: TokenIds) -> bool:
        return ids[-1] in self._end_token_ids

    def _decode_ids(self, ids: TokenIds) -> str:
        return self._tokenizer.decode_reply([i for i in ids if i not in self._end_token_ids])

    def _create_completion(self, ids: TokenIds) -> Completion:
        raw, is_truncated = self._decode_ids(ids), not self._has_end_token(ids)
        if is_truncated and self._ignores_closed_block and not has_closing_tag(raw):
            raw = f"<think>{raw}"  # Marks the unfinished reasoning for the parser.
        return Completion(raw, is_truncated)

    def _has_short_answer(self, ids: TokenIds) -> bool:
        if self._has_end_token(ids):
            return True
        # This runs after every token, and decoding is far slower than the lookup.
        has_line_break = any(map(self._tokenizer.has_line_break, ids))
        return has_line_break and has_complete_first_line(self._create_completion(ids).raw)

    def _generate_completions(self, requests: Sequence[Request]) -> ResultStream[Completion]:
        # Some thinking-only models reason even after a closed block, without an opening tag.
        self._ignores_closed_block = (
            bool(self._tokenizer.reasoning_suffix) and self._starts_with_reasoning
        )
        groups: dict[StopCondition, dict[int, TokenIds]] = defaultdict(dict)
        for index, pair in enumerate(self._tokenize_requests(requests)):
            if isinstance(pair, RecordRejectedError):
                yield {index: pair}
                continue
            request, prompt = requests[index], pair[0]
            # A multiple-choice request is retried to find the option after the first line.
            is_short = self.style == "short" and not (request.choices and request.extra_tokens)
            is_finished = self._has_short_answer if is_short else self._has_end_token
            limit = self._get_token_limit(request, prompt)
            is_reasoning_retry = request.extra_tokens > LEAD_IN_TOKENS
            groups[StopCondition(limit, is_finished, is_reasoning_retry)][index] = prompt
        for stop_condition, group in groups.items():
            indices, ids = list(group), list(group.values())
            questions = [requests[index].question for index in indices]
            for results, reused_count in self._engine.generate(ids, stop_condition, questions):
                prompt_lengths = (len(ids[i]) for i in results)
                self._add_usage(prompt_lengths, map(len, results.values()), reused_count)
                yield {indices[i]: self._create_completion(new) for i, new in results.items()}

    def _compute_scores(self, requests: Sequence[Request]) -> ResultStream[float]:
        for results in self._iter_log_probs(requests):
            yield {index: float(log_probs.sum()) for index, log_probs in results.items()}

    def _compute_token_scores(self, requests: Sequence[Request]) -> ResultStream[ScoredTokens]:
        texts = {str(request.continuation) for request in requests}
        offsets = {text: self._tokenizer.compute_offsets(text) for text in texts}
        for results in self._iter_log_probs(requests):
            yield {
                index: ScoredTokens(offsets[str(requests[index].continuation)], log_probs.tolist())
                for index, log_probs in results.items()
            }

    def _iter_log_probs(self, requests: Sequence[Request]) -> Iterator[dict[int, Tensor]]:
        pairs = unwrap_results(self._tokenize_requests(requests))
        for results, reused_count in self._engine.score_tokens(pairs):
            # Continuations that differ only in their last token share one input sequence.
            inputs = {(requests[i].message, *pairs[i][1][:-1]): pairs[i] for i in results}
            lengths = (len(prompt) + len(answer[:-1]) for prompt, answer in inputs.values())
            self._add_usage(lengths, [], reused_count)
            yield results

    def _add_usage(
        self, prompt_lengths: Iterable[int], answer_lengths: Iterable[int], reused_count: int
    ) -> None:
        self.usage.prompt_tokens += sum(prompt_lengths)
        self.usage.answer_tokens += sum(answer_lengths)
        self.usage.reused_tokens += reused_count
