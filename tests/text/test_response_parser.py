# ruff: noqa: E501, RUF001
import time

import pytest

from knot.text.options import parse_option
from knot.text.response_parser import is_refusal, parse_response


def split_cases(text):
    """Return one case for each line of `text`, in which "¶" stands for a line break."""
    return [line.replace("¶", "\n") for line in text.strip().splitlines()]


REASONING_THEN_ANSWER = split_cases(r"""
<think>Hale?¶No.</think>¶¶Mara Voss
<THINKING>Hale?</THINKING>Mara Voss
<reasoning>Hale?</reasoning>¶<answer>Mara Voss</answer>
<thought>Hale?</thought> Mara Voss
[THINK]Hale?[/THINK]Mara Voss
◁think▷Hale?◁/think▷Mara Voss
<|begin_of_thought|>Hale?<|end_of_thought|><|begin_of_solution|>Mara Voss<|end_of_solution|>
<seed:think>Hale?</seed:think>Mara Voss
<|START_THINKING|>Hale?<|END_THINKING|><|START_RESPONSE|>Mara Voss<|END_RESPONSE|>
<|channel|>analysis<|message|>Hale?<|end|><|start|>assistant<|channel|>final<|message|>Mara Voss<|return|>
analysisWe need the builder. Hale?assistantfinalMara Voss
<|channel>thought¶Hale?<channel|>Mara Voss<turn|>
Here is my thought process:¶Hale?¶Here is my response:¶Mara Voss
Thinking...¶Hale?¶...done thinking.¶¶Mara Voss
<details type="reasoning" done="true">¶<summary>Thought</summary>¶> Hale?¶</details>¶Mara Voss
It may be Hale.¶</think>¶Mara Voss
<think>Hale?</think><think>No.</think>Mara Voss
<thinking>Hale? <reflection>No.</reflection> Roake?</thinking><output>Mara Voss</output>
<think>Use <answer>Hale</answer> as the format, with ```.</think>Mara Voss
Mara Voss¶<think>Or was it Hale
Hale is a miller. <answer>¶Mara Voss¶</answer> Done.
Thought: I need the builder.¶Action: search¶Observation: Hale¶Final Answer: Mara Voss
Hale built the mill. **Final answer:** Mara Voss
Hale built the mill.¶¶### Final Answer¶Mara Voss
Hale built the mill.¶¶**Final Answer: Mara Voss**
Okay, the user wants the builder. Not Hale.¶¶Mara Voss
**Reasoning:** Hale built the mill.¶**Answer:** Mara Voss
Let's think step by step.¶Hale built the mill.¶Answer: Mara Voss
Step 1: Passage 2 lists Hale.¶Step 2: Passage 5 names the builder.¶Answer: Mara Voss
Step 1: Find Hale. Step 2: Find the builder. Answer: Mara Voss
**Step 1:** Hale was born in 1850.¶**Step 2:** That is too late.¶**Conclusion:** Mara Voss
### Step 1: Read the question¶Hale is a miller.¶### Conclusion¶Mara Voss
Passage 2 says that Hale built the mill.¶Answer: Mara Voss
""")

DECORATED_ANSWERS = split_cases(r"""
**Mara Voss**
*Mara Voss*
***Mara Voss***
__Mara Voss__
`Mara Voss`
### Mara Voss
> Mara Voss
- Mara Voss
1. Mara Voss
<b>Mara Voss</b>
**Mara Voss
[Mara Voss](https://example.org/wiki/Voss_(engineer))
~~Tobin Hale~~ Mara Voss
$\text{Mara Voss}$
\boxed{Mara Voss}
\[¶\boxed{\text{Mara Voss}}¶\]
```text¶Mara Voss¶```
{"answer": "Mara Voss", "sources": [3]}
```json¶{¶  "reasoning": "Not Hale.",¶  "answer": "Mara\u0020Voss"¶}¶```
Answer: Mara Voss
**Answer:** Mara Voss
**Answer**¶Mara Voss
## Answer¶¶Mara Voss
## Answer: Mara Voss
# The Orrin bridge¶¶Mara Voss
Based on the context:¶¶Mara Voss
The answer is:¶Mara Voss
The answer is¶¶Mara Voss
The bridge was built by:¶¶**Mara Voss**
Sure! Mara Voss
Sure, here is the answer:¶Mara Voss
Great question! Here's what I found.¶Mara Voss
Hello! I'd be happy to help.¶¶Mara Voss¶¶I hope this helps! Let me know if you need more.
Mara Voss¶¶---¶Would you like me to say more?
Mara Voss [1]
Mara Voss[1][2]
Mara Voss [0]
Mara Voss [1, 2]
Mara Voss [1-3]
Mara Voss [1], [4]
Mara Voss[^1]
Mara Voss [[2]]
Mara Voss \[2\]
Mara Voss【4:0†source】
Mara Voss【3】
Mara Voss (Source 3)
Mara Voss (Sources 1 and 3)
Mara Voss [doc2]
Mara Voss [Document 2, page 4]
Mara Voss (Passage 2)
Mara Voss (see passage 2)
Mara Voss (Source: bridges.pdf)
Mara Voss (bridges.pdf, p. 4)
Mara Voss [cite: 3]
Mara Voss (Hughes et al., 2017)
Mara Voss ([2])
Mara Voss¹
Mara Voss<sup>2</sup>
Mara Voss<sup>[2]</sup>
Mara Voss <cite>2</cite>
<cite index="1-2">Mara Voss</cite>
Mara Voss [1](https://example.org/a)
Mara Voss [[1]](https://example.org/a)
Mara Voss ([example.org](https://example.org/a))
[2] Mara Voss
According to passage 3, Mara Voss
According to [3], Mara Voss
According to **Document 2**, Mara Voss
Based on the information provided, Mara Voss
As stated in passages 1 and 2, Mara Voss
Passage 3 states that Mara Voss
Answer: According to the context, Mara Voss
Mara Voss, according to the text
Mara Voss (according to passage 2)
Mara Voss¶This is stated in passage 2.
Mara Voss¶¶Sources: report.pdf, page 4
Mara Voss¶¶**References**¶1. County archive. 1871.¶2. A blog
Mara Voss¶¶## Sources¶¶- [Archive](https://example.org)
Mara Voss [1]¶¶[1] County archive, volume 2.
Mara Voss[^a]¶¶[^a]: County archive.
Mara Voss [ID:3]
Mara Voss [1†L4-L9]
Mara Voss¶¶Best regards,¶Support
Sure thing! 😊 Mara Voss
Question: Who built it?¶Answer: Mara Voss
Source: [2]¶Mara Voss
""")

PLAIN_ANSWERS = split_cases(r"""
Mara Voss
The answer is Mara Voss.
It opened in 1871.  It is long.¶¶It is made of oak.
oak¶granite
a[0]
Use items[0] and x[1].
[0, 1]
[3]
The answer is [3].
The value lies in [0, 1].
It returns [1, 2, 3].
[[1, 2], [3, 4]]
120 m²
E = mc²
10³
The bridge (1871) is long.
Smith [1871] disagrees.
2*3*4
2 * 3 * 4
2**10
__init__
snake_case_name
It costs $5 and then $10.
$5-$10
C:\new\table
List<String>
a < b and c > d
-5
- 5
> 5
+
*
😀
#1
3. Mai 1871
1. Mai 1871
42. That is the count.
Yes
No.
Sure
Of course!
None
Hello
Let It Be
Let Me Go
Here Comes the Sun
Passage 3
Source code
Sources: coal and gas
Analysis of variance
Thought experiments
The Final Answer
Use the <think> tag to start and the </think> tag to stop.
In the context of law, a tort is a wrong.
According to Mara Voss, it is safe.
The ratio is 3:1
The policy does not cover floods.
Unknown Pleasures
The cause of the disease is unknown.
Breakfast is not included.
Parking is not available on Sundays.
No, trucks are not allowed.
There is no fee.
There is no data cap.
No Country for Old Men
I Don't Know How to Love Him
He said "I don't know" and left.
Sex cannot be determined by ultrasound before week 12.
The cookie does not contain personal information.
Renewable sources do not provide constant power.
The study found no evidence of harm.
Sorry, but refunds are not possible after 30 days.
The user is responsible for backups.
Your documents do not have to be notarized.
The material does not contain latex.
No information is sent to the server.
Aspirin is not indicated.
They do not have data caps.
Die Brücke ist nicht offen.
不开放
No documents are required.
Our database does not store passwords.
The search does not support wildcards.
Contact support to reset your password.
Laut Dokument ist das Frühstück nicht enthalten.
Der Text sagt, dass keine Gebühr anfällt.
No se necesitan documentos.
La réponse est non.
""")

REFUSALS = split_cases("""
I don't know.
I do not know who built it.
I don’t know
unanswerable
Unknown.
N/A
Empty Response
**Not mentioned**
Not specified in the passages.
No mention of the builder.
No information available.
Insufficient information.
Not enough information to answer.
Cannot be determined.
That information is not available in our documents.
The context does not say who built the Orrin bridge.
The provided text doesn't mention Voss, Hale, or Roake.
The passages contain no information about the builder.
None of the passages mention the builder.
There is no information about the builder in the passages.
There isn't enough information to tell.
There's no mention of a builder.
I'm unable to answer that from the documents provided.
I'm sorry, but I couldn't find that.
Sorry, I can't help with that.
Unfortunately, the builder is not named in the provided context.
The builder of the bridge, which opened in 1871, is not mentioned.
Based on the context, it is impossible to determine who built it.
The answer cannot be determined from the given information.
Without more context, I cannot say.
As an AI, I don't have access to that.
No, the context does not mention trucks.
It is unclear who built the bridge.
I'm not sure. Could you give more details?
The context does not say who built it. It only says that fog covers Orrin.
The passage describes the fog, but does not mention the builder.
I don't have that information. Please contact support.
<think>Hale?</think>I don't know [1].
That isn't something the documents cover.
The context is about weather and says nothing about the builder.
Passage 1 is about fog. Passage 2 is about a mill. Neither says who built it.
Ich weiß es nicht.
Der Kontext enthält keine Informationen dazu.
Je ne sais pas.
El contexto no dice quién construyó el puente.
Não sei.
Non lo so.
Я не знаю.
抱歉，我不知道。
文中没有提到建造者。
わかりません。
لا أعرف
Our records don't show any information on this topic.
No results found for your query.
My search didn't turn up anything relevant.
We were unable to locate that information.
That question falls outside my area of expertise.
I can only answer questions about our products.
I won't be able to help with that.
The FAQ doesn't address that. Consider contacting the vendor.
I don't know. Our support team would be happy to assist.
Das steht nicht im Kontext.
Eso no aparece en el contexto.
Je n'ai pas trouvé cette information. Veuillez contacter le support.
Non è presente nel contesto.
Isso não consta no contexto.
Dat staat niet in de context.
В контексте этого нет.
知识库中未找到您要的答案！
文脈には書かれていません。
""")


@pytest.mark.parametrize("raw", REASONING_THEN_ANSWER)
def test_parse_response_removes_reasoning(raw):
    parsed = parse_response(raw)
    assert (parsed.asserted_text, parsed.has_reasoning) == ("Mara Voss", True)
    assert "Hale" not in parsed.body + parsed.first_line


@pytest.mark.parametrize("raw", DECORATED_ANSWERS)
def test_parse_response_removes_decoration(raw):
    parsed = parse_response(raw)
    assert (parsed.asserted_text, parsed.kind) == ("Mara Voss", "answer")
    assert all(raw[s.start : s.end] == s.text for s in parsed.statements)
    assert parse_response(parsed.first_line).asserted_text == "Mara Voss"


@pytest.mark.parametrize("raw", PLAIN_ANSWERS)
def test_parse_response_keeps_plain_answer_unchanged(raw):
    parsed = parse_response(f" {raw}\n")
    assert (parsed.asserted_text, parsed.body, parsed.kind) == (raw, raw, "answer")


@pytest.mark.parametrize("raw", REFUSALS)
def test_is_refusal_detects_wording(raw):
    assert is_refusal(raw)


@pytest.mark.parametrize(
    ("raw", "expected_text"),
    [
        ("It opened in 1871, but the context does not say when.", "It opened in 1871"),
        ("I don't know the year, but Voss built it.", "Voss built it."),
        ("Although the year is not mentioned, Voss built it.", "Voss built it."),
        ("Voss built it, and the text does not say when.", "Voss built it"),
        ("Mara Voss (the year is not specified)", "Mara Voss"),
        ("I'm not sure, maybe Voss.", "maybe Voss."),
        ("Voss built it. The cost is not stated in the context.", "Voss built it."),
        ("Use `<think>` and `a[1]`.", "Use <think> and a[1]."),
        (r"It is $\frac{1}{2}$ or \(50\%\) of $[0, 1]$.", "It is 1/2 or 50% of [0, 1]."),
        ("Passage 2 names Voss as the builder.", "The passage names Voss as the builder."),
        ("Run [Source: `a.py`] `b` first.", "Run b first."),
        ("I don't know the rule. Only cars may cross.", "Only cars may cross."),
        ("Voss built it. Source: archive.pdf", "Voss built it."),
        ("Let's compare. Voss is older.", "Voss is older."),
        ("Step 1: Unplug it.\nStep 2: Wait.", "Unplug it.\nWait."),
        ("Apply in person and bring:\n- a photo", "Apply in person and bring:\na photo"),
    ],
)
def test_asserted_text_keeps_only_assertion(raw, expected_text):
    assert parse_response(raw).asserted_text == expected_text


@pytest.mark.parametrize(
    ("raw", "is_truncated", "expected_kind"),
    [
        ("", False, "empty"),
        (" \n", True, "empty"),
        ("<answer></answer>", False, "empty"),
        ("<think>Let me see", True, "reasoning"),
        ("<think>Voss.</think>\n\n", False, "reasoning"),
        ("<|channel|>analysis<|message|>Voss", True, "reasoning"),
        ("Okay, let me work out what the user is asking. First I will read the", True, "reasoning"),
        (
            "Okay, let me work out what the user is asking. First I will read the",
            False,
            "reasoning",
        ),
        ("We need to find the builder. Passage 1 is about fog", True, "reasoning"),
        ("Thought: Voss built it.\nAction: search", False, "reasoning"),
        ("Based on the provided context:", False, "lead_in"),
        ("Sure, here is the answer:\n", False, "lead_in"),
        ("## Answer\n", False, "lead_in"),
        ("Based on the provided context, the answer is", True, "lead_in"),
        ("According to the passages, the Orrin bridge was built by", True, "lead_in"),
        ("Mara Voss built the bridge in 1871 with the help of", True, "answer"),
        ("Let me check. The answer is Voss, who", True, "answer"),
    ],
)
def test_kind_identifies_missing_answer(raw, is_truncated, expected_kind):
    assert parse_response(raw, is_truncated=is_truncated).kind == expected_kind


@pytest.mark.parametrize(
    ("raw", "expected_line", "is_complete"),
    [
        ("Voss", "Voss", False),
        ("\n Voss [1]\r\nmore", "Voss [1]", True),
        ("Based on the context:\n", "", False),
        ("Based on the context:\n\n**Voss**\n", "**Voss**", True),
        ("**Voss**\n\nShe built it.", "**Voss**", True),
        ("<think>Hale\n", "", False),
        ("<think>Hale\n</think>Voss\n", "Voss", True),
        ("Sure!\n", "Sure!", False),
        ("# Orrin\n", "# Orrin", False),
        ("Okay, let me see. Hale is a miller.\n", "Okay, let me see. Hale is a miller.", False),
        ("| Name | Year |\n", "| Name | Year |", False),
        ("| Name | Year |\n|---|---|\n| Voss | 1871 |\n\n", "| Voss | 1871 |", False),
        ("It is not made of:\n- oak\n", "It is not made of:\n- oak", False),
        ("Materials:\n- oak\n- granite\n", "- oak\n- granite", False),
        ("1. oak\n\n2. granite\n\nBoth are local.\n", "1. oak\n\n2. granite", True),
    ],
)
def test_first_line_skips_lead_in_and_reports_completion(raw, expected_line, is_complete):
    parsed = parse_response(raw)
    assert (parsed.first_line, parsed.is_first_line_complete) == (expected_line, is_complete)


@pytest.mark.parametrize(
    ("raw", "expected_texts"),
    [
        (
            "Voss built it.[1] It is long. [2][3] Yes.",
            ["Voss built it.[1]", "It is long. [2][3]", "Yes."],
        ),
        ("**Voss built it.** **Dr. Lee** ran it.", ["**Voss built it.**", "**Dr. Lee** ran it."]),
        ("Run `a. B` now. Then stop.", ["Run `a. B` now.", "Then stop."]),
        ("It is made of:\n1. Oak\n2. Granite. It is gray.", ["Oak", "Granite.", "It is gray."]),
        ("1. oak 2. granite", ["oak", "granite"]),
        ("Voss built it.\n\n**Materials**\n- oak", ["Voss built it.", "oak"]),
        ("Part | Year\n--- | ---\ndeck | 1871\npier | 1870", ["deck | 1871", "pier | 1870"]),
        ("北京很大[1]。上海也是。", ["北京很大[1]。", "上海也是。"]),
        (
            "The bridge over the Orrin river was built by the engineer\nnamed in the archive.",
            ["The bridge over the Orrin river was built by the engineer\nnamed in the archive."],
        ),
    ],
)
def test_statements_have_exact_offsets(raw, expected_texts):
    statements = parse_response(raw).statements
    assert [raw[statement.start : statement.end] for statement in statements] == expected_texts


@pytest.mark.parametrize(
    "fragment",
    [" ", "\n", "[", "[1]", "(", "*", "**a ", "`", "$", "“", "<think>", "A ", "not ", "- a\n"],
)
def test_parsing_time_is_linear(fragment):
    def measure_seconds(length):
        text = f"No {fragment * (length // len(fragment))} B is not it"
        start_time = time.process_time()
        parse_option(text, ["oak", "granite"])
        return time.process_time() - start_time

    assert measure_seconds(16_000) < 24 * measure_seconds(2_000) + 0.05


@pytest.mark.parametrize(
    ("raw", "expected_text"),
    [
        (
            "Let's compare. Voss is 40. Hale is 30. Therefore, Voss is older.",
            "Therefore, Voss is older.",
        ),
        ("Step 1: 3 * 4 = 12.\nStep 2: 12 + 1 = 13.\nSo the total is 13.", "So the total is 13."),
    ],
)
def test_parse_response_keeps_only_inference_after_derivation(raw, expected_text):
    assert parse_response(raw).asserted_text == expected_text


@pytest.mark.parametrize("is_truncated", [False, True])
@pytest.mark.parametrize(
    "raw",
    [
        "Step 1: Unplug the router.\nStep 2: Wait a minute.",
        "Step 1: Unplug the router.\nStep 2: Wait.\nConclusion: The router is reset.",
        "Step 1: Unplug the router. Step 2: Wait. Thus it is reset.",
        "Unplug the router. It stores a cache. Therefore, it needs a restart.",
        "Unplug the router.\nQuestion: Why?\nAnswer: It stores a cache.",
    ],
)
def test_parse_response_keeps_steps_of_procedure(raw, is_truncated):
    assert "Unplug the router." in parse_response(raw, is_truncated=is_truncated).asserted_text


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        ("Do this: 1. Check it. 2. Open it. 3. Save it.", ["Check it.", "Open it.", "Save it."]),
        ("Causes: 1) Low pressure 2) Old pipes", ["Low pressure", "Old pipes"]),
        ("They scored 1. Then we scored 2. It ended.", None),
    ],
)
def test_numbers_of_inline_list_are_not_statements(raw, expected):
    texts = [statement.text for statement in parse_response(raw).statements]
    assert texts == expected if expected else " ".join(texts) == raw
