"""diffusers' models after `enable()`, against the same models on torch's attention."""

import inspect
import re
from functools import partial
from itertools import product
from unittest.mock import patch

import diffusers
import torch

import accel
from accel import drop_in
from accel.errors import one_line
from tests.sweep.verdicts import NotBuilt, OwnAttention, agree, built, check_size, outputs

WIDTH, TEXT, SIDE, FRAMES = 32, 6, 8, 1
# The first pattern that matches an argument of the model gives its value.
SIZES = {
    r"(num|n)_(\w+_)?(layers|blocks)|layers_per_block|depth": 1,
    r"(\w+_)?heads": 2,
    r"(\w+_)?head_dim": WIDTH // 2,
    r"(\w+_)?groups": 2,
    r"sample_(size|height|width)": SIDE,
    r"base_dim|(\w+_)?(dim|size|caption_channels)(2|_2|_t5)?(?<!patch_size)(?<!kernel_size)": WIDTH,
}
# For arguments whose default is None, though the model needs a value.
UNSET = {"cross_attention_dim": WIDTH, "sample_size": SIDE, "in_channels": 4, "patch_size": 2}
ROPE_AXES = {2: (8, 8), 3: (4, 6, 6), 4: (4, 4, 4, 4)}


def names():
    kinds = {name: getattr(diffusers.models, name) for name in diffusers.models.__all__}
    return sorted(
        name
        for name, kind in kinds.items()
        if inspect.isclass(kind) and diffusers.ModelMixin in kind.__mro__[1:]
    )


def check(name):
    model, run, expected = first_that_runs(getattr(diffusers.models, name))
    with OwnAttention().watching() as attending:
        run(model)
    if not attending:
        return set(), set()
    accel.integrations.diffusers.enable(model)
    watcher, on_accel = OwnAttention(), set()

    def attention(*args, **kwargs):
        on_accel.add(watcher.current_layer)
        return accel.attention(*args, **kwargs)

    with patch.object(drop_in, "attention", attention), watcher.watching() as layers:
        actual = outputs(run, model)
    assert agree(actual, expected), "differs from torch's attention"
    return on_accel, {type(layer).__name__ for layer in layers - on_accel}


def first_that_runs(kind):
    try:
        make = partial(kind, **tiny_arguments(kind))
        check_size(make)
        model = built(make)
    except Exception as error:
        raise NotBuilt(one_line(error)) from error
    failure = None
    for inputs in candidate_inputs(model):
        run = partial(lambda inputs, model: model(**inputs), inputs)
        try:
            expected = outputs(run, model)
            assert agree(expected, expected), "NaN without accel"
            return model, run, expected
        except Exception as error:
            failure = failure or error
    raise NotBuilt(one_line(failure))


def tiny_arguments(kind):
    arguments = {}
    for name, parameter in inspect.signature(kind.__init__).parameters.items():
        value = parameter.default
        size = next((n for pattern, n in SIZES.items() if re.fullmatch(pattern, name)), None)
        if type(value) is int and size:
            arguments[name] = min(value, size) if size <= 2 else size
        elif value is None and name in UNSET:
            arguments[name] = UNSET[name]
        elif isinstance(value, list | tuple) and all(type(each) is int for each in value):
            if re.search("axes_dim|rope_dim", name) and len(value) in ROPE_AXES:
                arguments[name] = ROPE_AXES[len(value)]
            elif name.endswith("channels") or size:
                arguments[name] = tuple(min(each, size or WIDTH) for each in value)
    return arguments


def candidate_inputs(model):
    """Latents in each layout, without and with the optional inputs that are known by name."""
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    first, *others = inspect.signature(model.forward).parameters.values()
    keys = "in_channels", "in_visual_dim", "input_channels"
    channels = next(filter(None, map(model.config.get, keys)), 3)
    side = 4 * SIDE if "Autoencoder" in type(model).__name__ else SIDE
    axes = len(model.config.get("axes_dims_rope", "thw"))
    layouts = [
        (channels, side, side),
        (channels, FRAMES, side, side),
        (FRAMES, channels, side, side),
        (side * side, channels),
        (FRAMES, side, side, channels),
        (channels, side * side),
    ]
    known = {
        r"(r_)?timesteps?(_r)?|t|fps": torch.ones(2),
        r"(encoder_hidden_states|\w*(text|prompt|cap)\w*(states|embeds|feats))(_t5)?": random(
            2, TEXT, WIDTH
        ),
        r"encoder_(attention|hidden_states)_mask|text_\w*mask": torch.arange(TEXT)
        < torch.tensor([[TEXT], [3]]),
        r"pooled_projections?|\w*pooled\w*": random(2, WIDTH),
        r"class_labels": torch.ones(2, dtype=torch.int64),
        r"txt_ids": torch.zeros(TEXT, axes),
        r"img_ids": random(side * side, axes),
        r"padding_mask": torch.ones(1, 1, side, side),
        r"img_shapes": [[(1, side, side)]] * 2,
        r"visual_rope_pos": [torch.arange(n) for n in (FRAMES, side // 2, side // 2)],
        r"text_rope_pos": torch.arange(TEXT),
        r"(original|target)_size|crop_coords": torch.ones(2, 2),
        r"num_frames": 1,
        r"height|width": side,
        r"guidance": torch.ones(2),
    }
    named = {x.name: v for x in others for key, v in known.items() if re.fullmatch(key, x.name)}
    for layout, left_out in product(layouts, ((), ("guidance", "class_labels"))):
        latents = random(2, *layout)
        inputs = {name: value for name, value in named.items() if name not in left_out}
        inputs |= {x.name: latents for x in others if x.name == "controlnet_cond"}
        yield {first.name: latents, **inputs}
