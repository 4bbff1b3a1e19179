"""Gives the latent kernel wild indices and wild plans, for compute-sanitizer to watch.

python -m tests.cuda.kernels.exercise_latent
"""

import random

import torch

from tests.cuda.kernels.test_latent import FORMS, STEPS, check_top_k, stepped
from tests.support import random_inputs

WILD = [-(2**31), -65, -1, 0, 1, 3, 64, 130, 2049, 3003, 3004, 1 << 20, 2**31 - 1]


def exercise(fields):
    """Wrong values on the device must reach no memory outside the call's own, or the next step."""
    rng = random.Random(0)

    def wild(*shape):
        values = rng.choices(WILD, k=torch.Size(shape).numel())
        return torch.tensor(values, dtype=torch.int32).view(shape).cuda()

    engine, _ = stepped(fields, *STEPS["speculative"])
    has_indices, rows = engine.backend.spec.has_key_indices, engine.room.tokens
    q, _, _, sinks = random_inputs(engine.backend, (rows,), (0,))
    for spoilt in (None, *engine.tensors.values()):
        engine.fill(*STEPS["speculative"])
        if spoilt is not None:
            spoilt.copy_(wild(*spoilt.shape).sort().values)
        engine.plan.refresh()
        for count in (rows, 2):  # also fewer than the step has
            given = {"key_indices": wild(count, 300)} if has_indices else {}
            engine.plan.run(q[:count].clone(), None, None, engine.cache, sinks=sinks, **given)
    batch = engine.fill(*STEPS["speculative"])
    engine.plan.refresh()
    check_top_k(engine, batch, 300) if has_indices else engine.check(batch, rows)


if __name__ == "__main__":
    for form in ("top-128", "top-20", "top-fp8", "128", "16"):
        exercise(FORMS[form])
        print(f"{form}: every result is right", flush=True)
