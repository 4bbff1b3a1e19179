"""Which specs go to the latent kernel, and what it can do for them."""

from functools import cache

from accel import AttentionSpec
from accel.plugin import HALF_DTYPES, Capabilities, Feature, Layout
from accel_cuda.kernels.sm90.latent.traits import HEAD_SIZES, VALUE_SIZE


def serves(spec: AttentionSpec) -> bool:
    """Whether the spec is this kernel's to take or refuse."""
    return spec.value_head_size == VALUE_SIZE and (spec.latent or spec.head_size == VALUE_SIZE)


@cache
def capabilities(plans_on_device: bool) -> Capabilities:
    return Capabilities(
        packages=("nvrtc",),
        capabilities=("9.0",),
        layouts=(Layout.PAGED,),
        dtypes=HALF_DTYPES,
        head_sizes=HEAD_SIZES,
        max_group_size=128,
        features=(
            *(Feature.LATENT, Feature.KEY_INDICES, Feature.OTHER_VALUE_SIZE, Feature.DEVICE_VALUES),
            *(Feature.SOFTCAP, Feature.SINKS, Feature.LSE, Feature.FP8_CACHE, Feature.INT8_CACHE),
        ),
        plans_on_device=plans_on_device,
    )
