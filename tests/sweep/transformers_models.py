"""transformers' architectures, loaded on accel and switched to it, against eager."""

import copy
import inspect
from contextlib import suppress
from functools import partial

import torch
import transformers
from transformers.models.auto import modeling_auto

import accel
from accel.errors import one_line
from tests.sweep.transformers_configs import tiny_configs
from tests.sweep.verdicts import NotBuilt, OwnAttention, agree, built, check_size, outputs

integration = accel.integrations.transformers
CLASSES = {
    **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    **modeling_auto.MODEL_MAPPING_NAMES,
}
CAUSAL_CLASSES = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
TOKENS = 12
IS_TOKEN = torch.arange(TOKENS) >= torch.tensor([[3], [0]])  # the first row is padded on the left


def names():
    return sorted(CLASSES | CAUSAL_CLASSES)


def check(name):
    integration.register()
    make, eager, inputs = first_that_runs(name)
    expected = {}
    for label, run in runs(eager, inputs).items():
        with suppress(Exception):  # not every model has a cache or takes padding
            result = outputs(run, eager)
            if agree(result, result):  # it holds no NaN
                expected[label] = run, result
    weights = 0
    with suppress(Exception):
        weights = count_weights(eager, inputs)

    loaded, on_accel, off_accel = built(partial(make, "accel")), set(), set()
    eager.set_attn_implementation("accel")
    for how, model in (("loaded", loaded), ("switched", eager)):
        with integration.record() as calls, OwnAttention().watching() as layers:
            model(**inputs)
        served = {layer for layer, _ in calls}
        on_accel |= served
        off_accel |= {type(layer).__name__ for layer in layers - served}
        for label, (run, result) in expected.items():
            if not agree(outputs(run, model), result) and not sdpa_differs(make, run, result):
                raise AssertionError(f"{how}, {label}: differs from eager")
    if weights:
        with suppress(accel.UnsupportedError):
            assert count_weights(loaded, inputs) == weights, "attention weights were dropped"
    return on_accel, off_accel


def sdpa_differs(make, run, expected):
    with suppress(ValueError):  # the model has no sdpa, and so no excuse
        return not agree(outputs(run, built(partial(make, "sdpa"))), expected)
    return False


def count_weights(model, inputs):
    result = model(**inputs, output_attentions=True)
    return sum(x is not None for key in result if key.endswith("attentions") for x in result[key])


def first_that_runs(name):
    """A maker of the model, the model on eager, and inputs that it takes."""
    failure = maker = None
    for kind_name in filter(None, (CAUSAL_CLASSES.get(name), CLASSES.get(name))):
        for make_config in tiny_configs(name):
            try:
                first = kind_name if isinstance(kind_name, str) else kind_name[0]
                make = partial(from_config, getattr(transformers, first), make_config())
                check_size(partial(make, "eager"))
                model, maker = built(partial(make, "eager")), make
            except Exception as error:
                failure = failure or error
                continue
            for inputs in candidate_inputs(model):
                try:
                    result = outputs(lambda model, inputs=inputs: model(**inputs), model)
                    assert agree(result, result), "NaN on eager"
                    return make, model, inputs
                except Exception as error:
                    failure = failure or error
    if maker:  # it must at least load, or be refused
        maker("accel")
    raise NotBuilt(one_line(failure) if failure else "its inputs are of no known kind")


def from_config(kind, config, implementation):
    if kind.config_class is not type(config) and kind.config_class is type(
        config.get_text_config()
    ):
        config = config.get_text_config()
    return kind._from_config(
        copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32
    )


def candidate_inputs(model):
    """With as many of text, image and sound as the model takes, then with fewer."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    ids = torch.randint(4, 20, (2, TOKENS), generator=torch.Generator().manual_seed(0))
    vision = getattr(config, "vision_config", None) or config
    side, channels = getattr(vision, "image_size", None) or 32, getattr(vision, "num_channels", 3)
    sides = (side, side) if isinstance(side, int) else tuple(side)[-2:]
    bins = next(
        (getattr(config, x) for x in ("num_mel_bins", "feature_size") if hasattr(config, x)), 80
    )
    frames = getattr(vision, "num_frames", 2)
    image, video = random(2, channels, *sides), random(2, frames, channels, *sides)
    patch = getattr(vision, "patch_size", None)
    width = (
        getattr(vision, "temporal_patch_size", 1) * 3 * (patch if type(patch) is int else 1) ** 2
    )
    patches, grid = random(24, width), torch.tensor([[1, 4, 4], [1, 2, 4]])
    media = [
        {"pixel_values": image},
        {"pixel_values": video},
        {"pixel_values_videos": video},
        {"pixel_values": patches, "grid_thw": grid},
        {"hidden_states": patches, "grid_thw": grid},
        {"input_values": random(2, 2000)},
        {"input_values": random(2, getattr(config, "max_length", 32), bins)},
        {"input_values": random(2, 1, 2000)},
        {"input_features": random(2, bins, 32)},
        {"input_features": random(2, 32, bins)},
    ]
    text = {key: ids for key in ("input_ids", "decoder_input_ids") if key in takes}
    for medium in media:
        if medium.keys() <= takes.keys():
            yield text | medium
            if "input_ids" in text:
                yield {key: ids for key in text if key != "input_ids"} | medium
    if "input_ids" in text:
        yield text


def runs(model, inputs):
    def padded(model):
        result = model(**inputs, attention_mask=IS_TOKEN.long())
        # A query that sees no key has no one right result.
        return result[0][IS_TOKEN] if result[0].shape[:2] == IS_TOKEN.shape else result[0]

    def generated(model, **options):
        options |= {"max_new_tokens": 2, "do_sample": False, "num_beams": 1, "pad_token_id": 0}
        options |= {"output_logits": True, "return_dict_in_generate": True}
        return model.generate(inputs["input_ids"], **options).logits

    found = {"plain": lambda model: model(**inputs)}
    if "input_ids" in inputs:
        found["padded"] = padded
        if "logits_to_keep" in inspect.signature(model.forward).parameters:
            found["last logits"] = lambda model: model(**inputs, logits_to_keep=3).logits
        if model.can_generate():
            found["padded generation"] = partial(generated, attention_mask=IS_TOKEN.long())
            found["static cache"] = partial(generated, cache_implementation="static")
    return found
