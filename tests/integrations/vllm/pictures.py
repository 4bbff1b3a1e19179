"""Small Gemmas that see images: their processors, and prompts with images of noise."""

import zlib

import numpy as np
import tokenizers
import transformers
from PIL import Image

WORDS = 32  # and then these tokens
MARKS = ["<boi>", "<eoi>", "<image>", "<|video|>", "<audio>", "<boa>", "<eoa>"]
NEWLINES = ["\n" * count for count in (1, 2, 3, 4)]
BOI, EOI, IMAGE, VIDEO, AUDIO = range(WORDS, WORDS + 5)
VOCABULARY = WORDS + len(MARKS) + len(NEWLINES)
PLACEHOLDERS = {"gemma3": BOI, "gemma4": IMAGE}  # which vLLM replaces with an image's tokens
TOWER = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def gemma3(text):
    """An image takes 36 tokens, which fit in the window."""
    return {
        "text_config": text | {"vocab_size": VOCABULARY},
        "vision_config": TOWER | {"image_size": 24, "patch_size": 4, "vision_use_head": False},
        "mm_tokens_per_image": 36,
        **{"boi_token_index": BOI, "eoi_token_index": EOI, "image_token_index": IMAGE},
    }


def gemma4(text):
    """An image takes 64 tokens, so the window cuts it."""
    tower = {"num_key_value_heads": 2, "position_embedding_size": 64, "default_output_length": 70}
    return {
        "text_config": text | {"vocab_size": VOCABULARY, "use_bidirectional_attention": "vision"},
        "vision_config": TOWER | tower,
        **{"boi_token_id": BOI, "eoi_token_id": EOI, "image_token_id": IMAGE},
        **{"video_token_id": VIDEO, "audio_token_id": AUDIO},
    }


def processor(kind):
    words = [*map(str, range(WORDS)), *MARKS, *NEWLINES]
    model = tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="0")
    names = ["boi", "eoi", "image", "video", "audio", "boa", "eoa"]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(model),
        pad_token="0",
        extra_special_tokens={f"{name}_token": x for name, x in zip(names, MARKS, strict=True)},
    )
    if kind == "gemma3":
        images = transformers.Gemma3ImageProcessor(size={"height": 24, "width": 24})
        return transformers.Gemma3Processor(images, tokenizer, image_seq_length=36)
    return transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(max_soft_tokens=70),
        tokenizer,
        transformers.Gemma4VideoProcessor(),
        image_seq_length=70,
    )


def with_placeholders(kind, prompts):
    """Long prompts have an image in what they share, and most have one near their end."""
    mark = [PLACEHOLDERS[kind]]
    shared = [ids[:100] + mark + ids[100:] if len(ids) > 100 else ids for ids in prompts]
    return [ids[:-3] + mark + ids[-3:] if i % 4 else ids for i, ids in enumerate(shared)]


def images(kind, prompt):
    """Prompts that are equal up to a placeholder have the same image there."""
    places = [i for i, token in enumerate(prompt) if token == PLACEHOLDERS[kind]]
    draws = (np.random.default_rng(zlib.crc32(bytes(prompt[:place]))) for place in places)
    return [Image.fromarray(draw.integers(256, size=(24, 24, 3), dtype="u1")) for draw in draws]


def inputs(kind, prompt, ids):
    """What transformers' model takes beside `ids`, in which the placeholders are replaced."""
    if not (given := images(kind, prompt)):
        return {}
    pixels = processor(kind).image_processor(given, return_tensors="pt")
    names = ["pixel_values", "image_position_ids"]
    types = "token_type_ids" if kind == "gemma3" else "mm_token_type_ids"
    tensors = {name: pixels[name].to(ids.device) for name in names if name in pixels}
    return tensors | {types: (ids == IMAGE).long()}
