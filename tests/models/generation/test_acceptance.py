"""Sampled drafts keep the target's distribution, and their number follows what is accepted."""

from types import SimpleNamespace

import pytest
import torch
from drafting import always_draft
from support import ROOT

import kgen
from kgen.bench.speculation import accepted_drafts
from kgen.patcher.engine.speculation.choice import Choice, Rule
from kgen.patcher.engine.speculation.length import DraftLength
from kgen.patcher.engine.speculation.workspace import Workspace
from kgen.specs import spec

transformers = pytest.importorskip("transformers")

VOCABULARY, ROWS = 5, 40_000
FILTERS = {"temperature": 0.8, "top_k": 4}
CRITICAL = 51.2  # of chi-square with 24 degrees of freedom, at 0.1%
BROKEN = {
    "every draft is accepted": lambda p, q, drafts, uniform, noise: (
        p,
        q,
        drafts,
        uniform * 0,
        noise,
    ),
    "none is": lambda p, q, drafts, uniform, noise: (p, q, drafts, uniform + 1e9, noise),
    "q is taken as certain": lambda p, q, drafts, *others: (p, (q > 0).float(), drafts, *others),
}


def chi_square(pairs, expected):
    counts = torch.bincount(pairs[0] * VOCABULARY + pairs[1], minlength=VOCABULARY**2).cpu()
    expected = expected.flatten().cpu() * pairs.shape[1]
    return float(((counts - expected) ** 2 / expected.clamp(min=1e-9)).sum())


@pytest.fixture
def sampling(device):
    """The interpreter would take hours, so there it is the definition that `verify` holds it to."""
    if device == "cuda":
        return kgen.jit("sampling", vocab_size=VOCABULARY, dtype="float32", drafts=True)
    found = spec.parse({"family": "sampling", "vocab_size": VOCABULARY, "drafts": True})
    return found.family.harness(found.parameters)


def two_tokens(sampling, device, has_q, change=lambda *same: same):
    """The statistic of the first two tokens of Markov chains, with two drafts in each round."""

    def launch(kernel, *arguments, entry_point="run", **keywords):
        arguments = change(*arguments) if entry_point == "resample" else arguments
        return getattr(sampling, entry_point)(*arguments, **keywords)

    torch.manual_seed(0)
    target, drafter = torch.randn(2, VOCABULARY, VOCABULARY, device=device)
    choice = Choice(
        Rule("", True, FILTERS), Workspace(0, None, target.device), (3, ROWS, VOCABULARY)
    )

    def one_round(last):
        choice.draw_noise(2, has_q)
        ids = [last]
        for index in range(2):
            logits = drafter[ids[-1]]
            ids.append(choice.draft(launch, logits, index, last) if has_q else logits.argmax(-1))
        ids = torch.stack(ids)
        tokens = choice.choose(launch, target[ids], ids[1:], has_q, FILTERS)
        return tokens, choice.accepted(launch, ids[1:], tokens)

    tokens, accepted = one_round(torch.zeros(ROWS, dtype=torch.int64, device=device))
    second = tokens[1].where(accepted > 0, one_round(tokens[0])[0][0])
    scores = transformers.TopKLogitsWarper(4)(None, target / 0.8).softmax(-1)
    return chi_square(torch.stack([tokens[0], second]), scores[0, :, None] * scores)


@pytest.mark.parametrize("has_q", [True, False], ids=["drawn drafts", "certain drafts"])
def test_the_distribution_is_the_targets(has_q, sampling, device):
    assert two_tokens(sampling, device, has_q) < CRITICAL


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_rule_fails_that_test(fault, sampling, device):
    assert two_tokens(sampling, device, True, BROKEN[fault]) > CRITICAL


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["assistant", "lookup"])
def test_generate_draws_from_the_target_in_its_graphs(way, tiny_model, kept_sessions, monkeypatch):
    model, assistant = (tiny_model(vocab_size=VOCABULARY, num_hidden_layers=n) for n in (2, 1))
    ids = torch.tensor([[3, 4, 1, 3]], device="cuda")
    texts = torch.cat([ids.expand(VOCABULARY, -1), torch.arange(VOCABULARY).cuda()[:, None]], 1)
    with torch.no_grad():
        p = (model(texts).logits / 2).softmax(-1)
    always_draft(monkeypatch, 2)
    patch = kgen.patch(model, strict=True)
    options = {"do_sample": True, "temperature": 2.0, "top_k": 0, "eos_token_id": None}
    options |= (
        {"assistant_model": assistant} if way == "assistant" else {"prompt_lookup_num_tokens": 2}
    )
    calls = [model.generate(ids.expand(16, -1), max_new_tokens=2, **options) for _ in range(150)]
    assert chi_square(torch.cat(calls)[:, -2:].T, p[0, -2, :, None] * p[:, -1]) < CRITICAL
    assert patch.checks.keys() == {1, 2}


def policy_for(draft_model=None):
    """Of Llama 8B, on the meta device."""
    from kgen.patcher.decoder import Decoder
    from kgen.patcher.engine import Snapshot
    from kgen.patcher.parts import Binder, table_of
    from kgen.planner import building, config
    from kgen.runtime import features

    def snapshot(name):
        model = building.build(
            config.read(str(ROOT / f"docs/benchmarks/models/{name}.json")), "meta"
        )
        binder = Binder(model, table_of(features.everything(None)))
        decoder = binder.bind(Decoder)
        return Snapshot(decoder, model, {}, None, None, binder.binding.tensors(model)[0], [], None)

    target = SimpleNamespace(model=snapshot("llama-8b"), memory=SimpleNamespace(pagings=[]))
    drafter = SimpleNamespace(
        model=draft_model and snapshot(draft_model),
        most=10,
        longest_pause=2**30,
        lags=bool(draft_model),
    )
    return DraftLength(target, drafter, 1)


def counts_while(policy, accepted, rounds):
    counts = []
    for _ in range(rounds):
        counts.append(policy.next())
        policy.begin(counts[-1])
        policy.record(counts[-1], [min(accepted, counts[-1])])
    return counts


@pytest.mark.parametrize(("draft_model", "share"), [(None, 0.25), ("llama-1b", 0.02)])
def test_drafting_backs_off_to_none_and_comes_back(draft_model, share):
    policy = policy_for(draft_model)
    assert counts_while(policy, 10, 50)[-1] == 10
    wrong = counts_while(policy, 0, 1000)
    assert 0 < sum(wrong[200:]) < share * 800
    assert counts_while(policy, 10, 500)[-1] == 10


def test_an_assistant_that_could_never_pay_is_never_run():
    assert not any(counts_while(policy_for("llama-8b"), 10, 1000))


@pytest.mark.parametrize("tokens", [1, 1.5, 2.8, 6])
def test_the_benchmark_accepts_what_it_is_set_to(tokens):
    counts = accepted_drafts(tokens)
    assert 1 + sum(counts) / len(counts) == pytest.approx(tokens, abs=0.03)


def test_it_seldom_drafts_a_position_that_never_holds():
    counts = counts_while(policy_for("llama-1b"), 3, 300)[100:]
    assert min(counts) == 3 and counts.count(3) > 0.8 * len(counts)
