"""Transcribe speech with Whisper, whose attention comes from accel."""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

import accel
from accel.errors import one_line
from accel.runtime.audio import read_audio

SAMPLE = Path(__file__).with_name("sample.wav")
SAMPLE_RATE = 16_000
LAYERS = {"encoder": ".encoder.", "decoder": ".self_attn", "cross-attention": ".encoder_attn"}


def transcribe(model: Any, processor: Any, audio: Any, language: str | None) -> str:
    is_long = len(audio) > processor.feature_extractor.n_samples  # then taken 30 seconds at a time
    whole = {"truncation": False, "padding": "longest"} if is_long else {}
    inputs = processor(
        audio, sampling_rate=SAMPLE_RATE, return_tensors="pt", return_attention_mask=True, **whole
    ).to(model.device, model.dtype)
    tokens = model.generate(**inputs, language=language, return_timestamps=is_long)
    return str(processor.batch_decode(tokens, skip_special_tokens=True)[0]).strip()


def run(paths: list[Path], model_name: str, language: str | None) -> None:
    clips = [read_audio(path, SAMPLE_RATE) for path in paths]
    if transformers.AutoConfig.from_pretrained(model_name).model_type != "whisper":
        raise accel.InvalidInputError(f"{model_name} is not a Whisper model")
    platform = accel.current_platform
    accel.integrations.transformers.register()
    model = transformers.WhisperForConditionalGeneration.from_pretrained(
        model_name,
        attn_implementation="accel",
        dtype=torch.float16 if platform.is_cuda() else torch.float32,
    ).to(platform.get_torch_device())
    processor = transformers.WhisperProcessor.from_pretrained(model_name)

    with accel.integrations.transformers.record() as calls:
        for path, audio in zip(paths, clips, strict=True):
            print(f"{path.name}: {transcribe(model, processor, audio, language)}", flush=True)

    names = {module: name for name, module in model.named_modules()}
    served: dict[str, set[str]] = {kind: set() for kind in LAYERS}
    for module, backend in calls:
        served[next(kind for kind, part in LAYERS.items() if part in names[module])].add(backend)
    print(f"\nAttention on {platform.name} ({platform.get_device_name()}):")
    for kind, backends in served.items():
        print(f"  {kind:16} {', '.join(sorted(backends))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio", nargs="*", type=Path, default=[SAMPLE], help="default: a sample")
    parser.add_argument("--model", default="openai/whisper-tiny", help="a model's id or folder")
    parser.add_argument("--language", help="such as en or french; detected by default")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    try:
        run(args.audio, args.model, args.language)
    except accel.AccelError as error:
        sys.exit(f"transcribe: {error}")
    except (OSError, ValueError) as error:  # transformers' own: no such model or language
        sys.exit(f"transcribe: {one_line(error)}")


if __name__ == "__main__":
    main()
