"""Locate the answer in a reply that also contains the model's reasoning."""

import re
from typing import NamedTuple

from knot.text.patterns import compile_lazily
from knot.text.sentences import Span

_REASONING_NAME = (
    r"(?:\w{1,12}:)?(?:think(?:ing)?|thoughts?|reason(?:ing)?|reflection|scratch(?:_?pad)?|analysis"
    r"|rationale|inner_monologue|(?:thought|thinking)_process|chain_of_thought|tool_call)"
)
_ANSWER_NAME = r"(?:final[_ ]?)?(?:answer|response|solution|output)"
# Alternatives are tried in order, so a tag inside code, or one that is only mentioned, is text.
_TAG = compile_lazily(
    rf"""(?P<text>```(?s:.*?)```|`[^`\n]{{1,200}}`|["']</?\w{{1,20}}>["']
        |(?<=\w\ )</?\w{{1,20}}>\ (?:tags?|tokens?|blocks?|elements?|and\ </\w{{1,20}}>)(?!\w))
    |(?P<open><{_REASONING_NAME}(?:\ \w{{1,20}}=[^<>\n]{{0,100}})?>
        |\[(?-i:THINK|THOUGHT|REASONING)\]
        |◁think▷|<\|(?:begin_of_thought|start_thinking|think(?:ing)?)\|>|<\|channel>(?:thought)?
        |<\|channel\|>(?:analysis|commentary)|<unused94>|<details\ type="reasoning"
        |\A\s*+(?:Here(?:\ is|'s|\ are)\ (?:my|a)\ (?:thought|thinking|reasoning)\ (?:process|steps)
            |Thinking\.\.\.\n|\#\#\ Thinking\n|(?-i:analysis(?=[A-Z])|thought\n)))
    |(?P<close></{_REASONING_NAME}>|\[/(?:THINK|THOUGHT|REASONING)\]|◁/think▷|<channel\|>
        |<\|(?:end_of_thought|end_thinking|/think(?:ing)?)\|>|<unused95>|\.\.\.done\ thinking\.)
    |(?P<answer><{_ANSWER_NAME}>|<\|(?:begin_of_solution|start_response)\|>
        |\[BEGIN\ FINAL\ RESPONSE\]
        |<\|channel\|>final(?:[^\n]{{0,40}}?<\|message\|>)?|(?-i:assistantfinal)
        |Here(?:\ is|'s)\ my\ response:|\#\#\ Final\ Response\n)
    |(?P<end></{_ANSWER_NAME}>|<\|(?:end_of_solution|end_response)\|>|\[END\ FINAL\ RESPONSE\])
    |(?P<control><\|start\|>(?:assistant)?|<\|(?:end|return|im_end|eot_id|endoftext)\|>
        |<end_of_turn>|<turn\|>|</s>\s*+\Z)""",
    re.VERBOSE | re.IGNORECASE,
)
_TAG_HINT = compile_lazily(r"[<\[◁]|Here|hinking|^analysis|^thought|assistantfinal|## Final")
_XML_NAME = compile_lazily(r"<((?:seed:)?[a-z_]+)[ >]")
_FINAL_ANSWER = compile_lazily(
    r"(?im)(?:^[ \t#>]{0,8}|(?<=[.!?] ))\*{0,2}final answer"
    r"(?:\*{0,2}[:\uff1a](?:\*\*(?=\s))?|\*{0,2}[ \r]{0,2}$)"
)
_CONCLUSION = compile_lazily(
    r"(?im)(?:^|(?<=[.!?] ))[*# ]{0,6}(?:(?:so|thus|therefore|hence),? )?"
    r"(?:(?:the )?(?:final |correct )?answer(?: is\b:? *+\S|\*{0,2}:\**+\s*+\S))"
)
_INFERENCE = compile_lazily(
    r"(?im)(?:^|(?<=[.!?] ))[*# ]{0,6}(?:conclusion\*{0,2}(?::|$)|(?:therefore|thus|hence"
    r"|in conclusion)\b|so,? (?=[^.!?\n]{1,200}+[.!]?\W{0,4}\Z))"
)
_ANSWER_LABEL = compile_lazily(r"(?im)(?:^|(?<=[.!?] ))[*# ]{0,6}answer\*{0,2}:\**+\s*+\S")
_QUESTION_LABEL = compile_lazily(r"(?im)^[*#\d. ]{0,8}q(?:uestion)?(?: ?\d{1,3})?\*{0,2}:|\?\**+$")
_FIRST_STEP = compile_lazily(r"(?i)\s*+(?:[^\n]{0,200}:\s++)?[*# ]{0,6}step 1\*{0,2}[:.][*\s]*+")
# A step of a derivation states a fact or examines the prompt; a step of a procedure is an order.
_DERIVATION_STEP = compile_lazily(
    r"""(?:the|we|I|according|calculate|compute|compare|recall|convert|multiply|divide|subtract)\b
    |(?:(?!(?:if|when|once|sure|that)\b)[\w']++\ ){1,3}(?:is|are|was|were|ha[sd]|says|states)\b
    |[^.\n]{0,80}?(?:\ =\ |\b(?:passages?|context|the\ question|each\ option)\b)""",
    re.VERBOSE | re.IGNORECASE,
)
_THOUGHT_START = compile_lazily(
    r"""\s*+[*#\ ]{0,6}(?:
        (?:thought|thinking(?:\ process)?|reasoning|rationale|explanation|analysis)\*{0,2}:
        |step\ 1\*{0,2}:[^.\n]{0,60}?\b(?:passages?|context|the\ question|each\ option)\b
        |(?:(?:ok(?:ay)?|alright|all\ right|hm+|so|well|first|now|right|got\ it)[,.!]{0,3}\ ){0,3}
        (?:let(?:\ me|['\u2019]s|\ us)\ (?:first\ |carefully\ |try\ to\ )?(?:think|see|work|figure
            |read
            |check|look|analy[sz]e|tackle|start|begin|go\ through|parse|reason|solve|find|review
            |compare|calculate|compute|consider|examine|evaluate|determine|break)\b
            |the\ user(?:\ is\ asking|\ asks|\ asked|\ wants|['\u2019]s\ (?:question|query))
            |the\ question\ (?:is\ asking|asks)
            |(?:I|we)\ (?:need|have)\ to\ (?:find|figure|answer|determine|work|check|look|read
            |identify
                |parse|recall|think|respond)\b
            |I(?:\ will|['\u2019]ll|\ should)\ (?:first\ )?(?:read|check|look|analy[sz]e|start
            |go\ through)\b)
        |(?:ok(?:ay)?|alright|hm+),\ (?:so\ (?:I|we|the\ question)|I\ need)\b
        |to\ (?:answer|determine|solve|find)\ [^.\n]{0,80},\ (?:(?:I|we)\ (?:need|must|will|should)
            |let)\b
        |嗯[\uff0c,]|(?:好的|首先)[\uff0c,](?:我(?:现在)?(?:需要|得|要)|用户|让我))""",
    re.VERBOSE | re.IGNORECASE,
)
# These labels start reasoning that only "Final Answer:" or a conclusion ends.
_THOUGHT_LABEL = compile_lazily(r"(?i)\s*+[*# ]{0,6}(?:thought|thinking(?: process)?)\*{0,2}:")


class AnswerRegion(NamedTuple):
    """The parts of a reply that are not reasoning.

    Attributes:
        spans: Character offsets of the parts, in order.
        has_reasoning: Whether reasoning was found.
        is_provisional: Whether the parts start like untagged reasoning, so that text written
            later may replace them.
    """

    spans: list[Span]
    has_reasoning: bool
    is_provisional: bool = False


def find_answer_region(raw: str, *, is_truncated: bool) -> AnswerRegion:
    """Return the parts of the reply `raw` that are not reasoning.

    Args:
        raw: The reply as the model wrote it.
        is_truncated: Whether the reply reached its token limit.
    """
    region = AnswerRegion([(0, len(raw))], False)
    if _TAG_HINT.search(raw):
        region = _remove_tagged_reasoning(raw)
    if not region.spans:
        return region
    (first_start, first_end), (start, end) = region.spans[0], region.spans[-1]
    if label := _find_last_match(_FINAL_ANSWER, raw, start, end):
        has_reasoning = region.has_reasoning or bool(raw[first_start : label.start()].strip())
        return AnswerRegion([(label.end(), end)], has_reasoning)
    if region.has_reasoning:
        return region
    is_thought = bool(_THOUGHT_START.match(raw, first_start, first_end))
    step = _FIRST_STEP.match(raw, first_start, first_end)
    is_working = is_thought or bool(step and _DERIVATION_STEP.match(raw, step.end(), first_end))
    conclusion = _find_answer_label(raw, start, end)
    if is_working or step:
        conclusion = _find_last_match(_CONCLUSION, raw, start, end)
    if is_working and not (conclusion or is_truncated):
        conclusion = _find_inference(raw, start, end)
    if conclusion:
        return AnswerRegion([(conclusion.start(), end)], True)
    if not is_thought:
        return region._replace(is_provisional=bool(step))
    if is_truncated or _THOUGHT_LABEL.match(raw, first_start):
        return AnswerRegion([], True)
    paragraph_start = raw.rfind("\n\n", start, len(raw[:end].rstrip()))
    if paragraph_start > start and "the user" in raw[start:paragraph_start].lower():
        # Text about the user is not addressed to the user; only the last paragraph is.
        return AnswerRegion([(paragraph_start, end)], True, is_provisional=True)
    return region._replace(is_provisional=True)


def _find_answer_label(raw: str, start: int, end: int) -> re.Match[str] | None:
    """Return the only "Answer:" label, if it follows other text that is not a question."""
    labels = list(_ANSWER_LABEL.finditer(raw, start, end))
    if len(labels) != 1 or _QUESTION_LABEL.search(raw, start, labels[0].start()):
        return None
    return labels[0] if re.search(r"[.!]\s", raw[start : labels[0].start()]) else None


def _find_inference(raw: str, start: int, end: int) -> re.Match[str] | None:
    """Return the last "Conclusion:", or a "Therefore" in the last line."""
    match = _find_last_match(_INFERENCE, raw, start, end)
    if match and ("onclusion" in match[0] or "\n" not in raw[match.end() : end].strip()):
        return match
    return None


def _find_last_match(
    pattern: re.Pattern[str], text: str, start: int, end: int
) -> re.Match[str] | None:
    return max(pattern.finditer(text, start, end), key=re.Match.start, default=None)


def _remove_tagged_reasoning(raw: str) -> AnswerRegion:
    """Return the text inside answer tags if there are any, else the text outside reasoning."""
    outside: list[Span] = []
    wrapped: list[Span] = []
    target, start, offset, has_reasoning = outside, 0, 0, False
    unclosed_tags: set[str] = set()
    while tag := _TAG.search(raw, offset):
        offset = tag.end()
        if tag.lastgroup == "text":
            continue
        target.append((start, tag.start()))
        if tag.lastgroup == "open":
            offset, has_reasoning = _find_block_end(raw, tag, unclosed_tags), True
        elif tag.lastgroup == "close":
            # The chat template supplied the opening tag, so all earlier text is reasoning.
            outside, wrapped, has_reasoning = [], [], True
            target = outside
        elif tag.lastgroup != "control":
            target = wrapped if tag.lastgroup == "answer" else outside
        start = offset
    target.append((start, len(raw)))
    outside = [(start, end) for start, end in outside if raw[start:end].strip()]
    if wrapped:
        return AnswerRegion(wrapped, has_reasoning or bool(outside))
    return AnswerRegion(outside, has_reasoning)


def _find_block_end(raw: str, opening: re.Match[str], unclosed_tags: set[str]) -> int:
    """Return the offset at which the reasoning that starts at `opening` ends.

    Args:
        raw: The reply.
        opening: The opening tag.
        unclosed_tags: Closing tags known to be absent from the rest of `raw`; updated in place.
    """
    name = _XML_NAME.match(opening[0])
    if name and (closing_tag := f"</{name[1]}>") not in unclosed_tags:
        if (index := raw.find(closing_tag, opening.end())) >= 0:
            return index + len(closing_tag)
        unclosed_tags.add(closing_tag)
    for tag in _TAG.finditer(raw, opening.end()):
        if tag.lastgroup in ("close", "answer"):
            return tag.end() if tag.lastgroup == "close" else tag.start()
    return len(raw)
