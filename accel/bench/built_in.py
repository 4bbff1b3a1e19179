"""The built-in workloads, as a workload file would give them. They follow today's models."""

import random
from collections.abc import Callable, Iterator
from statistics import NormalDist
from typing import Any

Record = dict[str, Any]
HOST_SHRINK, HOST_MAX_QUERIES = 4, 2048
QUICK = (
    *("dense-causal-4x4k", "dense-vit", "packed-chat", "decode-8x8k", "decode-skewed"),
    *("decode-shared-prefix", "prefill-with-cache", "mixed-step"),
)


def records(full_size: bool) -> Iterator[Record]:
    for group, rows in (("core", _core()), ("features", _features()), ("costs", _costs())):
        yield from ((row if full_size else _for_a_cpu(row)) | {"group": group} for row in rows)


def _layer(layout: str, kind: str, heads: int, kv_heads: int, size: int, **more: Any) -> Record:
    sizes = {"num_heads": heads, "num_kv_heads": kv_heads, "head_size": size}
    return {"layout": layout, "attn_type": kind, **sizes, **more}


def _row(
    name: str, layer: Record, keys: list[int], queries: int | list[int] | None = None, **more: Any
) -> Record:
    """Without `queries`, every key has one."""
    query_lens = [queries] * len(keys) if isinstance(queries, int) else queries or keys
    return {"name": name, **layer, "query_lens": query_lens, "kv_lens": keys, **more}


def _spread(count: int, quantile: Callable[[float], float]) -> list[int]:
    """Quantiles and not draws, so that the total is the distribution's own."""
    lengths = [round(quantile(i / (count - 1))) for i in range(count)]
    return random.Random(0).sample(lengths, count)


def _uniform(count: int, least: int, most: int) -> list[int]:
    return _spread(count, lambda p: least + (most - least) * p)


def _log_uniform(count: int, least: int, most: int) -> list[int]:
    return _spread(count, lambda p: least * (most / least) ** p)


def _log_normal(count: int, least: int, most: int) -> list[int]:
    def score(p: float) -> float:
        return NormalDist().inv_cdf((p * (count - 1) + 0.5) / count)

    return _spread(count, lambda p: least * (most / least) ** ((1 + score(p) / score(1)) / 2))


LLAMA = _layer("paged", "decoder", 32, 8, 128)
VIDEO = _layer("dense", "encoder", 12, 12, 128)


def _core() -> Iterator[Record]:
    dense, vit = LLAMA | {"layout": "dense"}, _layer("dense", "encoder", 16, 16, 64)
    yield _row("dense-causal-4x4k", dense, [4096] * 4)
    yield _row("dense-causal-1x16k", dense, [16384])
    yield _row("dense-window-8k", dense, [8192] * 2, window=1024)
    yield _row("dense-image-dit", _layer("dense", "encoder", 24, 24, 128), [4608])
    yield _row("dense-video-dit", VIDEO, [32760])
    yield _row("dense-video-cross", VIDEO, [512], 32760, attn_type="encoder_decoder")
    yield _row("dense-speech-encoder", _layer("dense", "encoder", 20, 20, 64), [1500] * 16)
    yield _row("dense-vit", vit, [257] * 64)
    yield _row("dense-padded-keys", vit, [2048] * 8, valid_keys=_uniform(8, 300, 1950))
    yield _row("packed-chat", LLAMA, _log_normal(40, 40, 2800), layout="packed")
    yield _row("packed-embeddings", _layer("packed", "encoder", 12, 12, 64), _uniform(256, 9, 256))
    yield _row("decode-1x32k", LLAMA, [32768], 1)
    yield _row("decode-1x1k", LLAMA, [1024], 1)
    yield _row("decode-8x8k", LLAMA, [8192] * 8, 1)
    yield _row("decode-256x1k", LLAMA, [1024] * 256, 1)
    yield _row("decode-skewed", LLAMA, _log_normal(64, 50, 30000), 1)
    yield _row("decode-7to1", _layer("paged", "decoder", 28, 4, 128), _uniform(32, 1000, 4000), 1)
    small = _layer("paged", "decoder", 9, 3, 64)
    yield _row("decode-small-model", small, _uniform(64, 128, 2048), 1)
    yield _row("decode-shared-prefix", LLAMA, _uniform(64, 8210, 8440), 1, shared_prefix=8192)
    yield _row("speculative-32x4", LLAMA, [4096] * 32, 4)
    yield _row("prefill-with-cache", LLAMA, [8192] * 4, 512)
    yield _row("mixed-step", LLAMA, [3072, *_log_normal(63, 100, 10000)], [1024] + [1] * 63)
    whisper = _layer("paged", "encoder_decoder", 20, 20, 64)
    yield _row("cross-speech-decode", whisper, [1500] * 32, 1)


def _features() -> Iterator[Record]:
    def mla(heads: int) -> Record:
        latent = {"value_head_size": 512, "latent": True, "block_size": 64}
        return _layer("paged", "decoder", heads, 1, 576, **latent)

    fp8 = LLAMA | {"kv_dtype": "fp8"}
    yield _row("fp8-decode-256x1k", fp8, [1024] * 256, 1)
    yield _row("fp8-decode-8x32k", fp8, [32768] * 8, 1)
    yield _row("fp8-decode-skewed", fp8, _log_normal(64, 60, 30000), 1)
    mixed = [8192, *_log_uniform(63, 200, 8000)], [1024] + [1] * 63
    yield _row("fp8-mixed-step", fp8, *mixed, matmul_dtype="fp8")
    yield _row("fp8-prefill-with-cache", fp8, [8192] * 4, 512, matmul_dtype="fp8")
    yield _row("fp8-video-dit", VIDEO, [32760], matmul_dtype="fp8")
    yield _row("mla-decode-128-heads", mla(128), _log_uniform(64, 2000, 8000), 1)
    yield _row("mla-decode-16-heads", mla(16), _log_uniform(128, 500, 16000), 1)
    yield _row("mla-decode-2x64k", mla(16), [65536] * 2, 1)
    yield _row("mla-speculative", mla(32), _log_uniform(48, 1000, 12000), 2)
    expanded = _layer("packed", "decoder", 16, 16, 192, value_head_size=128)
    yield _row("mla-prefill", expanded, _log_uniform(8, 400, 3600))
    yield _row("topk-prefill", mla(128), [32768], 1024, top_k=2048)
    yield _row("topk-decode", mla(64), _log_uniform(48, 4000, 60000), 1, top_k=2048)
    yield _row("block-sparse-video", VIDEO, [32768], block_density=0.15)
    yield _row("tree-16x32", LLAMA, _log_uniform(16, 1000, 4500), 32, tree=True)
    wide = _layer("paged", "decoder", 16, 2, 256)
    yield _row("wide-decode", wide, _log_uniform(64, 300, 12000), 1)
    yield _row("wide-prefill", wide, _log_uniform(10, 250, 2600), layout="packed")
    wider = _layer("paged", "decoder", 32, 4, 512)
    yield _row("wider-decode", wider, _log_uniform(32, 300, 8000), 1)
    sinks = _layer("paged", "decoder", 64, 8, 64, window=128, sinks=True)
    yield _row("sinks-window-decode", sinks, _log_uniform(256, 200, 4000), 1)
    yield _row("vision-72", _layer("packed", "encoder", 16, 16, 72), _log_uniform(12, 600, 3200))
    yield _row("page1-decode", LLAMA, _log_uniform(64, 200, 8000), 1, block_size=1)
    yield _row("page1-prefill", LLAMA, [4000, 300, 7000], [600, 300, 900], block_size=1)
    yield _row("chunk-768", LLAMA, [4096], 768)


def _costs() -> Iterator[Record]:
    """Each is timed beside the same batch without its pattern."""
    running, images = _log_uniform(64, 500, 8000), [[[300, 556], [900, 1156]]] * 4
    yield _row("tree-64x8", LLAMA, running, 8, tree=True)
    yield _row("spans-prefill", LLAMA, [2048] * 4, spans=images)
    yield _row("spans-window-prefill", LLAMA, [4096] * 4, spans=images, window=1024)
    yield _row("alibi-prefill", LLAMA, [2048] * 4, alibi=True)
    yield _row("alibi-decode", LLAMA, running, 1, alibi=True)
    yield _row("chunked-decode", LLAMA, _uniform(32, 9000, 40000), 1, chunk=8192)
    for percent in (50, 25, 10, 5):
        yield _row(f"block-sparse-{percent}%", VIDEO, [32768], block_density=percent / 100)


def _for_a_cpu(row: Record) -> Record:
    """Fewer sequences, and every length shorter by one factor."""
    count = max(len(row["kv_lens"]) // HOST_SHRINK, 1)
    factor = max(HOST_SHRINK, max(row["query_lens"]) / HOST_MAX_QUERIES)

    def shorter(value: Any) -> Any:
        return [*map(shorter, value)] if isinstance(value, list) else max(int(value / factor), 1)

    lists = [key for key in ("query_lens", "kv_lens", "valid_keys", "spans") if key in row]
    sizes = [key for key in ("window", "shared_prefix", "top_k", "chunk") if key in row]
    small = {key: shorter(row[key][:count] if key in lists else row[key]) for key in lists + sizes}
    if max(row["query_lens"]) <= 8:  # a few draft tokens stay as they are
        small["query_lens"] = row["query_lens"][:count]
    return row | small | {"dtype": "fp32"}
