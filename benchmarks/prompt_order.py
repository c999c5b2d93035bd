"""Count a teacher's correct answers with the question after the units, and before them."""

from comparing import create_parser, load_records, print_table_row

from knot import LocalTeacher
from knot.teachers.prompts import SHORT
from knot.text.tokenization import contains_phrase

QUESTION_FIRST = (
    "Answer the question from the context. Give only the answer, in a few words.\n\n"
    "Question: {question}\n\nContext:\n{context}\n\nAnswer:"
)


def count_correct_answers(teacher, records):
    """An answer is correct if it contains a reference."""
    requests = [*teacher.build_requests(record, [[]]) for record in records]
    replies = teacher.try_complete(requests)
    return sum(
        any(contains_phrase(getattr(reply, "text", ""), text) for text in record.references)
        for record, reply in zip(records, replies, strict=True)
    )


def main():
    options = create_parser(__doc__).parse_args()
    records = load_records(options)
    for name, prompt in {"question last": SHORT, "question first": QUESTION_FIRST}.items():
        teacher = LocalTeacher(options.model, prompt=prompt, dtype="float32")
        print_table_row(name, f"{count_correct_answers(teacher, records)} of {len(records)}")


if __name__ == "__main__":
    main()
