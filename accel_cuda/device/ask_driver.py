"""Prints the UUIDs of CUDA's devices, in its order. It starts CUDA, so it runs as a child."""

import ctypes
import sys
import uuid


def main() -> None:
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    count, device, raw = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        sys.exit(1)
    for index in range(count.value):
        if driver.cuDeviceGet(ctypes.byref(device), index):
            sys.exit(1)
        if driver.cuDeviceGetUuid_v2(raw, device):  # unlike the first version, it names slices
            sys.exit(1)
        print(uuid.UUID(bytes=raw.raw))


if __name__ == "__main__":
    main()
