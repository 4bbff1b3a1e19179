"""Machines and packages that `accel explain` can answer for without having them."""

from accel import DeviceCapability
from accel.plugin import Machine, Package

CUDNN = Package("cudnn", "9.19.0")  # torch brings it, so every machine has it
CARDS = {
    "t4": ("Tesla T4", 7, 5),
    "a100": ("NVIDIA A100", 8, 0),
    "a10": ("NVIDIA A10", 8, 6),
    "l40s": ("NVIDIA L40S", 8, 9),
    "rtx4090": ("NVIDIA GeForce RTX 4090", 8, 9),
    "h100": ("NVIDIA H100", 9, 0),
    "h200": ("NVIDIA H200", 9, 0),
    "b200": ("NVIDIA B200", 10, 0),
    "b300": ("NVIDIA B300", 10, 3),
    "rtx5090": ("NVIDIA GeForce RTX 5090", 12, 0),
}
VERSIONS = {
    "flashinfer": "0.7.8",
    "flash-attn-2": "2.8.3",
    "flash-attn-3": "3.0.0",
    "flash-attn-4": "4.0.0b43",
    "sageattention": "2.2.0",
    "sageattn3": "1.0.0",
    "kernels": "0.19.3",
    "triton": "3.6.0",
    "nvrtc": "13.0",
}

MACHINES = {
    key: Machine(
        platform="cuda",
        device_name=name,
        capability=DeviceCapability(major, minor),
        packages=(CUDNN,),
    )
    for key, (name, major, minor) in CARDS.items()
}
PACKAGES = {name: Package(name, version) for name, version in VERSIONS.items()} | {"cudnn": CUDNN}
