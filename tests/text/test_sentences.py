import pytest

from knot.text.sentences import find_sentence_spans, split_sentences


@pytest.mark.parametrize(
    "sentences",
    [
        ["Das Werk wurde am 9. Juli 1902 eröffnet.", "Im Winter ist es zu."],
        ["am 9. Juli 1902"],
        ["Sie ist im 19. Jahrhundert geboren.", "Es war 1871.", "Dann kam der 2. Weltkrieg."],
        ["Das kostet ca. 5 Mio. Euro, d. h. sehr viel.", "Ludwig XIV. war nicht da."],
        ["M. Dupont est né en 50 av. J.-C. à Paris.", "Il est parti."],
        ["La Dra. López vive en EE. UU. desde 1990.", "Es una médica."],
        ["Он родился в 1961 г. в Москве, т. е. давно.", "На ул. Ленина жил проф. Иванов."],  # noqa: RUF001
        ["Most byl otevřen 3. května 1871.", "Karel IV. byl král a je slavný."],
        ["Silta avattiin 3. toukokuuta 1871.", "Se on pitkä ja vanha."],
        ["Most otwarto w 1871 r. przy ul. Długiej.", "Nie jest długi."],
    ],
)
def test_split_sentences_keeps_ordinals_and_abbreviations(sentences):
    assert split_sentences(" ".join(sentences)) == sentences


def test_split_sentences_splits_english_after_number():
    sentences = ["The score was 3.", "May scored in La Paz de la Sierra.", "Die Hard is a film."]
    assert split_sentences(" ".join(sentences)) == sentences


def test_find_sentence_spans_returns_character_offsets():
    assert find_sentence_spans(" Café 😀.  Two \ud800.\n\nThree ") == [(1, 8), (10, 16), (18, 23)]


def test_split_sentences_accepts_no_break_space_before_period():
    text = "It lacks vitamin A\u00a0. Carrots have it."
    assert " ".join(split_sentences(text)) == text


def test_split_sentences_is_unaffected_by_window_boundaries():
    sentences = [f'She said "item {index}" (twice) today.' for index in range(1200)]
    assert split_sentences(" ".join(sentences)) == sentences
