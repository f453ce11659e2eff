"""What the tests of speculative decoding share."""

import torch

from kgen.patcher.engine.speculation import choice, drafter, length

HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "intermediate_size": 64,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}


def always_draft(monkeypatch, *counts):
    """So many tokens in turn. A tiny model's drafts would never pay."""
    launched = []

    def next_count(policy):
        return counts[len(launched) % len(counts)]

    def drawn(self, count, has_q, draw=choice.Choice.draw_noise):
        launched.append(count)
        draw(self, count, has_q)

    monkeypatch.setattr(length.DraftLength, "next", next_count)
    monkeypatch.setattr(choice.Choice, "draw_noise", drawn)


def script_lookup(monkeypatch, sequences, padding, is_wrong):
    """Drafts are the tokens of `sequences`, but for those at positions where `is_wrong`."""
    rows = [row.roll(-int(count)) for row, count in zip(sequences, padding, strict=True)]
    known = torch.nn.functional.pad(torch.stack(rows), (0, 32))
    script = torch.where(is_wrong(torch.arange(known.shape[1]).to(known)), (known + 1) % 7, known).T

    def draft(self, launch, tokens, lengths, count, choose):
        return script.gather(
            0, lengths.clamp(min=0) + torch.arange(count, device=known.device)[:, None]
        )

    monkeypatch.setattr(drafter.Lookup, "draft", draft)


def draft_logits(monkeypatch):
    """A list of the logits of each draft from here on, which then stay out of graphs."""
    seen, draft = [], choice.Choice.draft
    monkeypatch.setattr("kgen.patcher.hf.speculation.steps.pool_for", lambda *_: None)
    monkeypatch.setattr(
        choice.Choice, "draft", lambda *given: seen.append(given[2].clone()) or draft(*given)
    )
    return seen
