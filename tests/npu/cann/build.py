"""`build.py WHEEL HOME`: makes a CANN installation in HOME for the torch-npu unpacked in WHEEL."""

import re
import subprocess
import sys
from pathlib import Path

CHIP, CANN = "Ascend910B3", "9.2.0"
LIBRARIES = "hccl acl_op_compiler acl_tdt_channel ge_runner graph opapi nnopbase ascend_hal atb"
# The wheel is built with a libstdc++ that has this initialiser, and older ones lack it.
LIBSTDCXX = "_ZSt21ios_base_library_initv"


def empty_functions(folder):
    """C for each function that torch_npu's binaries in this folder name. `runtime.c` overrides."""
    binary = (folder / "libtorch_npu.so").read_bytes().decode("latin-1")
    runtime = re.findall(r"(?<=\0)(?:acl(?!nn|_)|Hccl|Msprof|rt[A-Z])\w+(?=\0)", binary, re.ASCII)
    runtime += "aclCreateFloatArray", "aclDestroyFloatArray"
    bodies = {
        name: "mock_handle()" if re.match("acl(op)?Create", name) else "0" for name in runtime
    }
    for name in set(re.findall(r"aclnn\w+", binary, re.ASCII)):
        operator = re.sub("Get(Max)?WorkspaceSize$", "", name)
        bodies[operator] = "mock_launches++, 0"
        bodies[f"{operator}GetWorkspaceSize"] = bodies[f"{operator}GetMaxWorkspaceSize"] = "0"
    needed = subprocess.check_output(["nm", "-Du", folder / "libop_plugin_atb.so"], text=True)
    bodies |= dict.fromkeys([*re.findall(r" U ((?:_ZN3atb|Atb)\w+)", needed), LIBSTDCXX], "0")
    lines = (f"__attribute__((weak)) long {name}() {{ return {x}; }}" for name, x in bodies.items())
    return "\n".join(["long mock_handle(void); extern long mock_launches;", *lines])


def build(wheel, home):
    for folder in ("lib64", "opp", "runtime", "compiler", "dev"):
        (home / folder).mkdir(parents=True, exist_ok=True)
    (home / "dev" / "davinci0").touch()
    (home / "ascend_toolkit_install.info").write_text(f"version={CANN}\n")
    (home / "empty.c").write_text(empty_functions(wheel / "torch_npu" / "lib"))
    library = home / "lib64" / "libascendcl.so"
    flags = (
        "-shared",
        "-fPIC",
        f'-DCHIP="{CHIP}"',
        f'-DCANN="{CANN}"',
        f"-Wl,-soname,{library.name}",
    )
    sources = Path(__file__).with_name("runtime.c"), home / "empty.c"
    subprocess.check_call(["cc", *flags, "-o", library, *sources])
    for name in LIBRARIES.split():
        link = library.with_name(f"lib{name}.so")
        link.unlink(missing_ok=True)
        link.symlink_to(library.name)


if __name__ == "__main__":
    build(*map(Path, sys.argv[1:]))
