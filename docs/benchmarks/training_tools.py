"""What the benchmarks of training share: times beside peers, and loss curves."""

import copy
from functools import partial

import torch

import kgen
from kgen.runtime import timing
from kgen.tune.turns import gpu_turn

DEVICE = "cuda"


def gradients(forward, leaves, incoming=None):
    return torch.autograd.grad(forward(), leaves, incoming)


def compare(title, steps, rounds):
    """Each step returns its gradients, which are first held against those of the first step."""
    errors = _errors(steps)
    with gpu_turn():
        peaks = {name: _peak_mib(step) for name, step in steps.items()}
        clocks = {name: partial(timing.idle_call_us, step) for name, step in steps.items()}
        times = timing.interleaved(clocks, rounds)
        loops = timing.interleaved({n: partial(_in_a_loop_us, s) for n, s in steps.items()}, 3)
    print(f"{title}, on {torch.cuda.get_device_name()}")
    for name, time in times.items():
        print(
            f"  {name}: {time:.0f} us, {time / times['kgen']:.2f}x kgen's;",
            f"in a loop {loops[name]:.0f} us, {loops[name] / loops['kgen']:.2f}x;",
            f"{peaks[name]:.0f} MiB; off by {errors[name]:.4f}",
        )


def _in_a_loop_us(step, count=3):
    """After a step that lets the host get ahead of the GPU, as it does in training."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    step()
    start.record()
    for _ in range(count):
        step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / count


def _errors(steps):
    """The relative distance of each one's worst gradient."""
    expected, errors = None, {}
    for name, step in steps.items():
        found = step()
        expected = expected or found
        pairs = zip(found, expected, strict=True)
        errors[name] = max(float((a - b).float().norm() / b.float().norm()) for a, b in pairs)
    return errors


def _peak_mib(step):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def compare_curves(title, model, loss_of, autocast, steps, runs=5):
    """Trains a float32 model, and in bfloat16 a copy and a patched copy, on the same batches.

    Training amplifies rounding errors by chance, so each does several runs, on other batches.
    """
    curves, calls = [], 0
    for seed in range(runs):
        wide = copy.deepcopy(model)
        narrow = copy.deepcopy(model) if autocast else copy.deepcopy(model).bfloat16()
        patched = copy.deepcopy(narrow)
        patch = kgen.patch(patched, training=True, strict=True)
        trainings = [(patched, autocast), (narrow, autocast), (wide, False)]
        curves.append(torch.stack([_curve(*each, loss_of, steps, seed) for each in trainings]))
        calls += patch.calls.total()
    ours, theirs, exact = torch.stack(curves, dim=1)
    print(f"{title}, {'under autocast' if autocast else 'in bfloat16'}, {steps} steps of AdamW")
    print(f"  from {exact[:, 0].mean():.3f} to {exact[:, -10:].mean():.3f}; {calls} kernel calls")
    for name, distance in {
        "patched from unpatched": (ours - theirs).abs(),
        "unpatched from float32": (theirs - exact).abs(),
        "patched from float32": (ours - exact).abs(),
    }.items():
        each_run = ", ".join(f"{mean:.5f}" for mean in distance.mean(dim=1))
        print(f"  {name}: {distance.mean():.5f} on average ({each_run})")


def _curve(model, autocast, loss_of, steps, seed):
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4)
    batches, losses = torch.Generator().manual_seed(seed), []
    torch.manual_seed(seed + 1)  # for dropout
    for _ in range(steps):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            loss = loss_of(model, batches)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach().float())
    return torch.stack(losses).cpu()
