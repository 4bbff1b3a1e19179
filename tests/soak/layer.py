"""Many steps of one spec, so that each compile is worth its time."""

import random
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch

import accel
from accel.attn.dispatch.select import why_not
from accel.errors import BuildError, one_line
from tests.soak.call import Call
from tests.soak.draws import draw_spec, draw_step

OURS = ("HOPPER_ATTN", "AMPERE_ATTN", "TRITON_ATTN", "CPU_ATTN")
AUTOMATIC = "auto"
MAX_SPECS = 100_000


class Layer(NamedTuple):
    seed: int
    number: int
    steps: Sequence[int]
    large_share: float
    asked: list[str] | None

    def spec(self):
        dtypes = [torch.bfloat16] * 6 + [torch.float16] * 3 + [torch.float32]
        return draw_spec(random.Random(f"{self.seed} {self.number}"), dtypes)

    def backends(self):
        platform, spec = accel.current_platform, self.spec()
        machine = platform.get_machine()
        order = platform.attention_order(machine, spec)
        able = [*(each.name for each in order if not why_not(each, machine, spec)), AUTOMATIC]
        asked = self.asked or [name.lower() for name in (*OURS, AUTOMATIC)]
        return [name for name in able if name.lower().startswith(tuple(asked))]


def layers_for(first, pattern):
    for number in range(MAX_SPECS):
        layer = first._replace(number=number)
        if re.search(pattern, str(layer.spec())) and layer.backends():
            yield layer
    raise SystemExit("too few specs have that pattern and one of those backends")


@torch.inference_mode()
def soak(layer, raises=False):
    """How many calls of each backend were right, and each backend's first failure."""
    platform, spec = accel.current_platform, layer.spec()
    reference = platform.get_attn_backend(spec, "REFERENCE")
    backends = {
        name: platform.get_attn_backend(spec, None if name == AUTOMATIC else name)
        for name in layer.backends()
    }
    passed, faults = Counter(), []
    for number in layer.steps:
        rng = random.Random(f"{layer.seed} {layer.number} {number}")
        step = draw_step(rng, spec, layer.large_share)
        call, state = Call(reference, step, rng), rng.getstate()
        for name, backend in list(backends.items()):
            rng.setstate(state)  # so that a backend's call does not depend on the others
            try:
                call.check(backend)
                passed[name] += 1
            except Exception as error:
                if _is_refusal(name, error):
                    continue
                if raises:
                    raise
                again = f"--seed {layer.seed} --large {layer.large_share} --backends {name}"
                fault = f"{again} --again {layer.number}:{number}\n  {one_line(error)}"
                faults.append(f"{fault}\n  {str(step)[:600]}")
                del backends[name]
                try:
                    platform.synchronize()
                except RuntimeError:  # the device is lost to this process
                    raise SystemError(faults[-1]) from None
    platform.empty_cache()
    return passed, faults


def _is_refusal(name, error):
    """A named backend may refuse a mask or a cache. Automatic choice may refuse nothing."""
    is_refusal = isinstance(error, accel.UnsupportedError) and not isinstance(error, BuildError)
    return is_refusal and name != AUTOMATIC
