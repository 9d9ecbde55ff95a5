"""The parts in which a call shares the GPU. Each must end, with the bits that it gives alone.

The CPU only makes the same calls, as a rehearsal.
"""

from contextlib import nullcontext

import torch
import works
from calls import (
    DEVICE,
    ON_GPU,
    SMALL,
    assert_same_bits,
    garbage,
    head_start,
    layers,
    on_every_variant,
    wait,
    wait_until,
)

import reference as ref

ROUNDS = 4
# Each of these wants all of an H100.
BUSY = [
    (works.attention, 8, 1000, 1000, 8, 2, 128),
    (works.ragged, 40, 6000, 200, 16, 128),
    (works.gemm, 600, 8200, 512, "nvfp4"),
    (works.moe, 2000, 1024, 256, 32, "nvfp4"),
    (works.bsr, 4096, 2048, 1024, 128, 4),
]
# The ways in which blocks share a counter, partial results or a cluster.
CHOICES = {
    "attention": ["queue=2", "splits=3", "splits=8", "balance=2", "balance=2,queue=2"],
    "gemm": ["queue=2", "splits=3", "splits=8"],
    "bsr_matmul": ["queue=2", "cluster=2,queue=2", "cluster=4"],
}


def chain():
    run = layers(3)
    alone = run(wait).view(works.HALF)

    def run_into(out):
        out.copy_(run(lambda: None).view(works.HALF))

    return "layers", works.Work(alone.shape, DEVICE, run_into, None, 0), alone


def try_every_call(tally, trial, copies=1):
    """`trial` takes so many calls of one problem and variant, each with data of its own."""

    def attempt(calls):
        with tally.trying(calls[0][0]):
            assert not any(alone.isnan().any() for *_, alone in calls), "an output is not written"
            trial(*calls)
            tally.counts["problems"] += 1

    def choices(problem):
        return CHOICES[works.OPERATOR_OF[problem[0]]]

    sources = (on_every_variant(tally, SMALL + BUSY * ON_GPU, choices) for _ in range(copies))
    with garbage():
        for calls in zip(*sources, strict=True):
            attempt(calls)
    attempt([chain() for _ in range(copies)])


def run_in(places, call):
    name, work, alone = call
    outs = work.poisoned(ROUNDS if ON_GPU else 1)
    for place in places:
        outs.fill_(ref.NAN)
        wait()
        with place():
            head_start()
            for out in outs:
                work.run(out)
            if ON_GPU:
                wait_until(torch.cuda.current_stream().query, f"{name} did not end")
        assert_same_bits(outs, alone)


def rehearse(tally, copies=1):
    try_every_call(tally, lambda *calls: run_in([nullcontext], calls[-1]), copies)


def crowded(tally):
    """A first run on the free GPU loads the kernels and gets the memory, which may wait for all."""
    if not ON_GPU:
        return rehearse(tally)
    from sms import Crowd

    crowd = Crowd()
    with torch.cuda.stream(torch.cuda.Stream()):
        try_every_call(tally, lambda call: run_in([nullcontext, crowd], call))
    tally.counts["free SMs"] = len(crowd.spared)


def green(tally):
    if not ON_GPU:
        return rehearse(tally)
    from sms import Green

    context = Green()
    try_every_call(tally, lambda call: run_in([context.by_stream, context.as_current], call))
    tally.counts["SMs"] = context.sms


def run_at_once(streams, calls, outs, milliseconds):
    """Whether all calls were queued before any began, and each stream began before either ended."""
    head_start(milliseconds)
    gate, starts, ends = torch.cuda.current_stream().record_event(), [], []
    for stream, (_, work, _), own in zip(streams, calls, outs, strict=True):
        stream.wait_event(gate)
        starts.append(stream.record_event(torch.cuda.Event(enable_timing=True)))
        with torch.cuda.stream(stream):
            for out in own:
                work.run(out)
        ends.append(stream.record_event(torch.cuda.Event(enable_timing=True)))
    queued = not gate.query()
    wait_until(lambda: all(end.query() for end in ends), f"two of {calls[0][0]} did not end")
    return queued and all(start.elapsed_time(end) > 0 for start in starts for end in ends)


def pairs(tally):
    """On the free GPU, and then beside the crowd, where small calls also contend for SMs."""
    if not ON_GPU:
        return rehearse(tally, 2)
    from sms import Crowd

    crowd, (own, *streams) = Crowd(), [torch.cuda.Stream() for _ in range(3)]

    def trial(*calls):
        outs = [work.poisoned(ROUNDS) for _, work, _ in calls]
        for place in nullcontext, crowd:
            for milliseconds in 2, 8, 32, 128:
                for out in outs:
                    out.fill_(ref.NAN)
                wait()
                with place():
                    met = run_at_once(streams, calls, outs, milliseconds)
                for out, (*_, alone) in zip(outs, calls, strict=True):
                    assert_same_bits(out, alone)
                if met:
                    break
            assert met, "the two never ran at once"

    with torch.cuda.stream(own):
        try_every_call(tally, trial, 2)
