"""Recognize greetings, lead-ins, labels and sign-offs, which assert nothing."""

import re

from knot.text.patterns import compile_lazily

_LABEL_WORD = (
    r"(?:(?:the\ |my\ )?(?:final|short|direct|correct|brief|detailed|quick|helpful|key|main)\ )?"
    r"(?:answer|response|explanation|reason(?:ing)?|rationale|justification|summary|conclusion"
    r"|tl;dr|assistant|antwort|réponse|respuesta|resposta|risposta|ответ|答案|回答|答"
    r"|step\ \d{1,2}|(?:to|in)\ answer\ (?:to\ )?your\ question)"
)
_LABEL = compile_lazily(rf"{_LABEL_WORD}\ ?(?::(?:\ ++|$)|\uff1a)", re.VERBOSE | re.IGNORECASE)
_GENERIC_HEADING = compile_lazily(
    rf"{_LABEL_WORD}|(?:key|main)\ \w+|overview|details|introduction|background|analysis|results?",
    re.VERBOSE | re.IGNORECASE,
)
_INTERJECTION = (
    r"(?:sure(?:\ thing)?|certainly|of\ course|absolutely|ok(?:ay)?|alright|got\ it|no\ problem"
    r"|natürlich|gerne|bien\ sûr|claro|конечно|当然|好的)"
)
_INTERJECTION_ONLY = compile_lazily(
    rf"{_INTERJECTION}(?:[!.\uff01。]\W*+)?", re.VERBOSE | re.IGNORECASE
)
_BOILERPLATE = compile_lazily(
    rf"""(?:(?:{_INTERJECTION}|so|now|first|next|well|hm+|wait)[,!]?\ ){{0,3}}(?:
    (?:(?:hello|hi|hey)(?:\ there)?|good\ (?:morning|afternoon|evening))[!,]$|q(?:uestion)?:\ .*\?$
        |hm+\W*+$
    |(?:(?:that['\u2019]s|that\ is|what)\ an?\ )?(?:great|good|excellent|interesting)\ question\W*+$
    |thanks?(?:\ you)?\ for\ (?:asking|reaching\ out
        |(?:your|the)\ (?:question|patience|understanding))[^,:]*+$
    |(?:I(?:['\u2019]d|['\u2019]m|['\u2019]ll|\ would|\ am)?\ (?:be\ )?)?(?:happy|glad)\ to
        \ (?:help|assist|answer|explain)[^,:]*+$
    |I\ can\ (?:certainly\ )?help(?:\ you)?(?:\ with\ (?:that|this))?\W*+$
    |I\ (?:can\ (?:now\ )?answer\ (?:your|the|this|that)(?:\ question)?
        |(?:have\ )?found\ (?:the\ (?:answer|following)
        |(?:some\ )?(?:relevant\ )?information)(?:\ in\ the\ \w+)?
            |now\ know\ the\ final\ answer)\W*+$
    |I\ apologi[sz]e\ for\ (?:the|any)\ \w+\W*+$
    |(?:here(?:['\u2019]s|\ is|\ are)|below\ (?:is|are))
        \ (?:what\ |(?:an?|the|my|your|some)\ (?:\w+\ ){{0,2}}
        (?:answer|summary|overview|breakdown|explanation|list|details|information|steps
            |points)\b)[^:]*+$
    |let(?:\ me|['\u2019]s|\ us)\ (?-i:(?:first\ |carefully\ |try\ to\ )?(?:think|see|work|figure
        |read|check|look
        |analy[sz]e|tackle|start|go\ through|break|explain|help|find|review|examine|evaluate
            |consider|solve|compare|calculate|compute|determine))\b[^:]*+$
    |the\ user\ (?:is\ asking|wants\ to\ know|asks\ (?:who|what|when|where|which|why|how))
    |I(?:\ will|['\u2019]ll|\ need\ to)\ (?:first\ )?(?:read|check|look|analy[sz]e|find|figure
        |go\ through)\b[^:]*+$
    |(?:the\ )?(?:correct\ |final\ )?answer(?:\ to\ (?:the|your|this)\ question)?\ is\W{{0,3}}
        (?<![-+*/%=<>?])$
    |(?:I\ )?hope\ (?:this|that|it)\ (?:\w+\ )?(?:helps|answers|clarifies|is\ helpful|was\ helpful)
    |(?:please\ |just\ )?(?:let\ me\ know\ (?:if|whether|how|what)
        |(?:feel\ free|do(?:n['\u2019]t|\ not)\ hesitate)\ to\ (?:ask|reach|let))
    |(?:if|should)\ you\ (?:have|need|want|would\ like|['\u2019]d\ like)[^,]{{0,100}},
        \ (?:please\ |just\ )?
        (?:let\ me\ know|feel\ free|do(?:n['\u2019]t|\ not)\ hesitate|ask\W*+$)
    |(?:is\ there\ anything\ else|anything\ else|would\ you\ like\ (?:me|to\ know|more)
        |(?:do\ you\ )?want\ me\ to
        |do\ you\ have\ any\ (?:other|more|further)|how\ (?:else\ )?(?:can|may)\ I\ (?:help|assist)
            |does\ (?:this|that)\ help)[^?]*+\?
    |(?-i:Have\ a\ (?:great|nice|good)\ day)!|ich\ hoffe,\ das\ hilft|espero\ que\ (?:esto\ )?te
        |j'espère\ que\ cela|希望.{{0,12}}帮助)""",
    re.VERBOSE | re.IGNORECASE,
)
_VALEDICTION = compile_lazily(
    r"(?i)(?:(?:best|kind|warm) )?(?:regards|wishes|sincerely|cheers|best),"
)
_POLAR_START = compile_lazily(r"(?i)(?:yes|no)[,.!:]")
_NEGATION = compile_lazily(r"(?i)\b(?:not|cannot|never)\b|n['\u2019]t\b")
_PRESENTATION = compile_lazily(
    r"(?i)\b(?:here(?:['\u2019]s| is| are)|below|let me|let['\u2019]s)\b"
)
_INCOMPLETE_END = compile_lazily(
    r"(?i)\b(?:is|are|was|were|be|by|of|to|in|on|at|for|from|with|that|an?|the|includes?)"
    r"\W{0,3}\Z"
)
_MIN_INTRODUCTION_WORD_COUNT = 12


def remove_label(text: str) -> str:
    """Return `text` without a leading label such as "Answer:"."""
    match = _LABEL.match(text)
    return text[match.end() :] if match else text


def is_boilerplate(sentence: str) -> bool:
    """Return whether `sentence` is a greeting, an announcement of the answer or a sign-off."""
    return _BOILERPLATE.match(sentence) is not None


def is_valediction(line: str) -> bool:
    """Return whether `line` is like "Best regards,", which only a signature follows."""
    return _VALEDICTION.fullmatch(line) is not None


def is_interjection(sentence: str) -> bool:
    """Return whether `sentence` is like "Sure!", which is an answer only if nothing follows."""
    return _INTERJECTION_ONLY.fullmatch(sentence) is not None


def is_generic_heading(text: str) -> bool:
    """Return whether `text` names a section, as "Summary" does, and so cannot be an answer."""
    return _GENERIC_HEADING.fullmatch(text) is not None


def is_incomplete(sentence: str) -> bool:
    """Return whether `sentence` ends with a word that requires a complement."""
    return _INCOMPLETE_END.search(sentence, max(0, len(sentence) - 16)) is not None


def is_polar_answer(sentence: str) -> bool:
    """Return whether `sentence` starts with "Yes" or "No"."""
    return _POLAR_START.match(sentence) is not None


def is_informative_introduction(sentence: str) -> bool:
    """Return whether a `sentence` that ends with a colon also asserts something."""
    if is_polar_answer(sentence) or _NEGATION.search(sentence):
        return True
    if _PRESENTATION.search(sentence) or is_incomplete(sentence):
        return False
    word_count = len(sentence.split())
    is_specific = ", including" in sentence or any(map(str.isdigit, sentence))
    # In "Apply in person and bring:", the first clause is complete.
    is_specific = is_specific or "and" in sentence.split()[3:-1][-1:]
    return word_count >= _MIN_INTRODUCTION_WORD_COUNT or (is_specific and word_count > 3)
