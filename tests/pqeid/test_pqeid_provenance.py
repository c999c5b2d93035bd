import json
import socket
import time
from pathlib import Path

import pytest

import pqeid
from pqeid import Passage

QACC = Path(__file__).parents[3] / "shared/data/qacc/ConflictQA_Dataset-part.json"
FORMATS = ["turtle", "nt", "xml", "json-ld"]
LONG_SUFFIX = (
    " built the Orrin bridge over the northern gorge after the old ferry was lost in a storm."
)
APART, JOINED = ((0,), (1,)), ((0, 1),)


@pytest.fixture(autouse=True)
def block_network(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *a, **k: pytest.fail("network look-up"))


def list_groupings(passages, **options):
    return pqeid.link(passages, **options).family().partitions


@pytest.mark.parametrize(
    ("source", "site"),
    [
        ("https://news.BBC.co.uk/1?a=b", "bbc.co.uk"),
        ("en.wikipedia.org", "wikipedia.org"),
        ("dspace.example.org:13000", "example.org"),
        ("ana.blogspot.com", "ana.blogspot.com"),
        ("https://news.example/1", "news.example"),
        ("http://192.0.2.1/a", "192.0.2.1"),
        ("https://www.例子.中国/a", "例子.中国"),
        ("report.pdf", "report.pdf"),
        ("docs/a.md", "docs/a.md"),
        ("file:///a/b.txt", "file:///a/b.txt"),
        ("Annual Report", "Annual Report"),
        (" ", None),
        (None, None),
    ],
)
def test_registered_domain_returns_site(source, site):
    assert pqeid.registered_domain(source) == site


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("Mara Voss built it.", "The river floods in spring.", [APART]),
        ("Mara Voss built it.", " mara  VOSS built it", [JOINED]),
        ("Jan 7, 2023 ... It spans 1,000 m.", "It spans 1000 m.", [JOINED]),
        ("It spans 1.5 km.", "It spans 15 km.", [APART]),
        ("It fell to -5 degrees.", "It fell to 5 degrees.", [APART]),
        ("In 1961 she" + LONG_SUFFIX, "In 1962 she" + LONG_SUFFIX, [APART]),
        ("Mara Voss" + LONG_SUFFIX, "Tom Reed" + LONG_SUFFIX, [APART, JOINED]),
        ("Mara Voss" + LONG_SUFFIX, "Mara Voss never" + LONG_SUFFIX, [APART, JOINED]),
        ("Mara Voss" + LONG_SUFFIX, "Mara Voss" + LONG_SUFFIX[:60], [JOINED, APART]),
        ("奥林大桥由玛拉建造。", "这条河每年春天都会泛滥。", [APART]),
        ("奥林大桥、由玛拉建造。", "奥林大桥由玛拉建造", [JOINED]),
        ("ข้าว", "ข่าว", [APART]),
        ("بنت مارا الجسر", "يفيض النهر في الربيع", [APART]),
        ("👍", "👎", [APART]),
        ("", "?", [APART]),
    ],
)
def test_link_groups_passages_by_text(first, second, expected):
    assert list(list_groupings([first, second])) == expected


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({"source": "a.one.org"}, {"source": "b.one.org"}, [APART]),
        ({"source": "a.one.org", "claim": "V"}, {"source": "b.one.org", "claim": "v."}, [JOINED]),
        ({"source": "one.org", "claim": "V"}, {"source": "one.org", "claim": "R"}, [APART]),
        ({"source": "one.org", "claim": "V"}, {"source": "two.org", "claim": "V"}, [APART]),
        ({"claim": "V"}, {"claim": "V"}, [APART, JOINED]),
        ({"id": 7}, {"derived_from": [7]}, [JOINED]),
        ({"id": "ab"}, {"primary_sources": "ab"}, [JOINED]),
        ({"id": "a", "claim": "V"}, {"derived_from": ["a"], "claim": "R"}, [APART]),
        ({"derived_from": ["book"]}, {"derived_from": ["book"]}, [APART]),
        ({"derived_from": ["x"], "claim": "V"}, {"derived_from": ["x"], "claim": "V"}, [JOINED]),
        ({"source": float("nan"), "claim": ""}, {"claim": None, "derived_from": None}, [APART]),
    ],
)
def test_link_groups_passages_by_claim_and_source(first, second, expected):
    passages = [{"text": "Voss built it.", **first}, {"text": "It is her work.", **second}]
    assert list(list_groupings(passages)) == expected


@pytest.mark.parametrize(
    ("texts", "answers"),
    [
        (["Voss built it.", "A work of VOSS.", "Reed built it.", "Vosses"], ["Voss", "Reed"]),
        (["是玛拉建的", "玛拉的作品", "是汤姆建的", "一座桥"], ["玛拉", "汤姆"]),
        (["มาราสร้างสะพาน", "ผลงานของมารา", "ทอมสร้าง", "แม่น้ำ"], ["มารา", "ทอม"]),
        (["In New York.", "New York it is.", "In York.", "Far"], ["York", "New York"]),
    ],
)
def test_named_answers_become_claims(texts, answers):
    linkage = pqeid.link([Passage(text, source="one.org") for text in texts], answers=answers)
    assert linkage.reasons == {(0, 1): "the same answer on the same site"}
    assert linkage.family().partitions == (((0,), (1,), (2,), (3,)), ((0, 1), (2,), (3,)))


def test_near_copies_that_name_rival_answers_are_never_merged():
    assert list_groupings(
        ["Voss" + LONG_SUFFIX, "Reed" + LONG_SUFFIX], answers=["Voss", "Reed"]
    ) == (APART,)


def test_summary_does_not_merge_its_two_sources():
    partitions = list_groupings(
        [Passage("A", "a"), Passage("B", "b"), Passage("C", derived_from=("a", "b"))]
    )
    assert set(partitions) == {((0,), (1,), (2,)), ((0, 2), (1,)), ((0,), (1, 2))}


@pytest.mark.parametrize("piece", [" ", "a.", "1,", "\u0315\u0300"])
def test_link_time_is_linear_in_text_source_and_claim(piece):
    def measure_seconds(count):
        text = f"a{piece * count} !"
        start = time.process_time()
        pqeid.link([Passage(text, source=text, claim=text), "b"], answers=[text])
        return time.process_time() - start

    assert measure_seconds(80_000) < 30 * measure_seconds(8_000) + 0.1


def test_constraints_override_text_costs():
    assert list_groupings(["Same.", "Same."], cannot_link=[(0, 1)]) == (APART,)
    passages = [Passage("A", "a", claim="x"), Passage("B", "b", claim="y")]
    assert list_groupings(passages, must_link=[("a", "b")]) == (JOINED,)


@pytest.mark.parametrize(
    ("passages", "options", "message"),
    [
        (list("abc"), {"must_link": [(0, 1), (1, 2)], "cannot_link": [(0, 2)]}, "contradictory"),
        (list("ab"), {"must_link": [("x", 1)]}, "names 'x'"),
        (list("ab"), {"cannot_link": [(0, 2)]}, "below 2"),
        (
            [Passage("A", "a", derived_from=("b",)), Passage("B", "b", derived_from=("a",))],
            {},
            "cycle: '[ab]' from",
        ),
        ([Passage("A", "a", derived_from=("a",))], {}, "cycle: 'a' from 'a'"),
        ([Passage("A", "a"), Passage("B", "a")], {}, "share the id 'a'"),
        ([{"txt": "A"}], {}, "passage 0"),
        ("one passage", {}, "list of passages"),
        (["A"], {"answers": "Voss"}, "list of strings"),
        (["A"] * 501, {}, "limit is 500"),
    ],
)
def test_link_rejects_invalid_passages(passages, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pqeid.link(passages, **options)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.filterwarnings("ignore::DeprecationWarning:rdflib")
def test_prov_round_trip_preserves_passages(format):
    passages = (
        Passage('He said "1961".\n<b>桥</b>', "z 1", "www.one.org", "Voss", (), ("The Gazette",)),
        Passage("007", "https://two.org/a#1", "https://two.org/a%20b", derived_from=("z 1",)),
        Passage("สะพาน"),
        Passage("", "2b", derived_from=("2",)),
    )
    assert pqeid.read_prov(pqeid.write_prov(passages, format), format) == passages


@pytest.mark.filterwarnings("ignore::DeprecationWarning:rdflib")
def test_read_prov_follows_links_through_external_documents():
    document = """
        @prefix prov: <http://www.w3.org/ns/prov#> .
        <https://two.org/b> prov:wasDerivedFrom <urn:x:wire> .
        <urn:x:wire> prov:hadPrimarySource <urn:x:a> .
    """
    input_passages = [
        Passage("A", "urn:x:a"),
        Passage("B", source="https://two.org/b"),
        Passage("C"),
    ]
    passages = pqeid.read_prov(document, passages=input_passages)
    assert passages[1].derived_from == ("urn:x:wire", "urn:x:a")
    assert list_groupings(passages) == (((0, 1), (2,)),)
    with pytest.raises(ValueError, match="derivation cycle"):
        pqeid.read_prov(document + "<urn:x:a> prov:wasDerivedFrom <urn:x:wire> .")


@pytest.mark.filterwarnings("ignore::DeprecationWarning:rdflib")
def test_relative_names_in_prov_are_ids():
    document = "<b> <http://www.w3.org/ns/prov#wasDerivedFrom> <a> ."
    passages = pqeid.read_prov(document, passages=[Passage("A", "a"), Passage("B", "b")])
    assert passages[1].derived_from == ("a",)


@pytest.mark.parametrize(
    "context",
    ["c.jsonld", [{}, "c.jsonld"], {"@import": "c.jsonld"}, {"a": {"@context": "c.jsonld"}}],
)
def test_json_ld_contexts_are_not_fetched(context):
    with pytest.raises(ValueError, match="not fetched"):
        pqeid.read_prov(json.dumps({"@context": context}), "json-ld")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.filterwarnings("ignore::DeprecationWarning:rdflib")
def test_read_prov_raises_value_error_on_invalid_document(format):
    with pytest.raises(ValueError, match=f"cannot read the document as {format}"):
        pqeid.read_prov("not RDF", format)


@pytest.mark.skipif(not QACC.exists(), reason="the QACC file is absent")
def test_qacc_families_are_invariant_to_appended_copy():
    records = [r for r in json.loads(QACC.read_bytes()) if r["secondAnswerExist"] == "A"][:60]
    sizes = []
    for record in records:
        pairs = zip(record["contexts"], record["sources"], strict=True)
        passages = [Passage(text, source=source) for text, source in pairs]
        answers = [str(record["firstAnswer"]), str(record["secondAnswer"])]
        partitions = list_groupings(passages, answers=answers)
        copy = Passage(passages[0].text, source=passages[-1].source)
        assert list_groupings([*passages, copy], answers=answers) == tuple(
            tuple((*unit, len(passages)) if 0 in unit else unit for unit in partition)
            for partition in partitions
        )
        sizes.append(len(partitions))
    assert 0.2 < sum(size > 1 for size in sizes) / len(sizes) < 0.8
