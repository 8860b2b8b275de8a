import pytest
import torch
from scipy.stats import chi2_contingency, chisquare
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from eyrie.models.sampling import SamplingMetadata, sample

LOGITS = torch.randn(30, generator=torch.Generator().manual_seed(0))
DRAWS = 20_000


def draw_many(logits, temperature=1.0, top_p=1.0, top_k=0, min_p=0, seed=0, count=DRAWS):
    draw = SamplingMetadata(range(count), temperature, top_p, top_k, seed, min_p)
    return torch.tensor(sample(logits.expand(count, -1), [draw])[0])


@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k", "min_p"),
    [
        *[(1, 1, 0, 0), (0.6, 1, 0, 0), (2, 0.7, 0, 0), (1, 1, 5, 0), (0.8, 0.9, 12, 0)],
        *[(1, 0.999, 1000, 0), (0.7, 1, 0, 0.2), (2, 0.8, 20, 0.5)],
    ],
)
def test_tokens_follow_the_distribution_that_transformers_samples(temperature, top_p, top_k, min_p):
    scores = TemperatureLogitsWarper(float(temperature))(None, LOGITS[None].double())
    scores = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 30)(None, scores))
    chances = MinPLogitsWarper(min_p)(None, scores)[0].softmax(0)
    seen = draw_many(LOGITS, temperature, top_p, top_k, min_p).bincount(minlength=30)
    assert seen[chances == 0].sum() == 0
    assert chisquare(seen[chances > 0], DRAWS * chances[chances > 0]).pvalue > 0.001


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0}, {"temperature": 1e-40}, {"top_k": 1}, {"top_p": 1e-12}, {"min_p": 1}],
    ids=str,
)
def test_extreme_settings_are_greedy(options):
    assert set(draw_many(LOGITS, **options).tolist()) == {int(LOGITS.argmax())}


def test_neighbouring_seeds_and_positions_are_independent():
    first, second = (draw_many(torch.zeros(6), seed=seed) for seed in (1, 2))
    for a, b in (first, second), (first[1:], first[:-1]), (first[1:], second[:-1]):
        assert chi2_contingency((6 * a + b).bincount().view(6, 6)).pvalue > 0.001


def test_a_long_tail_of_rare_tokens_keeps_its_share():
    logits = torch.cat([torch.tensor([50_000.0]).log(), torch.zeros(50_000)])
    assert (draw_many(logits, count=400) > 0).float().mean() == pytest.approx(0.5, abs=0.08)


def test_a_draw_depends_on_its_position_and_not_on_its_neighbours():
    whole = draw_many(LOGITS, seed=9, count=50).tolist()
    draws = [
        SamplingMetadata(range(3), 0, 1, 0, 0),
        SamplingMetadata(range(20, 24), 1.0, 1.0, 0, 9),
    ]
    assert sample(LOGITS.expand(7, -1), draws)[1] == whole[20:24]
