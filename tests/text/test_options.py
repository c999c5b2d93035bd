# ruff: noqa: E501, RUF001
import pytest

from knot.text.options import parse_option

MATERIALS = ["oak", "granite", "steel", "brick"]

# Each response selects option B of MATERIALS.
SELECTS_B = r"""
B
b
(B)
**B**
B.
[B]
B) granite
b) granite
(b) granite
**B) granite**
**B.** Granite
B: granite
B - granite
B (granite)
Granite (B)
granite (option B)
Option B
Option B: granite
option b
Answer: B
answer: b
ANSWER: $B$
ANSWER: $ B $
**Answer:** B
**Answer**: (B)
**Answer: B**
Answer - B
Answer B
Answer:¶B
## Answer¶¶B. granite
\boxed{B}
$\boxed{\text{B}}$
$$\boxed{\textbf{(B)}\ granite}$$
Oak rots.¶\[¶\boxed{B}¶\]
The final answer is $\boxed{B}$.
<answer>B</answer>
<|begin_of_box|>B<|end_of_box|>
<think>The answer is A. No.</think>¶B
{"answer": "B"}
{"reasoning": "Option A rots.", "choice": "B"}
The answer is B.
The answer is (B).
The answer is "B".
The answer is: B
the answer is b
The answer is B because the passage says so.
The answer is B, not A.
The answer is not A, it is B.
The answer is not A but B.
Not option A. The answer is B.
Not A. B.
It's B.
It is B, since steel came later.
I think B.
I'd go with B.
I would choose option B, as A is too weak.
My choice is B.
I'm going with (B) here.
The correct option is B) granite.
The correct answer is:¶¶**B. granite**
The best answer to this question is B.
The answer, based on passage 2, is B.
The most likely answer would be B.
The answer should therefore be option B.
B is correct.
B is the right answer because A rots.
Option B is the best fit.
Choice B, granite, is correct.
Only B is supported by the passage.
Answer: B¶Explanation: this is the most likely material for such a bridge.
Answer: B¶Explanation: A is wrong, and option C is correct only for modern bridges.
B¶¶The passage rules out A and C.
B. The passage says that the piers are stone, so A is wrong.
B, because oak would rot.
B because A and C are not mentioned.
B) granite¶¶A) oak is wrong.¶C) steel is wrong.¶D) brick is wrong.
A bridge like this needs stone. The answer is B.
A careful reading points to B.
A stone bridge lasts longer, so B.
A is wrong. C is wrong. D is wrong. That leaves B.
A and C can be eliminated, and D is not mentioned, leaving option B.
A is tempting, but B is correct.
While option A looks plausible, the passage supports B.
Some would say the answer is A, but the answer is B.
The answer is B. Some might think the answer is A.
The answer is B. If it were wooden, the answer would be A.
The answer is A. Wait, that is wrong. The answer is B.
The answer is A. Actually, it's B.
A. Sorry, I meant B.
Answer: C. Correction: B
I first thought A, but on reflection B is right.
A) oak - incorrect¶B) granite - correct¶C) steel - incorrect¶D) brick - incorrect
A. oak: no¶B. granite: yes¶C. steel: no¶D. brick: no
- **A**: not mentioned.¶- **B**: stated in passage 2.¶- **C**: not mentioned.¶- **D**: not mentioned.
A) oak ❌¶B) granite ✅¶C) steel ❌¶D) brick ❌
A. Oak rots.¶B. Granite lasts.¶C. Steel rusts.¶D. Brick cracks.¶¶Therefore, the answer is B.
A. Oak rots.¶B. Granite lasts.¶C. Steel rusts.¶D. Brick cracks.¶¶B
Option A is incorrect. Option B is correct. Option C is incorrect.
Let's think step by step. Oak rots (A). Steel rusts (C). Final answer: B
The piers are stone.¶¶**B**
The piers are stone. B.
The passage describes stone piers, which corresponds to option B.
The bridge is made of granite (B), not oak (A).
The bridge is not oak (A) or steel (C); it is granite (B).
The answer is granite, since oak rots and steel rusts.
The answer is granite [2].
Granite, not oak.
It is granite rather than steel.
It is made of granite.
Vitamin A is irrelevant here; B.
C. elegans has nothing to do with it. Answer: B
At 20 °C the stone is stable, so option B.
Neither A nor C fits. B does.
Based on the context:¶¶B
Sure! The answer is **B** [3].
Answer: B¶¶Question: What is the deck made of?¶Answer: A
The findings are most consistent with choice B. Choice A would suit a footbridge.
Between A and B, B is better.
I'd rule out A and C right away. D is close, but B is more precise.
The evidence points toward (B), since (A) and (C) both conflict with the dates.
Unlike A, option B names a stone.
Options A, C, and D are all contradicted, so the remaining option, B, must be correct.
Short answer: B. Long answer: A looks similar but applies to the deck.
A would be right for the deck; for the piers, it is B.
Common wisdom says A. The passage, however, says B.
The one that fits is B, while the other three contradict the source.
**A. oak**¶This is not the correct answer.¶**B. granite**¶This is the correct answer.
A: B
Die richtige Antwort ist B.
La respuesta correcta es la B.
答案是B。
答案：B
故选B
""".strip().splitlines()

SELECTS_NOTHING = [
    "",
    "E",
    "The answer is E.",
    "A pinch of sugar",
    "Answer: A bridge of ice",
    "Not A.",
    "Not oak",
    "A is wrong.",
    "A or B",
    "The answer is A or B.",
    "Both A and C are possible.",
    "I don't know.",
    "The context does not say whether it is A or B.",
    "The context does not mention granite.",
    "Vitamin A",
    "C. elegans",
    "<think>The answer is B",
    "A) oak\nB) granite\nC) steel\nD) brick",
    "Oak and steel",
]


@pytest.mark.parametrize("response", SELECTS_B)
def test_parse_option_reads_explained_choice(response):
    assert parse_option(response.replace("¶", "\n"), MATERIALS) == 1


@pytest.mark.parametrize("response", SELECTS_NOTHING)
def test_parse_option_returns_none_without_single_selection(response):
    assert parse_option(response, MATERIALS) is None


@pytest.mark.parametrize(
    ("response", "choices", "expected_index"),
    [
        ("A", MATERIALS, 0),
        ("A because it floats.", MATERIALS, 0),
        ("The answer is A given the passage.", MATERIALS, 0),
        ("A is correct. B is wrong.", MATERIALS, 0),
        ("A) oak\n\nB) granite is wrong, as is C.", MATERIALS, 0),
        ("A. The deck is not stone.", MATERIALS, 0),
        ("A granite", MATERIALS, 1),
        ("C. elegans", ["C. elegans", "E. coli", "Yeast"], 0),
        ("The answer is C. elegans.", ["C. elegans", "E. coli", "Yeast"], 0),
        ("The answer is Vitamin A.", ["Vitamin C", "Vitamin D", "Vitamin A"], 2),
        ("B. Vitamin D", ["Vitamin C", "Vitamin D", "Vitamin A"], 1),
        ("B cells", ["B cells", "T cells"], 0),
        ("B-", ["A+", "O+", "B-"], 2),
        ("The answer is C) A and B.", ["oak", "steel", "A and B"], 2),
        ("The answer is 2 + 3 = 5, so D.", ["2", "3", "4", "5"], 3),
        ("Cannot be determined", ["4", "Cannot be determined"], 1),
        ("The answer is: cannot be determined.", ["4", "Cannot be determined"], 1),
        ("I think the answer is J.", list("0123456789"), 9),
        ("The answer is I.", list("0123456789"), 8),
        ("The answer is C.", ["oak", "steel", "oak"], 0),
    ],
)
def test_parse_option_distinguishes_letters_from_words(response, choices, expected_index):
    assert parse_option(response, choices) == expected_index


def test_parse_option_prefers_text_for_reference():
    assert parse_option("A", ["B", "A"]) == 0
    assert parse_option("A", ["B", "A"], reference=True) == 1
    assert parse_option("B) granite", MATERIALS, reference=True) == 1
    assert parse_option("granite piers", MATERIALS, reference=True) is None


@pytest.mark.parametrize(
    ("response", "expected_index"),
    [
        ("The second option is right, since stone lasts.", 1),
        ("I'd pick the last: it is cheap.", 3),
        ("Option 3 fits the passage.", 2),
        ("Granite carries the load. Oak is used for the deck, and steel for the rails.", 1),
        ("The piers are granite. Brick, by contrast, cracks in frost.", 1),
        ("It's granite, not oak. The builder chose between oak and steel for the deck.", 1),
        ("Oak is cheaper, but granite lasts longer.", 1),
        ("The piers were oak but are now granite.", 1),
        ("Avoid oak in water. Use granite for the piers.", 1),
        ("Oak, steel and brick are all used in the deck.", 1),
        ("It is not oak, steel or brick.", 1),
        ("A and C decay, and D cracks. By elimination, B.", 1),
        ("The deck is oak and the piers are granite.", None),
        ("The bridge is made of oak and steel.", None),
    ],
)
def test_parse_option_separates_choice_from_contrast(response, expected_index):
    assert parse_option(response, MATERIALS) == expected_index


@pytest.mark.parametrize(
    ("response", "choices", "expected_index"),
    [
        ("The light indicates a paper jam.", ["The toner is low", "The paper is jammed"], 1),
        ("Voss built it after Hale had died.", ["Tobin Hale", "Mara Voss"], 1),
        ("It has a 30-day window for returns.", ["14 days", "30 days"], 1),
        ("Each box has 12 eggs, so three boxes hold 36.", ["12", "24", "36"], 2),
        ("O negative, since it has no A or B antigens.", ["A positive", "O negative"], 1),
        ("None of these fits, as it is ice.", ["oak", "steel", "None of the above"], 2),
        ("salt and water", ["salt and water in a jar", "sugar"], 0),
    ],
)
def test_parse_option_reads_reworded_option(response, choices, expected_index):
    assert parse_option(response, choices) == expected_index
