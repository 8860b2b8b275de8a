"""One delta-net layer with random weights, which any backend can run."""

import torch

from eyrie.models.backends.select import select_backend
from eyrie.models.recurrence import DeltaNetParams, Snapshot, StateAccess, StateSpan
from eyrie.models.state_cache import StatePool, StateShape

NUM_SLOTS, MAX_DRAFTS = 12, 5
ODD, PUBLISHED = StateShape(2, 4, 6, 37, 4), StateShape(16, 48, 128, 128, 4)
# The steps of several sequences, which between them use every part of a `StateSpan`.
BATCHES = [
    [
        StateSpan(37, None, 0, checkpoints=[Snapshot(1, 4), Snapshot(20, 5), Snapshot(37, 6)]),
        StateSpan(1, None, 1),
        StateSpan(5, None, 2, num_drafts=3),
    ],
    [
        StateSpan(1 + MAX_DRAFTS, 0, 0, num_drafts=MAX_DRAFTS),
        StateSpan(2, 2, 2, num_replayed=2, num_drafts=1, checkpoints=[Snapshot(1, 7)]),
        StateSpan(2, 5, 3),
        StateSpan(1, 5, 8),
    ],
    [
        StateSpan(3, 0, 0, num_replayed=MAX_DRAFTS, num_drafts=2),
        StateSpan(1, 2, 2),
        *(StateSpan(1, source, slot) for source, slot in [(4, 9), (6, 10), (7, 11)]),
    ],
]


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


def projections(shape, count, seed=0):
    """Every token's `qkvz` and `ba`. The keys are much alike, as a trained model's can be."""
    qkvz = noise(count, shape.num_channels + shape.value_size, seed=seed)
    return 0.5 * qkvz + noise(1, qkvz.shape[1]), 2 * noise(count, 2 * shape.num_value_heads)


def make_delta_net(device_config, shape):
    """A function that runs one batch, and the pool, whose unwritten slots hold NaN."""
    pool = StatePool.allocate(device_config, shape, [0], NUM_SLOTS, MAX_DRAFTS)
    for tensor in pool.matrices[0], pool.inputs[0]:
        tensor.fill_(torch.nan)
    weights = (
        0.5 * noise(shape.kernel_size, shape.num_channels),
        torch.logspace(-2, 2, shape.num_value_heads),  # from long memory to none
        noise(shape.num_value_heads),
        1 + noise(shape.value_dim) / 4,
    )
    params = DeltaNetParams(*(each.to(device_config.device) for each in weights), eps=1e-3)
    runner = select_backend(device_config).make_runner(
        lambda metadata, *inputs: [metadata[0].delta_net(0, params, *inputs)]
    )

    def run(spans, *inputs):
        return runner([StateAccess(pool, spans)], *map(device_config.put, inputs))[0]

    return run, pool


def run_batches(device_config, shape, rounded_to=torch.float32, batches=BATCHES):
    """All the batches' outputs, and the pool afterwards."""
    (run, pool), outputs = make_delta_net(device_config, shape), []
    for seed, spans in enumerate(batches):
        inputs = projections(shape, sum(span.length for span in spans), seed)
        outputs.append(run(spans, *(each.to(rounded_to) for each in inputs)))
    return torch.cat(outputs), pool
