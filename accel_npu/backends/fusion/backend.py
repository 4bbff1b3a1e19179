from functools import partial

import torch

from accel import UnsupportedError
from accel.plugin import (
    HALF_DTYPES,
    AttentionImpl,
    AttentionInputs,
    AttentionMetadata,
    BatchDescriptor,
    Capabilities,
    DenseKernel,
    Feature,
    Layout,
    PagedImpl,
    Result,
    SdpaBackend,
)
from accel_npu.backends.base import MAX_HEADS, MAX_TOKENS, AscendBackend
from accel_npu.backends.fusion import dense
from accel_npu.backends.fusion.packed import PackedImpl
from accel_npu.device.machine import FUSED_CHIPS
from accel_npu.device.vendor import is_capturing


class FusionBackend(AscendBackend):
    name = "ASCEND_FUSION"
    capabilities = Capabilities(
        chips=FUSED_CHIPS,
        dtypes=(*HALF_DTYPES, torch.float32),
        head_sizes=range(1, 769),
        max_heads=MAX_HEADS,
        max_tokens=MAX_TOKENS,
        features=(
            Feature.WINDOW,
            Feature.TWO_SIDED_WINDOW,
            Feature.SINKS,
            Feature.LSE,
            Feature.MASK,
            Feature.GENERAL_MASK,
            Feature.GRADIENTS,
            Feature.OTHER_VALUE_SIZE,
            Feature.DEVICE_VALUES,
            Feature.UNALIGNED_CACHE,
        ),
    )

    def build_dense(self, descriptor: BatchDescriptor) -> DenseKernel:
        return self._dense

    def build_varlen(self, metadata: AttentionMetadata) -> AttentionImpl:
        if self.spec.layout is Layout.PACKED:
            return self.uncapturable(PackedImpl(metadata))
        # The operator has no block table, so keys are gathered a few sequences at a time.
        attend = partial(dense.attend, self.spec)
        return self.uncapturable(PagedImpl(metadata, attend, SdpaBackend.gather_bytes))

    def _dense(self, inputs: AttentionInputs) -> Result:
        if is_capturing():
            raise UnsupportedError(self.capture_refusal)
        return dense.attend(self.spec, inputs)
