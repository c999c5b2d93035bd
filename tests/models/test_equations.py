"""The paper's equations, written again with plain loops over floats."""

import math
from itertools import combinations

import numpy as np
import pytest
import torch
from pytest import approx

from knot.features.extractor import count_features
from knot.models.batches import Example, collate_examples
from knot.models.heads import CoverageHead, Factors, compute_noisy_or
from knot.models.network import Network
from knot.training.losses import (
    compute_entropy_loss,
    compute_listwise_loss,
    compute_losses,
    compute_pair_loss,
)

WIDTH = 16


def compute_sigmoid(x):
    return 1 / (1 + math.exp(-x))


def compute_softmax(values, temperature=1.0):
    powers = [math.exp(value / temperature) for value in values]
    return [power / sum(powers) for power in powers]


def apply_linear(layer, state):
    return (layer.weight.detach().numpy() @ state + layer.bias.detach().numpy()).tolist()


def create_random_example(units, subsets, seed, features=13):
    rng = torch.Generator().manual_seed(seed)
    removed = torch.rand(subsets, units, generator=rng) < 0.5
    removed[0], removed[1] = False, True
    return Example(
        torch.randn(units, WIDTH, generator=rng),
        torch.randn(units, features, generator=rng),
        removed,
        torch.rand(subsets, generator=rng),
        torch.rand(units, generator=rng),
    )


def create_network(settings):
    torch.manual_seed(0)
    built = Network(settings, WIDTH).eval()
    for parameter in built.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return built


@torch.no_grad()
def test_equations_14_to_24(config):
    model, one = (
        create_network(config("model=paper", "model.rho=0.3").model),
        create_random_example(4, 6, 0),
    )
    contextual = one.embeddings[None]
    for layer in model.layers:
        contextual = layer(contextual)
    states = (contextual[0] + model.eta * model.lexical(one.features)).numpy()
    gates = [compute_sigmoid(apply_linear(model.gate, state)[0]) for state in states]
    coverage = [
        [gate * compute_sigmoid(x) for x in apply_linear(model.head.factors, state)]
        for gate, state in zip(gates, states, strict=True)
    ]
    weights = compute_softmax(model.head.beta.tolist())
    gamma = math.log1p(math.exp(model.head.omega))

    def predict_sensitivity(subset):
        kappa = sum(
            w * (1 - math.prod(1 - coverage[i][r] for i in subset)) for r, w in enumerate(weights)
        )
        return compute_sigmoid(gamma * math.log(kappa / (1 - kappa))) if len(subset) else 0

    ranks = [compute_sigmoid(apply_linear(model.rank, state)[0]) for state in states]
    actual = model(collate_examples([one]))
    assert (len(model.layers), len(weights)) == (3, 30)
    assert actual.gates[0].tolist() == approx(gates, abs=1e-5)
    assert actual.subsets[0].tolist() == approx(
        [predict_sensitivity(np.flatnonzero(r)) for r in one.removed], abs=1e-5
    )
    assert actual.subsets[0, 0] == 0
    assert actual.units[0].tolist() == approx(
        [0.3 * predict_sensitivity([i]) + 0.7 * ranks[i] for i in range(4)], abs=1e-5
    )


def test_equations_19_to_21_match_known_values():
    removed = torch.tensor([[[True, False], [True, True], [False, False]]])
    covered = compute_noisy_or(torch.tensor([[[0.5, 1.0], [0.5, 0.0]]]), removed)
    assert covered[0].numpy() == approx(np.array([[0.5, 1], [0.75, 1], [0, 0]]), abs=1e-5)
    head = CoverageHead(1, 2).requires_grad_(False)
    head.factors.weight.zero_()
    head.factors.bias.zero_()
    head.omega.fill_(math.log(math.e**2 - 1))
    # Each unit covers a half of each factor, and gamma = 2 squares the odds: 3 becomes 9.
    subsets, _ = head(torch.zeros(1, 2, 1), torch.ones(1, 2), removed)
    assert subsets[0].tolist() == approx([0.5, 0.9, 0])


@torch.no_grad()
def test_equation_41(config):
    model, one = create_network(config("model=no_latent").model), create_random_example(4, 12, 1)
    model.head.pair[-1].weight.mul_(0.2)
    model.head.effect.bias.add_(1)
    batch = collate_examples([one])
    states, actual = model.compute_states(batch)[0], model(batch)
    z = actual.gates[0].tolist()

    def compute_pair_term(i, j):
        a, b = states[i], states[j]
        return float(model.head.pair(torch.cat([a, b, (a - b).abs(), a * b])))

    expected = []
    for subset in map(np.flatnonzero, one.removed):
        total = sum(
            z[i] * compute_sigmoid(apply_linear(model.head.effect, states[i].numpy())[0])
            for i in subset
        )
        for i, j in combinations(subset, 2):
            total += (
                (compute_pair_term(i, j) + compute_pair_term(j, i)) / 2 * math.sqrt(z[i] * z[j])
            )
        expected.append(min(1, max(0, total)))
    assert sum(0 < value < 1 for value in expected) > 3
    assert actual.subsets[0].tolist() == approx(expected, abs=1e-5)


def test_equations_12_25_to_29_39_and_40(config):
    settings = config("model=paper").model
    examples = [
        create_random_example(4, 5, 0),
        create_random_example(2, 3, 1),
        create_random_example(1, 2, 2),
        create_random_example(3, 4, 3),
    ]
    examples[3].hints.fill_(0.5)
    batch = collate_examples(examples)
    prediction = create_network(settings)(batch)
    errors, listwise, pairwise, entropy, gates = [], [], [], [], []
    for b, one in enumerate(examples):
        n, hints = len(one.hints), one.hints.tolist()
        scores = prediction.units[b, :n].tolist()
        errors += [
            (prediction.subsets[b, s].item() - y) ** 2 for s, y in enumerate(one.labels.tolist())
        ]
        gates.append(np.mean(prediction.gates[b, :n].tolist()))
        target, given = compute_softmax(hints, 0.1), compute_softmax(scores, 0.1)
        if n > 1:
            entropy.append(-sum(p * math.log(p) for p in given) / math.log(n))
        if pairs := [(i, j) for i in range(n) for j in range(n) if hints[i] > hints[j]]:
            listwise.append(sum(p * math.log(p / q) for p, q in zip(target, given, strict=True)))
            gaps = {(i, j): min(1, max(1e-4, hints[i] - hints[j])) for i, j in pairs}
            pairwise.append(
                np.mean([max(0, 0.1 * gaps[i, j] - scores[i] + scores[j]) for i, j in pairs])
            )
    cf, unit, pair, ent, gate = map(np.mean, (errors, listwise, pairwise, entropy, gates))
    total = cf + 0.2 * unit + 0.2 * pair + 0.005 * ent + 5e-5 * gate
    actual = {
        name: term.item() for name, term in compute_losses(prediction, batch, settings.loss).items()
    }
    expected = {"cf": cf, "unit": unit, "pair": pair, "entropy": ent, "gate": gate, "loss": total}
    assert min(expected.values()) > 0
    assert actual == approx(expected, rel=1e-5)


def test_losses_match_known_values():
    unit_mask, flat = torch.ones(1, 2, dtype=torch.bool), torch.tensor([[0.5, 0.5]])
    hints = torch.tensor([[math.log(3), 0.0]])
    assert compute_listwise_loss(flat, hints, unit_mask, 1.0) == approx(
        0.75 * math.log(1.5) + 0.25 * math.log(0.5)
    )
    assert compute_pair_loss(
        torch.tensor([[0.2, 0.5]]), torch.tensor([[0.9, 0.4]]), unit_mask, 0.1
    ) == approx(0.35)
    assert (
        compute_pair_loss(hints, flat, unit_mask, 0.1)
        == compute_listwise_loss(hints, flat, unit_mask, 0.1)
        == 0
    )
    assert compute_entropy_loss(flat, unit_mask, 0.1) == approx(1)


@pytest.mark.parametrize("variant", ["default", "paper", "no_latent", "no_gate"])
@torch.no_grad()
def test_network_is_invariant_to_padding_and_unit_order(config, variant):
    settings = config(f"model={variant}").model
    model, one = create_network(settings), create_random_example(3, 4, 0, count_features(settings))
    unbatched = model(collate_examples([one]))
    batch = collate_examples([create_random_example(9, 7, 1, count_features(settings)), one])
    batch.embeddings[1, 3:] = batch.features[1, 3:] = 99
    batched = model(batch)
    assert batched.subsets[1, :4].tolist() == approx(unbatched.subsets[0].tolist(), abs=1e-5)
    assert batched.units[1, :3].tolist() == approx(unbatched.units[0].tolist(), abs=1e-5)
    flipped = one._replace(embeddings=one.embeddings.flip(0), features=one.features.flip(0))
    assert model(collate_examples([flipped])).units[0].flip(0).tolist() == approx(
        unbatched.units[0].tolist(), abs=1e-5
    )


@pytest.mark.parametrize("variant", ["default", "paper"])
@pytest.mark.parametrize("bias", [100, -100])
def test_saturated_units_give_finite_gradients(config, variant, bias):
    settings = config(f"model={variant}", "model.tokens=false").model
    model, features = create_network(settings), count_features(settings)
    batch = collate_examples(
        [create_random_example(3, 4, 0, features), create_random_example(1, 2, 1, features)]
    )
    for layer in (model.gate, *model.head.children()):
        layer.bias.data.fill_(bias)
    compute_losses(model(batch), batch, settings.loss)["loss"].backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)


def test_two_sided_head_matches_reference_loop():
    rng, units, factors = np.random.default_rng(0), range(4), range(3)
    a, need, rivals, contested = (rng.random(shape) for shape in [(4, 3), 3, 4, 3])

    def predict_sensitivity(removed):
        kept = [i for i in units if i not in removed]
        unopposed = math.prod(1 - rivals[i] for i in kept)
        lost = [
            math.prod(1 - a[i, r] for i in kept) * (1 - math.prod(1 - a[i, r] for i in removed))
            for r in factors
        ]
        return 1 - math.prod(
            1 - need[r] * (1 - contested[r] * unopposed) * lost[r] for r in factors
        )

    subsets = [subset for size in range(5) for subset in combinations(units, size)]
    mask = torch.tensor([[[i in subset for i in units] for subset in subsets]])
    actual = Factors(*(torch.tensor(x)[None] for x in (a, need, rivals, contested)))
    assert actual.compute_sensitivity(mask)[0].tolist() == approx(
        [predict_sensitivity(s) for s in subsets]
    )
