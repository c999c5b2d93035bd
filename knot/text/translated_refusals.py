"""Recognize refusals in languages other than English."""

import re

from knot.text.patterns import compile_lazily

# The word lists cover de, es, fr, it, pt, nl and ru, in that order.
_NEGATION = compile_lazily(
    r"""\b(?:nichts?|kein\w*|no|nada|ning[uú]n\w*|imposible|pas|rien|aucune?|impossible|non
    |nessun\w*|impossibile|não|nenhum\w*|impossível|niets?|geen|не|нет|невозможно|отсутству\w+
    |недостаточно)\b""",
    re.VERBOSE,
)
# A negated phrase is a refusal if it has two of these: the speaker, the passages, information,
# and a verb of finding or stating.
_COMPONENTS = [
    compile_lazily(rf"\b(?:{words})\b", re.VERBOSE)
    for words in (
        r"""ich|mir|puedo|pude|he|tengo|dispongo|cuento|encontré|encuentro|je|j'ai|ho|posso|riesco
        |dispongo|sono\ in\ grado|tenho|consigo|consegui|possuo|ik|я|меня|могу|удалось""",
        r"""[ck]onte(?:xt|st)[eo]?s?|te(?:xt|kst|st)[eo]?s?|do[ck]ument(?:e|en|i|os?|s|ation)?
        |documenta[cçzt]\w+|материал\w+
        |unterlagen|quellen|wissensdatenbank|fuentes|sources|fonti|fontes|bronnen|kennisbank
        |bas[ei]\ d[ei]\ con\w+|контекст\w*|текст\w*|документ\w*|источник\w*|базе\ знаний""",
        r"""informa(?:tion|ci|zion|ç|tie)\w*|angaben?|auskunft|antwort|frage|respuesta|pregunta
        |réponse|question|risposta|domanda|resposta|pergunta|antwoord|vraag|информаци\w+|сведени\w+
        |ответа?|вопрос|kenntnis\w*|datos?|dados?|dato|détails?|gegevens|данных""",
        r"""steht|(?:ge)?f[iu]nden?|enth[aä]lt\w*|sagen|(?:be)?antworten|verfügbar|vorhanden
        |beschr\w+|erklärt|erläutert|behand\w+|genoemd|indi[cq]\w+|e?specific\w+|précis\w+
        |aparece|figura|enc[ou]e?ntr\w+|mencion\w+|cont[ié]\w*[nm]\w*|determin\w+|respond\w+
        |dispon[ií][bv]\w+|trouv\w+|figure\w*|répondre|mentionn\w+|trov\w+|presente|rispondere
        |menzion\w+|consta|staat|(?:ge)?v[io]nden|vermeld\w*|bevat\w*|beantwoorden|beschikbaar
        |наш[её]?л\w*|най[тд]\w+|содерж\w+|ответить|отсутству\w+|недостаточно
        |(?:dans\ l|nel\ |en\ el\ |im\ |в\ )(?=\w{0,2}\ ?(?:[ck]on|кон))\w?""",
    )
]
# What follows "the text says that" or "according to the text" is a claim about the subject.
_PHRASE_BOUNDARY = compile_lazily(
    r"[,:]|\b(?:dass|que|qu'|che|(?<= )dat|что)\b"
    r"|\b(?:laut|gemäß|según|selon|d'après|secondo|segundo|volgens|согласно)(?: \w{1,3})? \w+"
)
_ENGLISH_WORD = compile_lazily(
    r"\b(?:the|are|there|and|to|has|have|with|for|of)\b"
    r"|^no \w+ (?:is|was)\b"
)
_FIXED_REFUSAL = compile_lazily(
    r"""\b(?:(?:ich\ weiß|weiß\ ich)\ (?:es\ |das\ |leider\ ){0,2}nicht
        |keine\ (?:\w+\ )?(?:informationen|angaben?|ahnung)
    |nicht\ (?:erwähnt|angegeben|genannt|beantworte[nt])
        |(?:kontext|text|dokumenten?)\ [\w\ ]{0,30}nicht\ hervor
    |(?:kontext|text|dokument)\ (?:sagt|nennt|erwähnt|enthält)\ (?:nicht|kein)
    |je\ ne\ (?:le\ )?(?:sais|peux|trouve|dispose)\ pas|aucune\ (?:information|mention)
        |pas\ d'information
    |(?:contexte|texte|documents?|passages?)\ (?:fournis?\ )?n(?:e\ |')\w+\ pas
        |pas\ (?:mentionn|précis|indiqu)é
    |no\ (?:lo\ )?sé\b|no\ lo\ se\b|no\ (?:tengo|hay|dispongo\ de)
        \ (?:suficiente\ |esa\ )?información
    |no\ (?:(?:encuentro|encontré)\ (?:\w+\ )?información|se\ (?:menciona|especifica)
        |puedo\ (?:responder|encontrar|determinar))
    |(?:contexto|texto|documentos?)\ (?:\w+d[oa]s?\ )?(?:no|não)\ (?:di[cz]|menciona|especifica
        |cont[ié]|proporciona|indica|informa|fornece)
    |não\ (?:sei\b|(?:há|tenho)\ informaç|é\ mencionad|encontrei)
    |non\ (?:lo\ )?so\b|non\ (?:ho|ci\ sono)\ informazioni|(?:contesto|testo)\ (?:fornito\ )?non
        \ |non\ è\ (?:menzionat|specificat)
    |ik\ weet\ (?:het\ )?niet|weet\ ik\ niet|geen\ informatie|niet\ vermeld|nie\ wiem
        |(?:brak|nie\ ma)\ informacji
    |jag\ vet\ inte|bilmiyorum|bilgi\ (?:yok|bulunm)|saya\ tidak\ tahu
        |tidak\ (?:ada\ informasi|disebutkan)
    |(?:tôi\ không\ biết|không\ có\ thông\ tin)
    |не\ знаю|нет\ (?:информации|данных|сведений)|не\ (?:указан|сказано|говорится|упомина
        |могу\ ответить|содержит\ информации))
    |我不(?:知道|清楚|确定)|^不知道|无法(?:回答|确定|得知|找到)|無法(?:回答|確定)
        |(?:没有|沒有|未)(?:提及|提到|说明|涉及)
    |(?:没有|沒有|未|不)(?:找到|提供|给出|包含|相关|足够).{0,30}(?:信息|資訊|内容|答案|资料|记录)|信息不足
    |(?:没有?|未能?)(?:查询|查|检索|搜索)到|(?:资料|文档|文中|上下文|知识库|材料)[中里内]?并?(?:没有|未|不包含)
    |(?:記述|記載|情報|説明)[がは].{0,12}(?:あり|見当たり|見つかり)ません
    |(?:无法|不能)(?:提供|查到).{0,30}(?:信息|答案)|我(?:无法|不能)|找不到.{0,30}(?:信息|答案|内容)
    |[わ分]かりません|(?:記載|言及|記述|明記)(?:されて(?:い|おり)ません|[がは](?:あり|ござい)ません)
        |書かれていません|(?:判断|回答|特定)(?:することが|[はが])?できません|見つかりませんでした|かねます
        |情報[がはを](?:ありません|ございません|持.{0,6}ません
        |含まれていません|見つかりません)|答えできません
    |모르겠|모릅니다|알\ 수\ 없|정보[가는]\ 없|언급되(?:어\ 있)?지\ 않
    |لا\ أعرف|لا\ أعلم|لا\ (?:توجد|تتوفر)\ معلومات|لا\ يذكر|मुझे\ नहीं\ पता
        |जानकारी\ (?:उपलब्ध\ )?नहीं|ไม่ทราบ|ไม่มีข้อมูล""",
    re.VERBOSE,
)


def is_translated_refusal(clause: str) -> bool:
    """Return whether the lowercase `clause` declines to answer in a language other than English."""
    return _FIXED_REFUSAL.search(clause) is not None or any(
        _NEGATION.search(phrase) and sum(bool(words.search(phrase)) for words in _COMPONENTS) > 1
        for phrase in _PHRASE_BOUNDARY.split(clause)
        if not _ENGLISH_WORD.search(phrase)
    )
