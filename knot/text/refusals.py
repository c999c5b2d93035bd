"""Recognize the clauses in which a model declines to answer."""

import re

from knot.text.citations import CONTEXT_PATTERN
from knot.text.patterns import compile_lazily
from knot.text.translated_refusals import is_translated_refusal

# The passages, also under the names that a retrieval system gives its corpus.
_CONTEXT = rf"""(?:{CONTEXT_PATTERN}(?:\ (?:that\ )?(?:i|you|we)\ (?:have\ access\ to|\w+ed
        |found|have))?
    |(?:our|my)\ (?:\w+\ )?(?:records|data(?:base)?|knowledge|files|resources|materials)
    |(?:the|our)\ (?:(?:uploaded|provided|attached|available|retrieved|indexed|internal)\ (?:pdfs?
        |files?|documents?|reports?|resources|results)|faqs?|help\ cent(?:er|re)|transcripts?
        |pdfs?))"""

_ADVERB = (
    r"(?:(?:explicitly|directly|specifically|clearly|actually|really|currently|definitively"
    r"|reliably|accurately|confidently|thoroughly|fully|exactly|seem\ to|appear\ to|simply|just"
    r"|unfortunately|honestly|also|still|quite|entirely)\ ){0,2}"
)
_INFORMATION = (
    r"(?:(?:any|an?|the|that|this|enough|sufficient|much|such|specific|relevant|explicit|direct"
    r"|clear|further|additional|detailed|exact|necessary|required|requested|definitive|matching"
    r"|real-time|more|useful|good|related|reliable|suitable|those|up-to-date|current)\ ){0,3}"
    r"(?:information|info|details?|mention|answers?|context|indication|data"
    r"|records?|reference|documentation)\b"
)
_QUESTION_WORD = r"(?:who|whom|whose|what|when|where|which|why|how|whether|if)\b"
_MENTIONED = r"(?:mentioned|specified|stated|addressed|discussed)"
_IN_CONTEXT = (
    rf"(?:anywhere\ )?(?:in|within|by|from|based\ on|with|using|given)\ (?:any\ of\ )?{_CONTEXT}"
)
_STANDALONE_REFUSAL = compile_lazily(
    rf"""(?:(?:the\ answer\ is|it\ is|that\ is|this\ is|this\ question\ is)\ )?
    (?:unanswerable|unknown|unclear|unsure|undetermined|unspecified|n/a|idk|no\ idea|no\ clue
        |empty\ response|no\ response|do\ not\ know|can\ not\ (?:say|tell|answer|determine)
        |not\ (?:known|sure|found|given|provided|clear|applicable|answerable)
        |(?:no|insufficient|not\ enough)\ (?:{_INFORMATION}|(?:relevant\ |matching\ )?
            (?:results?|documents?|passages?|match(?:es)?|articles?|sources?|content)
            |(?<!no\ )evidence)
            (?:\ (?:is\ |was\ |were\ )?(?:available|found|provided|given|retrieved))?
            (?:\ (?:for|matching)\ (?:your|this|that|the)\ (?:query|question|search|request))?
        |no\ output|out\ of\ scope|agent\ stopped\ due\ to\ .*
        |(?:information|answer|data)\ (?:not\ (?:available|found|provided)|unavailable))
    (?:\ {_IN_CONTEXT})?|not\ available|unbekannt|inconnu|desconocido|неизвестно|未知|不明|不详""",
    re.VERBOSE,
)
# Each alternative starts with its own subject, so text before it is another clause.
_ACTIVE_REFUSAL = compile_lazily(
    rf"""\b(?:
    i\ {_ADVERB}(?:do|did|can|could)\ not\ {_ADVERB}(?:know|find|locate|answer|determine|tell
        |say(?!\ enough)|confirm|verify|identify|recall|provide|give|be\ (?:sure|certain)|see|assist
            |comply|fulfill?|share|disclose|discuss|comment|access|retrieve|conclude|speculate|guess
            |understand|catch|get\ that|come\ across|offer\ (?:an\ answer|\w+\ advice)|browse
        |look\ up
            |want\ to\ (?:guess|speculate)|possess|speak\ to|think\ (?:i\ (?:can|have)|{_CONTEXT})
        |help(?!\ but)|have\ (?!to\b|any\ doubt))
    |i\ (?:am|was)\ {_ADVERB}(?:unable\ to|not\ {_ADVERB}(?:able\ to|sure|certain|aware
        |familiar|seeing|finding|in\ a\ position|(?:allowed|permitted|authorized|equipped
        |trained)\ to)
        |unsure|unaware|having\ (?:trouble|difficulty))
    |i\ (?:can\ only|am\ only\ (?:able|here|designed)\ to)\ (?:answer|help|assist)|i(?:'d
        |\ would)\ rather\ not
    |(?<!if\ )we\ (?:(?:are|were)\ (?:unable|not\ able)\ to|(?:can|could|did)\ not)
        \ (?:find|locate|answer|determine)\b
    |we\ have\ no\ {_INFORMATION}(?:$|\ (?:about|on|of|regarding)\b)
    |(?:(?:the|my|your|our|a)\ search|^searching)(?:\ \w+){{0,4}}?
        \ (?:did\ not\ (?:return|find|turn\ up|yield|produce|surface)
        |(?:returned|found|yielded|produced|turned\ up)\ no(?:thing)?\b|came\ (?:up|back)\ empty)
    |you\ (?:have|did)\ not\ (?:provided?|shared?|attach(?:ed)?|given?)\ (?:any|a|the)\ {_CONTEXT}$
    |it\ does\ not\ (?:look|seem|appear)\ (?:like|that|as\ if)\ (?:i|we|{_CONTEXT})\b
    |the\ (?:report|manual|guide|handbook|paper|page|table)\ does\ not\ {_ADVERB}
        (?:say|mention|specify|state)\b
    |^nothing\ (?:\w+\ ){{0,8}}?(?:{_IN_CONTEXT}|relevant\ (?:was\ found|came\ up))
    |^(?:more|additional|further)\ (?:information|context)\ (?:is|would\ be)\ (?:needed|required)
        (?:$|\ to\ (?:answer|determine))
    |i\ (?:would\ not\ know|(?:must|have\ to)\ decline|will\ not\ be\ able\ to)
    |i\ have\ not\ (?:found|seen|been\ (?:able|given|provided|trained))
        |i\ {_ADVERB}(?:have|found|see)
        \ (?:no\ (?!doubt)|nothing)
    |i\ (?:lack|(?:would\ )?need\ more)\ (?:{_INFORMATION})
    |(?:we|it|they)\ (?:do|does|did|can|could)\ not\ {_ADVERB}
        (?:(?:have|find|contain|provide|give|include)\ {_INFORMATION}
            (?:$|\ (?:about|on|regarding|to|for|of|in|that|available|needed|necessary
            |{_QUESTION_WORD})\b)|(?:say|specify|mention)(?:$|\ {_QUESTION_WORD}))
    |(?:(?<![\w-]\ )|(?=(?:the|these|this|those|our|my)\ )){_CONTEXT}(?:\ \d{{1,3}})?\ {_ADVERB}
        (?:(?:(?:do|does|did)\ not|never|fails?\ to)\ {_ADVERB}(?:say|mention|provide|contain
            |specify
            |state|include|give|address|discuss|cover|indicate|answer|identify|name|list|tell
            |describe
            |offer|explain|reveal|talk|have(?!\ to)|go\ into|touch|shed|elaborate|disclose
            |show\ (?:{_QUESTION_WORD}|any)|allow\ for
            |make\ (?:it\ )?clear|allow\ (?:me|us)|clarify|detail|refer)\b
        |(?:contain|provide|give|make|ha[sv]|offer|include|say|mention)e?s?\ (?:no|nothing)\b
        |lacks?\b|(?:is|are)\ (?:silent|insufficient|not\ (?:enough|sufficient|relevant)|unrelated
            |irrelevant|empty))
    |^{_CONTEXT}\ [^,]{{1,100}}?\ and\ (?:(?:says?|ha[sv]e?|contains?|gives?|makes?)\ no(?:thing)?\b
        |do(?:es)?\ not\ (?:say|mention|specify|contain|provide|address))
    |(?:^|^i\ \w+ed\ [\w\ ]{{1,60}}\ and\ )(?:neither
        |none)(?:\ of\ them)?\ (?:covers?\ (?:this|that)$
        |says?|mentions?|states?|names?|answers?|addresses
        |specifies)\b
    |(?:none\ of|neither(?:\ of)?|nothing\ in|nowhere\ in
        |no(?!\ \w+\ (?:is|does)\b))\ {_CONTEXT}\ {_ADVERB}(?:say|mention|provide
        |contain|specif|state|address|discuss|answer|indicate|identif|name|give|tell|cover|is|does
        |are\ (?:relevant|related|about)|relate|include|explain|describe|match)
    |there\ (?:is|are|was|were)\ no\ (?:(?:relevant|matching)\ (?:results|{_CONTEXT})
        |{_CONTEXT}\ (?:that|about|on|covering|related))\b
    |there\ (?:(?:is|are|was|(?:seems|appears)\ to\ be)\ (?:no|not|insufficient)
        |do(?:es)?\ not\ (?:seem|appear)\ to\ be)
        \ (?!data|record|reference|context)
        {_INFORMATION}(?!\ (?:loss|leak|desk))
    |there\ is\ (?:nothing|no)\b[\w\ ]{{0,60}}?\ {_IN_CONTEXT}
    |it\ is\ (?:not\ possible|impossible|hard|difficult)\ to\ {_ADVERB}(?:answer|(?:determine
        |say|tell|know)
        (?:$|\ without\b|\ {_QUESTION_WORD}|.{{0,100}}?\ {_IN_CONTEXT}))
    |it\ is\ (?:unclear|unknown|not\ (?:clear|known))\ (?:{_IN_CONTEXT}|who\b|when\b|where\b|which\b
        |what\ you)
    |it\ is\ not\ {_ADVERB}{_MENTIONED}\ {_QUESTION_WORD}
    |^(?:no|not\ enough|insufficient)\ {_INFORMATION}
        \ (?:(?:is|was|are|were)\ (?:made|given|provided|available
        |found)|of|about|on|regarding|to|in|available|provided|given|found)\b
    |^(?:unable\ to|can\ not|could\ not)\ (?:answer|determine|find|tell|say|locate
        |(?:generate|provide|give)\ an?\ (?:response|answer))\b|^not\ sure\b)""",
    re.VERBOSE,
)
_PASSIVE_REFUSAL = compile_lazily(
    rf"""\bnot\ {_ADVERB}(?:(?:been\ |be\ )?(?:{_MENTIONED}|indicated|provided|given|available|found
        |included
            |covered|present|listed|contained|described|named|identified|clear|appear|answered
            |determined|inferred|known|detailed|documented|explained|recorded)\ )?(?:anywhere\ )?
            (?:(?<!not\ ){_IN_CONTEXT}|in\ {_CONTEXT})(?!\ (?:of|window|menu|field|editor|box))
    |\bnot\ {_ADVERB}(?:{_MENTIONED}|be\ (?:determined|answered))
        (?:\ (?:here|anywhere|explicitly))?$
    |\b(?:th(?:e|is|at)|such)\ (?:requested\ )?(?:information|answer)\ (?:is|was)
        \ (?:unavailable|unknown
        |not\ (?:available|provided|given|found|known))(?:$|\ to\ me)
    |^the\ (?:\w+\ )?(?:year|date|name|number|author|reason|figure|amount|value)\ is\ not
        \ (?:given|provided)$
    |\bnot\ (?:something|information|a\ (?:topic|question))\ (?:that\ )?
        (?:i\ (?:can|know|have|am)|{_CONTEXT})
        |\bquestion\ is\ unanswerable
    |\b(?:is|are)\ (?:missing|absent|unclear|unknown|unavailable)\ {_IN_CONTEXT}
    |\b(?:outside|beyond)\ (?:of\ )?(?:my\ (?:\w+\ )?knowledge|(?:the\ scope\ of\ ){_CONTEXT}
        |my\ (?:\w+\ ){{0,2}}(?:scope|expertise|capabilities|training)
        |the\ (?:\w+\ )?(?:material|information|context|documents)\ (?:i\b|provided|available)
        |(?:the\ scope\ of\ )?what\ (?:i\b|{_CONTEXT}))
    |\b(?:this|that|it)\ is\ not\ documented$
    |^(?:unfortunately,\ )?(?:an?|the)\ answer\ (?:\w+\ ){{1,5}}?not\ (?:be\ )?(?:found|available)$
    |^(?:unfortunately,\ )?(?:the\ |specific\ )?(?:information|details)\ (?:about|on|regarding)
        \ .{{1,100}}?\ not\ (?:available|provided|given|found|included)$""",
    re.VERBOSE,
)
_REFUSAL_HINT = compile_lazily(
    r"\b(?:no|un[a-z]|n/a|idk|ne[iv]|insuff|impos|empty|lack|fail|silent|miss|absent|outside|beyond"
    r"|need|cannot|nicht|kein|pas\b|aucun|inconnu|descon|nie|geen|brak|inte\b|bil|tidak)|declin|n't"
    r"|\b(?:only|trouble|difficult|hard to|stopped|scope|irrel|rien|ning|nada|nessun)"
    r"|[^\0-\x7f]"
)
_CONTRACTION = compile_lazily(
    r"\bcan(?:'?t|not)\b|\bwon't|n't\b|(?<=\bdo)nt\b|'m\b|(?<=\bit|at|re)'s\b|'ve\b"
)
_EXPANSIONS = {
    "won't": "will not",
    "n't": " not",
    "nt": " not",
    "'m": " am",
    "'s": " is",
    "'ve": " have",
}
# Quotations and titles are content, whatever they say.
_QUOTATION = compile_lazily(
    r"[\"“][^\"“”]{1,200}+[\"”]|\bI (?:Don|Can)['\u2019]t [A-Z][a-z]++(?= \w)"
)
_CLAUSE_BOUNDARY = compile_lazily(
    r"(?i)(,? (?:but|(?:al)?though|however,?|yet(?<=, yet)|aber|mais|pero|но) |; | [\u2013\u2014-] "
    r"|\u2014"
    r"|, (?=(?:so|maybe|perhaps|probably|possibly|only|I think|it (?:is|was))\b)|\uff0c但是?"
    r"| \((?=[^()]{0,200}\bno))"
)
_APOLOGY = (
    r"(?:(?:i am |i'm |we are |we're )?(?:so |very |really )?(?:sorry|afraid)"
    r"|i apologi[sz]e|(?:my )?apologies"
    r"|unfortunately|regrettably|sadly|no|hm+|well|however|therefore|thus|so|honestly|leider"
    r"|désolée?|lo siento"
    r"|(?:es )?tut mir leid|извините|к сожалению|很?抱歉|对不起"
    r"|mi dispiace|desculpe|helaas|申し訳(?:あり|ござい)ません|i wish i could help"
    r"|(?:that is a )?(?:great|good) question|for (?:the|any) (?:inconvenience|confusion))"
)
# A clause that asserts nothing when it accompanies a refusal.
_ACCOMPANIMENT = compile_lazily(
    rf"""(?:(?-x:{_APOLOGY})\W*+)++$
    |(?:(?:however|instead|so|therefore),?\ )?(?:
        (?:it|they|{_CONTEXT}(?:\ \d{{1,3}})?)\ (?!.{{0,100}}\ as\ (?:the|its)\ )
            (?:(?:only|just|merely)\ (?:say|state|mention|give|provide|list|note|contain|tell|refer
            |include|cover)
            |(?:(?:only|just|merely|mainly|primarily|instead)\ )?
            (?:discuss|focus|talk|describe|mentions?\ (?!that)|(?:is|are)\ (?:only\ )?about))
        |only\ .{{1,80}}\ (?:is|are)\ {_MENTIONED}|please\ |(?:could|can|would)\ you
            \ |try\ (?:re|ask|search)
        |if\ you\ (?:can|could|provide|share|give|have\ (?:more|any|additional|other))
            |i\ (?:searched|looked|checked|reviewed|have\ (?:searched|reviewed))
        |i(?:\ would|'d)?\ (?:(?:recommend|suggest)\ (?:you\ )?(?:check|consult|contact|refer|reach
            |search|look|ask)|(?:like|love)\ to\ help)
        |you\ (?:may|might|could|can|should|would|will)\ (?:want\ to\ |need\ to\ |wish\ to\ )?
            (?:check|consult|contact|try|refer|search|ask|look)
        |(?:for|to\ (?:get|find))\ [^,]{{0,80}},\ (?:please|you|i\ |consult|check)
        |(?:more|additional|further)\ (?:information|context|details)\ (?:is|are|would\ be)
            \ (?:needed|required)
        |(?:(?:consider|try|it\ (?:is|(?:would|may|might)\ be)\ (?:best|worth|\w+ful)(?:\ to)?)\ )?
            (?:contact|consult|check|reach(?:ing)?\ out|refer|ask|visit)(?:ing|ring)?\b
        |(?:\w+\ ){{1,5}}(?:(?:may|might|should|will)\ be\ able\ to|would\ be\ happy\ to|can)
            \ (?:help|assist|tell\ you|advise|confirm)\b
        |(?:i\ (?:can|will)|let\ me)\ (?:connect|transfer|escalate|forward)\b
        |bitte\ |wenden\ sie|por\ favor|veuillez|si\ prega|neem\ contact|пожалуйста|обратитесь
        |请|建议)""",
    re.VERBOSE,
)
_DEPENDENT_CLAUSE = compile_lazily(
    r"(?:as|since|because|without|regarding|for|about|after|from|in|on|at|to|with|based|given"
    r"|according|if|when|despite|having|looking)\b"
)
_CONTEXT_SUBJECT = compile_lazily(_CONTEXT, re.IGNORECASE | re.VERBOSE)
_ELIDED_SUBJECT = compile_lazily(
    r"^(?:it |they )?(?=(?:do(?:es)?(?: not|n't)|never|\w+ no(?:thing)?) )"
)
_CONCESSION = compile_lazily(r"(?i)(?:while|although|though|even though) [^,]{1,300}+(, )")


def split_refusal(sentence: str) -> tuple[str, bool]:
    """Return the part of `sentence` that asserts something, and whether the rest is a refusal.

    Args:
        sentence: One sentence without markup.
    """
    if not _REFUSAL_HINT.search(sentence.lower().replace("\u2019", "'")):
        return sentence, False
    if _STANDALONE_REFUSAL.fullmatch(_normalize_clause(sentence)):
        return "", True
    parts = ["", *_CLAUSE_BOUNDARY.split(sentence)]
    if concession := _CONCESSION.match(parts[1]):
        parts[1:2] = [concession[0][:-2], ", ", parts[1][concession.end() :]]
    connectors, clauses = parts[::2], parts[1::2]
    if _CONTEXT_SUBJECT.match(sentence):
        # In "The text describes X but does not mention Y", the second clause has the same subject.
        clauses = [_ELIDED_SUBJECT.sub("the text ", clause) for clause in clauses]
    assertions = [_remove_refusal(clause, is_only=len(clauses) == 1) for clause in clauses]
    if assertions == clauses:
        return sentence, False
    kept = [
        (connector, assertion)
        for connector, assertion in zip(connectors, assertions, strict=True)
        if assertion.strip() and not is_refusal_accompaniment(assertion)
    ]
    text = "".join(connector + assertion for connector, assertion in kept)
    return (text.removeprefix(kept[0][0]).strip() if kept else ""), True


def is_refusal_accompaniment(text: str) -> bool:
    """Return whether `text` is an apology, a referral or a description of the passages' topic."""
    return _ACCOMPANIMENT.match(_normalize_clause(text)) is not None


def _normalize_clause(clause: str) -> str:
    clause = " ".join(clause.lower().replace("\u2019", "'").replace("_", " ").split())
    clause = _CONTRACTION.sub(lambda match: _EXPANSIONS.get(match[0], "can not"), clause)
    return clause.strip(" .!,\"'“”()[]<>。")


def _remove_refusal(clause: str, *, is_only: bool) -> str:
    """Return `clause` if it is no refusal, else the assertion that precedes the refusal."""
    is_quoted = is_only and _QUOTATION.fullmatch(clause.rstrip("."))
    text = _normalize_clause(clause if is_quoted else _QUOTATION.sub("x", clause))
    head, _, tail = text.rpartition(", ")
    if _STANDALONE_REFUSAL.fullmatch(tail) and (not head or is_refusal_accompaniment(head)):
        # Beside another clause, a single word such as "unknown" is content.
        return "" if is_only or " " in tail else clause
    if match := _ACTIVE_REFUSAL.search(text):
        comma_count = text.count(", ", 0, match.start())
        assertion = ", ".join(clause.split(", ")[:comma_count])
        return "" if _DEPENDENT_CLAUSE.match(text) else assertion
    if _PASSIVE_REFUSAL.search(text) or is_translated_refusal(text):
        return clause.rpartition(", and ")[0]
    return clause
