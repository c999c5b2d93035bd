import pytest

from knot.text.response_parser import parse_response

ANSWER = "Voss built the bridge."

CONVERSATIONAL_SENTENCES = """
I looked through the 4 passages you provided.
I searched the knowledge base for you.
I looked into your refund question.
After reviewing the passages, I have an answer.
Good news!
Thank you for contacting support.
Happy to dig deeper if needed.
Let me know!
I can go into more detail if you'd like.
If you want more on Voss, I can look it up.
Does that make sense?
That should cover it.
Good luck with your project!
Don't hesitate to get in touch.
""".strip().splitlines()

CONTENT_SENTENCES = """
I recommend ibuprofen.
We ship on Mondays.
You can cancel at any time.
Contact support to reset it.
I found that the fee is waived.
I checked and your order has shipped.
I'd check the fuse first.
I think so.
Good news, it is free!
Thanks for asking, it costs nothing.
If you want a refund, I need your receipt.
Have you tried restarting the router?
Check the documentation.
""".strip().splitlines()


@pytest.mark.parametrize("sentence", CONVERSATIONAL_SENTENCES)
def test_parse_response_drops_conversational_sentence_beside_answer(sentence):
    assert parse_response(f"{sentence} {ANSWER}\n\n{sentence}").asserted_text == ANSWER


@pytest.mark.parametrize("sentence", CONTENT_SENTENCES)
def test_parse_response_keeps_sentence_with_content(sentence):
    assert parse_response(f"{ANSWER} {sentence}").asserted_text == f"{ANSWER} {sentence}"


def test_parse_response_keeps_conversational_sentence_without_other_statement():
    assert parse_response("Good news!").asserted_text == "Good news!"
