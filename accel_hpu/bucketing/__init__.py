"""Few shapes and little padding for a device that compiles each shape. Pure Python."""

from accel_hpu.bucketing.bucket_file import format_buckets, parse_buckets
from accel_hpu.bucketing.errors import BucketError
from accel_hpu.bucketing.packing import Prompt, pack_prompts
from accel_hpu.bucketing.settings import Settings
from accel_hpu.bucketing.strategies import make_buckets
from accel_hpu.bucketing.table import Bucket, Buckets

__all__ = [
    "Bucket",
    "BucketError",
    "Buckets",
    "Prompt",
    "Settings",
    "format_buckets",
    "make_buckets",
    "pack_prompts",
    "parse_buckets",
]
