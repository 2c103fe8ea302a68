"""The host's files that a sandbox gets: this interpreter, its standard library and their libraries.

Each is mounted alone, since the folders around them may hold the user's files. The places are
fixed, so that no traceback shows a path of the host.
"""

import re
import subprocess
import sys
import sysconfig
from functools import cache
from pathlib import Path

HOME = "/python"
PYTHON = f"{HOME}/bin/python"
LIBRARIES = f"{HOME}/lib"
_LINKED = re.compile(r"^\t(?:(\S+) => )?(/.*) \(0x\w+\)$", re.MULTILINE)


@cache
def mounts() -> tuple[str, ...]:
    """As arguments of bwrap."""
    executable, stdlib = Path("/proc/self/exe").resolve(), Path(sysconfig.get_path("stdlib"))
    inner_stdlib = f"{HOME}/{sys.platlibdir}/{stdlib.name}"
    files = {PYTHON: executable, inner_stdlib: stdlib}
    modules = [x for x in sorted(stdlib.glob("lib-dynload/*.so")) if "tkinter" not in x.name]
    command = ["ldd", str(executable), *map(str, modules)]
    linked = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    for name, path in _LINKED.findall(linked):
        name = Path(name or path)
        files.setdefault(f"{LIBRARIES}/{name.name}", Path(path))
        if name.is_absolute() and name.name.startswith("ld"):  # The executable names its loader.
            files[str(name)] = Path(path)
        # The C library loads this one only when a thread is ended.
        if (unwinder := Path(path).with_name("libgcc_s.so.1")).exists():
            files.setdefault(f"{LIBRARIES}/{unwinder.name}", unwinder)
    # A folder that bwrap makes unasked is closed to other users.
    folders = sorted({str(folder) for place in files for folder in Path(place).parents[:-1]})
    arguments = [x for folder in folders for x in ("--dir", folder)]
    arguments += [x for place, path in files.items() for x in ("--ro-bind", str(path), place)]
    for packages in stdlib.glob("*-packages"):
        if not packages.is_symlink():
            place = f"{inner_stdlib}/{packages.name}"
            arguments += ["--tmpfs", place, "--remount-ro", place]
    return tuple(arguments)
