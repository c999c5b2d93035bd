"""Recognize sentences that are about the conversation and assert no content of their own."""

import re

from knot.text.patterns import compile_lazily

_FUNCTION_WORDS = compile_lazily(
    r"""an?|the|this|that|these|those|it|its|i|me|my|we|us|our|you|your|yours|s|m|d|ll|ve|re|t|am|is
    |are|was|were|be|been|ha(?:ve|s|d|ving)|do|does|did|don|can|could|will|would|should|may|might
    |shall|to|of|in|on|at|for|from|with|about|into|through|over|across|by|as|up|out|down|back|off
    |and|or|but|so|if|when(?:ever)?|what(?:ever)?|which|how|where|whether|there|here|any\w*|some\w*
    |every\w*|all|each|both|other|another|else|more|much|very|really|just|also|too|again|always|now
    |then|first|further|few|several|couple|bit|little|lot|one|them|along|around|below|above|please
    |after|before|while|unless|course|right|away|well|per|upon|than|only|even|still|next""",
    re.VERBOSE,
)
# Words for the assistant's work, which are conversational if the assistant is their subject.
_TASK_WORDS = compile_lazily(
    r"""(?:search|look|read|review|check|scan|scann|skimm|examin|analy[sz]|consult|brows|comb|dig
    |digg|div|research|investigat|explor|study|studi|retriev|pull|gather|compil|summari[sz]|explain
    |elaborat|expand|clarify|clarifi|walk|break|outlin|answer|help|assist|track|hunt|locat
    |go|cover|discuss|rephras
    |doubl|verify|verifi|translat|draft|sort)(?:e|es|s|ed|ing)?|went|gone|dug""",
    re.VERBOSE,
)
# Words that address the user, which are conversational whatever the subject is.
_SOCIAL_WORDS = compile_lazily(
    r"""thanks?|glad(?:ly)?|happy|pleasure|delighted|hop(?:e|ing|efully)|news|luck
    |questions?|welcome|asking|asked|sorry|apolog\w+|appreciate\w*|worries|cheers|hello|hi|hey|greetings|me
    |curious|enjoy|shout|holler|helpful|anytime|query|patience|wish(?:ing|es)?|answers?
    |luckily|fortunately|soon|findings|rundown|recap|gist""",
    re.VERBOSE,
)
_NEUTRAL_WORDS = compile_lazily(
    r"""(?:passage|document|doc|source|context|excerpt|snippet|text|article|material|result|record
    |file|note|detail|topic|point|part|thing|step|example|explanation|moment|second|minute|day|time
    |word|concern|thought|section|resource|reference|response|clarification|follow|need|want|like
    |know|let|make|clear|ask|tell|give|get|come|take|say|feel|reach|sound|work|see|seem|provide|send
    |share|find|keep|turn|show|offer|mention|love|drop|sum|wonder|prefer|ping)(?:s|e?d|ing)?
    |information|info|documentation|knowledge|base|database|assistance|guidance|found|gave|given|got
    |sent|took|came|made|said|put|together|able|ready|available|relevant|useful|good|great|excellent
    |nice|wonderful|best|fair|interesting|quick(?:ly)?|brief(?:ly)?|short|careful(?:ly)?
    |close(?:ly)?|thorough(?:ly)?|deep(?:er)?|depth|additional|specific\w*|attached|supplied|uploaded|following
    |request|summary|overview|breakdown|version
    |message|touch|run|ran|lookup|finished|full|quote|writing|morning|afternoon|evening
    |ah|oh|no|problem|luckily|fortunately|common|fun|directly|sharing
    |sure|sense|today|certainly|absolutely|definitely|exactly|unclear|confusion|wait(?:ing)?
    |understand|care|rest|key|main|ok|okay|alright|perfect|easy|simple
    |straightforward|enough|based""",
    re.VERBOSE,
)
_PASSAGE_COUNT = compile_lazily(
    r"(?i)\b(?:\d{1,3}|two|three|four|five|six|seven|eight|nine|ten)(?= (?:\w+ )?"
    r"(?:passage|document|source|excerpt|snippet|article|result)s?\b)"
)
_PERMISSION = compile_lazily(r"(?i)\b(?:feel free|do(?:n't| not) hesitate)(?= to\b)")
# A number, a name, a quotation, code, a polar answer or a negation.
_CONTENT = compile_lazily(
    r"[\d\"“`/@=]|(?<=[^.!] )(?!I\b)[A-Z]|(?i:\b(?:yes|not|never|cannot|no(?! worries| problem))\b"
    r"|n't\b)"
)
_ASSISTANT_SUBJECT = compile_lazily(
    r"(?:\w+[,!] )?(?:i(?: think i)?|let me|let's|allow me"
    r"|(?:always |more than )?(?:happy|glad) to)\b"
)
_USER_CONDITION = compile_lazily(r"(?i)(?:if|should|whenever) (?:you|there|any\w*)\b[^,]*+, ")
# Courtesies and requests for a reply, which may name their occasion.
_COURTESY = compile_lazily(
    r"""(?:(?:thanks|thank\ you)(?:\ \w+){0,2}\ for|(?:apologies|sorry)\ for|(?:good|best\ of)\ luck
    |enjoy\ (?:your|the\ rest)|have\ an?\ \w+\ (?:day|week|weekend|evening|trip|one)|hope(?:fully)?
    \ (?:you|that|this|it)|(?:please\ |just\ )?(?:let\ (?:me|us)\ know|(?:tell|ask|give|keep)\ me)
    |we(?:'re|\ are)\ (?:always\ )?(?:here|happy|glad)\ to\ help|you(?:'re\ in\ luck|'ve\ come\ to)
    |(?:one|just\ a)\ (?:moment|second)(?=,\ please)|it\ was\ a\ pleasure
    |(?:happy|glad)\ to|stay\ safe|talk\ soon|bear\ with\ me)\b""",
    re.VERBOSE,
)
# This phrase leaves room for one word outside the vocabularies, as in "A classic question!".
_REMARK = compile_lazily(r"\ban? \w+ question[.!]$")
_CLAIM_SUBJECT = compile_lazily(r"(?:you|it|they)\b(?!'re (?:very )?welcome)")
_OFFER = compile_lazily(
    r"\b(?:i|me|like|want|need|help\w*|else|sense|more|answer|clear|questions?"
    r"|looking for|sound)\b"
)
_CLAUSE_BOUNDARY = compile_lazily(
    r"[,:;\u2013\u2014]| - |\b(?:and|but|that|which|because|so|by|f[io]u?nd|see|confirm|say|tell)\b"
)
_CONDITIONAL_OFFER = compile_lazily(
    r" (?:can|could) .* if (?:you|that|it|needed|useful|helpful)\b.*"
)
_ADVICE = compile_lazily(r"(?:'d| would) (?!be\b|love\b|like\b|gladly\b)")
_SELF_REFERENCE = compile_lazily(
    r"(?:that|this)\b.*\b(?:cover|help|clear|sum|all)|(?:\w+, )?here\b"
    r"|(?:just|please)(?: to)? (?:ask|say|follow"
    r"|reach|get in)|ask (?:away|if)|(?:search|look|check)ing\b|.* on request"
)
_WORD = compile_lazily(r"[^\W_]++")
_MAX_SENTENCE_LENGTH = 200
_MAX_TOPIC_WORD_COUNT = 3


def is_conversational(sentence: str) -> bool:
    """Return whether `sentence` only describes the assistant's work or addresses the user.

    Args:
        sentence: One sentence without markup.
    """
    if len(sentence) > _MAX_SENTENCE_LENGTH:
        return False
    sentence = _PASSAGE_COUNT.sub("some", sentence.replace("\u2019", "'"))
    sentence = _PERMISSION.sub("please", sentence)
    if condition := _USER_CONDITION.match(sentence):
        # The condition of an offer may name any topic.
        sentence = sentence[condition.end() :]
    if _CONTENT.search(sentence):
        return False
    text = sentence.lower()
    words = _WORD.findall(text)
    topic_word_count = _count_content_words(text)
    if text.endswith("?"):
        return bool(_OFFER.search(text)) and topic_word_count <= 2 * _MAX_TOPIC_WORD_COUNT
    if courtesy := _COURTESY.match(text):
        return _has_only_topic(text[courtesy.end() :])
    is_social = any(map(_SOCIAL_WORDS.fullmatch, words))
    if subject := _ASSISTANT_SUBJECT.match(text):
        return _is_about_task(text[subject.end() :]) or (len(words) > 2 and not topic_word_count)
    if topic_word_count > bool(_REMARK.search(text)) or _CLAIM_SUBJECT.match(text):
        return False
    is_exclamation = text.endswith("!") and not all(map(_FUNCTION_WORDS.fullmatch, words))
    is_addressed = is_social or "i" in words or bool(_SELF_REFERENCE.match(text))
    return (is_addressed and len(words) > 1) or (is_exclamation and (is_social or len(words) > 1))


def _count_content_words(text: str) -> int:
    vocabularies = (_FUNCTION_WORDS, _NEUTRAL_WORDS, _TASK_WORDS, _SOCIAL_WORDS)
    return sum(
        not any(vocabulary.fullmatch(word) for vocabulary in vocabularies)
        for word in _WORD.findall(text)
    )


def _is_about_task(predicate: str) -> bool:
    """Return whether `predicate` is the assistant's work on a topic, with no result of it."""
    clause = _CLAUSE_BOUNDARY.split(predicate, maxsplit=1)[0]
    if _ADVICE.match(clause):
        return False
    if _CONDITIONAL_OFFER.fullmatch(predicate):
        return _has_only_topic(predicate)
    for word in _WORD.findall(clause):
        if _TASK_WORDS.fullmatch(word) or word in ("know", "hope", "detail", "details"):
            return _has_only_topic(predicate)
        if _count_content_words(word):
            break
    return False


def _has_only_topic(text: str) -> bool:
    """Return whether the content words of `text` are few and all in its first clause."""
    count, *later_counts = map(_count_content_words, _CLAUSE_BOUNDARY.split(text))
    return count <= _MAX_TOPIC_WORD_COUNT and not any(later_counts)
