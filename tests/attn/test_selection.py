"""Limits, names and the pure function that chooses."""

import pytest
import torch

import accel
from accel.attn.capabilities import Capabilities, ChipFamily, Feature, unsupported_reasons
from accel.attn.descriptor import BatchDescriptor, MaskKind, mask_kind
from accel.attn.dispatch.names import resolve_name
from accel.attn.dispatch.select import choose
from accel.machine import Machine, Package
from accel.platform.plugins import backend_names
from tests.attn.fakes import fake_backend
from tests.support import make_spec

MACHINE = Machine(
    platform="cuda",
    device_name="Any name",
    capability=accel.DeviceCapability(8, 9),
    packages=(
        Package("sound"),
        Package("old", "9.9.RC1"),
        Package("odd", "not known"),
        Package("cracked", fault="OSError: no libfoo"),
    ),
)
ANY = {"features": tuple(Feature)}
SHAPE = BatchDescriptor(1, 1, 1)


def lacking(feature):
    return {"features": set(Feature) - {feature}}


@pytest.mark.parametrize(
    ("limits", "fields", "reason"),
    [
        ({"layouts": ["packed", "paged"]}, {}, "takes layout packed or paged, not dense"),
        ({"attn_types": ["encoder"]}, {}, "takes attn_type encoder, not decoder"),
        ({"dtypes": [torch.half]}, {}, "takes dtype float16, not float32"),
        ({"head_sizes": range(8, 65, 8)}, {"value_head_size": 72}, "8 to 64 in steps of 8, not 72"),
        ({"max_group_size": 1}, {}, "not 2"),
        ({"block_size_multiple": 16}, {"layout": "paged", "block_size": 24}, "of 16, not 24"),
        ({"capabilities": ("9.0+",)}, {}, "9.0 or later, not 8.9"),
        ({"capabilities": ("8.0",)}, {}, "8.0, not 8.9"),
        ({"packages": ("sound", "missing")}, {}, "missing is absent"),
        ({"packages": ("missing",), "if_absent": "see"}, {}, "missing is absent (see)"),
        (
            {"packages": ("sound", "old"), "min_version": "9.10"},
            {},
            "9.10 or later, but it is 9.9.RC1",
        ),
        ({"packages": ("old", "odd"), "min_version": "9.9"}, {}, "but it is not known"),
        ({"capabilities": ("12.x", "9.0+", "8.6")}, {}, "8.6 or 9.0 or later, not 8.9"),
        ({"chips": (ChipFamily("N", "name"),)}, {}, "family N, not Any name"),
        ({"max_heads": 3}, {"num_heads": 4}, "up to 3 heads, not 4"),
        (lacking(Feature.WINDOW), {"window": 4}, "windows"),
        (lacking(Feature.SINKS), {"has_sinks": True}, "sinks"),
        (lacking(Feature.LSE), {"return_lse": True}, "return_lse"),
        ({"packages": ("cracked",)}, {}, "installed but broken: OSError: no libfoo"),
        (lacking(Feature.TWO_SIDED_WINDOW), {"attn_type": "encoder", "window": 4}, "window"),
        (lacking(Feature.SOFTCAP), {"softcap": 1}, "softcap"),
        (lacking(Feature.MASK), {"has_mask": True}, "masks"),
        (lacking(Feature.GRADIENTS), {"requires_grad": True}, "gradients"),
        (lacking(Feature.LSE_GRADIENTS), {"requires_grad": True, "has_sinks": True}, "sinks"),
        (lacking(Feature.OTHER_VALUE_SIZE), {"value_head_size": 8}, "value_head_size"),
        (lacking(Feature.NONPOSITIVE_SCALE), {"scale": 0}, "scale"),
    ],
)
def test_each_limit_gives_one_reason(limits, fields, reason):
    spec = make_spec(**{"layout": "dense"} | fields)
    [found] = unsupported_reasons(Capabilities(**ANY | limits), MACHINE, spec)
    assert reason in found
    assert not unsupported_reasons(Capabilities(**ANY), MACHINE, spec)


@pytest.mark.parametrize(
    ("feature", "trait"),
    [
        (Feature.GENERAL_MASK, {"mask": MaskKind.GENERAL}),
        (Feature.DEVICE_VALUES, {"has_device_values": True}),
    ],
)
def test_limits_that_show_only_in_a_call(feature, trait):
    limits, spec = Capabilities(**lacking(feature)), make_spec("dense")
    assert not unsupported_reasons(limits, MACHINE, spec, SHAPE)
    assert len(unsupported_reasons(limits, MACHINE, spec, SHAPE._replace(**trait))) == 1


def test_a_plain_spec_needs_no_feature():
    assert not unsupported_reasons(Capabilities(), MACHINE, make_spec("dense"), SHAPE)
    assert not unsupported_reasons(
        Capabilities(features=[Feature.WINDOW]), MACHINE, make_spec("dense", window=4)
    )


@pytest.mark.parametrize("lengths", [(9, 2), (2, 9)])
def test_a_long_call_is_refused_after_a_short_one_was_taken(lengths):
    spec = make_spec("packed", "encoder_decoder")
    backend = fake_backend("SHORT", max_tokens=8)(spec, torch.device("cpu"), MACHINE)
    assert backend.plan(accel.Batch(query_lens=[8], kv_lens=[8])).backend_name == "SHORT"
    with pytest.raises(accel.UnsupportedError, match="up to 8 tokens"):
        backend.plan(accel.Batch(query_lens=lengths[:1], kv_lens=lengths[1:]))


def test_kinds_of_mask():
    keys = torch.ones(2, 1, 1, 5, dtype=torch.bool)
    masks = None, keys, keys.expand(2, 4, 3, 5), keys.repeat(1, 1, 3, 1), keys.float()
    assert list(map(mask_kind, masks)) == ["none", "keys", "keys", "general", "general"]


def test_sizes_round_up_to_powers_of_two():
    assert BatchDescriptor(0, 1, 2).rounded() == BatchDescriptor(1, 1, 2)
    assert BatchDescriptor(3, 64, 65, has_capacity=True).rounded() == BatchDescriptor(
        4, 64, 128, has_capacity=True
    )


ORDER = (
    fake_backend("LOSSY", by_name_only=True),
    fake_backend("PICKY", capabilities=("9.0+",), dtypes=[torch.half]),
    fake_backend("FIRST"),
    fake_backend("GRAPHS", capture=True),
    fake_backend("LAST"),
)


def test_the_first_without_objection_wins_and_every_reason_is_kept():
    verdict = choose(make_spec("paged"), MACHINE, ORDER)
    assert (verdict.chosen, verdict.basis) == ("FIRST", "the platform's order")
    assert [len(candidate.reasons) for candidate in verdict.candidates] == [1, 2, 0, 0, 0]
    assert "LOSSY: runs only by name" in str(verdict)


def test_measurements_beat_the_order_but_not_the_limits():
    times = {"LOSSY": 1, "PICKY": 2, "LAST": 3, "FIRST": 4, "GONE": 0.5}
    verdict = choose(make_spec("paged"), MACHINE, ORDER, SHAPE, times)
    assert (verdict.chosen, verdict.basis) == ("LAST", "measured speed")


def test_a_capacity_prefers_a_backend_that_can_be_captured():
    shape = SHAPE._replace(has_capacity=True)
    assert choose(make_spec("paged"), MACHINE, ORDER, shape, {"LAST": 1}).chosen == "GRAPHS"


def test_supports_attn_type_follows_the_limits():
    backend = fake_backend("FAKE", attn_types=["decoder"])
    assert [backend.supports_attn_type(kind) for kind in accel.AttentionType] == [
        True,
        False,
        False,
    ]
    with pytest.raises(accel.InvalidInputError, match="attn_type"):
        backend.supports_attn_type("cross")


OFFERED = ("FLASH_ATTN", "FLASH_ATTN_HUB", "PLUGIN")


def test_names_as_people_type_them():
    typed = " flash-attn ", "Flash", "flash_attn_hub", "plugin_attn"
    names = [resolve_name(text, OFFERED, "cuda", backend_names) for text in typed]
    assert names == ["FLASH_ATTN", "FLASH_ATTN", "FLASH_ATTN_HUB", "PLUGIN"]


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("flsh", accel.InvalidInputError, "did you mean FLASH_ATTN"),
        (3, accel.InvalidInputError, "must be a string"),
        ("ascend-fia", accel.UnsupportedError, "ASCEND_FIA is not available.*has FLASH_ATTN"),
    ],
)
def test_names_that_cannot_be_served(text, error, message):
    with pytest.raises(error, match=message):
        resolve_name(text, OFFERED, "cuda", backend_names)
