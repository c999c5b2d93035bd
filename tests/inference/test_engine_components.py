import threading

import numpy as np
import pytest
import torch

from knot.inference.kv_cache import build_slot_layout, is_visible
from knot.inference.linear import apply_linear, optimize_linear_layers
from knot.inference.pipeline import run_pipelined
from knot.inference.prefix_tree import pack_sequences
from knot.inference.protocol import has_trailing_loop
from knot.inference.speculative import DraftProposer
from knot.inference.transfer import iter_overlapped

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        ([7] * 255, False),
        ([7] * 256, True),
        ([1, 2, *[3, 4, 5] * 86], True),
        ([*[3, 4, 5] * 86, 6], False),
        (list(range(300)) * 2, False),
        ([*list(range(300)) * 3][1:], False),
        ([9, *list(range(300)) * 3], True),
    ],
)
def test_loop_needs_256_tokens_and_three_repeats(ids, expected):
    assert has_trailing_loop(ids) == expected


def test_proposer_drafts_from_the_reference_and_then_by_prompt_lookup():
    proposer = DraftProposer(prompt_ids=[1, 2, 3, 4, 5, 9, 3, 8], reference_ids=[6, 7, 7, 7])
    assert proposer.propose_tokens([6], max_lookup_tokens=0) == [7, 7, 7]
    assert proposer.propose_tokens([2, 3], max_lookup_tokens=2) == [4, 5]
    assert proposer.propose_tokens([0], max_lookup_tokens=2) == []


@pytest.mark.parametrize("token_count", [1, 4, 5, 16, 127, 300])
@pytest.mark.parametrize("use_onednn", {False, torch.backends.mkldnn.is_available()})
def test_apply_linear_matches_the_linear_layer(token_count, use_onednn, monkeypatch):
    monkeypatch.setattr("knot.inference.linear._HAS_AVX512_ONEDNN", use_onednn)
    linear, states = torch.nn.Linear(7, 3).requires_grad_(False), torch.randn(token_count, 7)
    assert torch.allclose(apply_linear(linear, states), linear(states), atol=1e-5)


def test_optimize_linear_layers_returns_a_copy_that_shares_the_weights():
    model = torch.nn.Sequential(torch.nn.Linear(7, 3)).requires_grad_(False)
    optimized, states = optimize_linear_layers(model), torch.randn(2, 9, 7)
    assert type(model[0]) is torch.nn.Linear and type(optimized[0]) is not torch.nn.Linear
    assert optimized[0].weight is model[0].weight
    assert optimized.state_dict().keys() == model.state_dict().keys()
    assert torch.allclose(optimized(states), model(states), atol=1e-5)


def test_run_pipelined_orders_layers_propagates_errors_and_restores_the_thread_count():
    initial_thread_count, events = torch.get_num_threads(), []

    def run_batch(batch, sync_layer):
        for layer in range(3):
            events.append((batch, layer))
            sync_layer()
            assert all((earlier_batch, layer) in events for earlier_batch in range(batch))
        return torch.get_num_threads()

    torch.set_num_threads(2)
    try:
        assert run_pipelined(run_batch, range(5), CPU) == [1] * 5
        with pytest.raises(ZeroDivisionError):
            run_pipelined(lambda batch, sync_layer: (1 / batch, sync_layer()), range(5), CPU)
        new_thread = threading.Thread(target=lambda: events.append(torch.get_num_threads()))
        new_thread.start()
        new_thread.join()
        assert events[-1] == torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(initial_thread_count)


@pytest.mark.parametrize(("device", "expected"), [("cpu", "AaBbCc"), ("cuda", "ABaCbc")])
def test_iter_overlapped_starts_the_next_batch_before_waiting_only_on_a_gpu(device, expected):
    events = []

    def start_batch(name):
        events.append(name)
        return name.lower

    for result in iter_overlapped(map(start_batch, "ABC"), torch.device(device)):
        events.append(result)
    assert "".join(events) == expected


def test_prefix_tree_stores_each_prefix_once():
    [tree] = pack_sequences([[1, 2, 4], [5], [1, 2, 3], [1, 2]], max_slots=5)
    assert tree.token_ids.tolist() == [1, 2, 3, 4, 5]
    assert tree.positions.tolist() == [0, 1, 2, 2, 0]
    layout = build_slot_layout(tree)
    queries = layout.get_query_attributes(np.array([3, 4]), None)
    key_slots, unmasked_count = layout.find_keys(queries)
    mask = is_visible(queries[..., None], layout.attributes[:, key_slots])
    assert (key_slots.tolist(), mask.tolist()) == ([0, 1, 3, 4], [[1, 1, 1, 0], [0, 0, 0, 1]])
    assert unmasked_count == 0
    assert layout.find_keys(layout.get_query_attributes(np.array([2, 3]), None))[1] == 2


def test_pack_sequences_starts_a_new_tree_at_max_slots():
    trees = pack_sequences([[1, 2, 4], [1, 2, 3], [7] * 9], max_slots=3)
    assert [tree.node_count for tree in trees] == [3, 3, 9]
