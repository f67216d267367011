"""Selection against a sort, and draws against a model of the stated distribution."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mesh.kernels.decode.sampling import GENERATOR, MAGIC
from mesh.views.api import MeshError, Sampler, Sampling, Tensors
from tests.support.jobs import noise


def generator_of(sampler):
    return int(np.frombuffer(sampler.save(), np.int64)[GENERATOR])


def distribution(logits, request, recent=()):
    """The survivors' ids, ascending, and their probabilities in float64."""
    ids = np.sort(np.argsort(-logits, kind="stable")[: request.candidates])
    values = logits[ids].astype(float)
    for token in list(recent)[::-1][: request.repeat_window]:
        penalised = np.where(values > 0, values / request.repeat_penalty, values * request.repeat_penalty)
        values = np.where(ids == token, penalised, values)
    p = np.exp((values - values.max()) / request.temperature)
    p /= p.sum()
    if 0 < request.top_k < len(p):
        p[p < np.sort(p)[-request.top_k]] = 0
    falling = np.sort(p)[::-1]
    if request.top_p < 1 and falling.sum() >= request.top_p:
        p[p < falling[np.argmax(falling.cumsum() >= request.top_p)]] = 0
    return ids, p / p.sum()


@pytest.mark.parametrize("size", [1, 257, 4097, 50_257, 130_560, 300_007])
def test_selection_is_exact(size, device):
    rising, tensors = np.arange(size, dtype=np.float32), Tensors(device)
    ties = np.array([-np.inf, -1, -0.0, 0.0, 0.0, -0.0], np.float32)[
        (np.abs(noise(1, size)) * 5.99).astype(int)
    ]
    rows = (
        ties,
        np.round(noise(2, size) * 300),
        noise(3, size),
        rising,
        -rising,
        -(rising % 256),
        rising * 0 - np.inf,
    )
    for row in rows:
        for count in {1, min(7, size), min(64, size)}:
            ids, values = tensors.top_k(row, count)
            assert ids.tolist() == np.argsort(-row, kind="stable")[:count].tolist()
            assert values.tobytes() == row[ids].tobytes()


def test_the_generator_is_xorshift32(device):
    sampler, states = Sampler(3, Sampling(seed=1), device=device), []
    for _ in range(3):
        sampler.draw([0, 0, 0])
        states.append(generator_of(sampler))
    assert states == [270369, 67634689, 2647435461]


REQUESTS = st.builds(
    Sampling,
    st.sampled_from([0.3, 1.0, 2.5]),
    st.sampled_from([0, 1, 5, 64]),
    st.sampled_from([0.01, 0.61, 0.93, 1.0]),
    st.sampled_from([0.8, 1.0, 1.7]),
    st.sampled_from([0, 3, 64]),
    st.integers(1, 2**32 - 1),
    candidates=st.sampled_from([1, 9, 64]),
)


@settings(max_examples=40)
@given(REQUESTS, st.sampled_from([1, 6, 257]))
def test_each_draw_is_where_the_running_sum_passes_u(device, request_, size):
    ours, on_cpu, recent = Sampler(size, request_, device=device), Sampler(size, request_), []
    logits = np.round(noise(1, size, bound=3) * 4) / 4
    for _ in range(70):
        ids, p = distribution(logits, request_, recent)
        recent.append(ours.draw(logits))
        u, place = (generator_of(ours) >> 8) / 2**24, ids.tolist().index(recent[-1])
        assert p[place] > 0 and p[:place].sum() - 1e-5 <= u < p[: place + 1].sum() + 1e-5
        assert recent[-1] == on_cpu.draw(logits)


@pytest.mark.parametrize(
    "request_", [Sampling(0.7), Sampling(1.5, top_k=5), Sampling(1.0, top_p=0.8, seed=77)]
)
def test_frequencies_fit_the_distribution(request_):
    logits, draws = noise(1, 257, bound=6), 20_000
    sampler, (ids, p) = Sampler(257, request_), distribution(logits, request_)
    counts = np.bincount([sampler.draw(logits) for _ in range(draws)], minlength=257)[ids[p > 0]]
    expected, freedom = p[p > 0] * draws, (p > 0).sum() - 1
    assert (
        counts.sum() == draws
        and ((counts - expected) ** 2 / expected).sum() < freedom + 5 * (2 * freedom) ** 0.5
    )


def test_greedy_takes_the_raw_argmax_with_no_penalty_and_no_draw(device):
    sampler = Sampler(4, Sampling(temperature=0, repeat_penalty=100, seed=9), device=device)
    assert [sampler.draw([1, 5, 5, 4.9]) for _ in range(3)] == [1, 1, 1] and generator_of(sampler) == 9


def test_infinite_logits_give_a_token(device):
    sampler = Sampler(3, device=device)
    assert sampler.draw([-np.inf, -np.inf, 0]) == 2 and sampler.draw([0, np.inf, 1e38]) == 1


@pytest.mark.parametrize(
    ("request_", "tokens"), [(Sampling(0, end_tokens=(0, 2)), [1, 2]), (Sampling(0, budget=3), [1, 2, 0])]
)
def test_an_end_token_or_the_budget_stops_it(request_, tokens, device):
    sampler, drawn = Sampler(3, request_, device=device), []
    while not sampler.stopped:
        drawn.append(sampler.draw(np.arange(3) == (len(drawn) + 1) % 3))
    assert drawn == tokens
    with pytest.raises(MeshError, match="stopped"):
        sampler.draw([0, 0, 0])


def test_a_saved_state_goes_on_alike_on_any_device(device):
    request, logits = Sampling(repeat_penalty=2.0), noise(1, 9)
    first = Sampler(9, request)
    [first.draw(logits) for _ in range(5)]
    second = Sampler(9, request, device=device, state=first.save())
    assert [first.draw(logits) for _ in range(30)] == [second.draw(logits) for _ in range(30)]


@pytest.mark.parametrize(
    "wrong",
    [
        {"seed": 0},
        {"seed": 2**32},
        {"repeat_window": 65},
        {"end_tokens": (1, 2, 3, 4, 5)},
        {"temperature": float("nan")},
        {"temperature": -1},
        {"temperature": 1e-40},
        {"top_k": 65},
        {"top_p": 0},
        {"top_p": 1.01},
        {"repeat_penalty": float("inf")},
        {"budget": 0},
        {"candidates": 65},
    ],
    ids=str,
)
def test_a_bad_setting_is_refused_by_name(wrong):
    with pytest.raises(MeshError, match=next(iter(wrong))):
        Sampling(**wrong)


def test_bad_logits_and_blocks_are_refused(device):
    sampler = Sampler(3, device=device)
    with pytest.raises(MeshError, match="logit 1 is NaN"):
        sampler.draw([0, np.nan, 0])
    with pytest.raises(MeshError, match="logit 5000 is NaN"):
        Tensors(device).top_k(np.where(np.arange(9000) == 5000, -np.nan, np.inf), 3)
    with pytest.raises(MeshError, match="end token 3"):
        Sampler(3, Sampling(end_tokens=(3,)))
    with pytest.raises(MeshError, match="magic"):
        Sampler(3, state=b"X" + sampler.save()[1:])
    sampler._draws._words[MAGIC] ^= 1
    with pytest.raises(MeshError, match="magic"):
        sampler.draw([0, 0, 0])
