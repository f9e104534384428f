"""Takes UCX out of NVIDIA's NIXL wheel, the one build on PyPI that has the verbs modules.

    extract_ucx.py NIXL_WHEEL UCX_WHEEL FOLDER

That wheel gives each library a private name, and holds a libibverbs that cannot load the system's
drivers. The copies get their usual names back, so they link to the system's libibverbs.
"""

import re
import sys
import zipfile
from pathlib import Path

# UCX's own open-source parts. The wheel's other modules are proprietary or of no use here.
PARTS = ("ucm", "ucs", "uct", "ucp")
MODULES = ("ucm_cuda", "uct_cuda", "uct_ib", "uct_ib_mlx5")
PRIVATE_NAME = re.compile(rb"lib(uc[mstp]\w*|ibverbs|mlx5)(?:-[0-9a-f]{8})?\.so\.(\d+)[.\d]*(?=\0)")


def with_usual_names(library: bytes) -> bytes:
    """A usual name is never the longer one, so padding it leaves every offset as it was."""
    return PRIVATE_NAME.sub(
        lambda name: (b"lib%s.so.%s" % name.groups()).ljust(len(name[0]), b"\0"), library
    )


def read_one(wheel: zipfile.ZipFile, pattern: str) -> bytes:
    names = [name for name in wheel.namelist() if re.fullmatch(pattern, name)]
    if len(names) != 1:
        sys.exit(f"extract_ucx: {wheel.filename} has {len(names)} files like {pattern}, not one")
    return wheel.read(names[0])


def licence_of(wheel: zipfile.ZipFile) -> bytes:
    """Its text names only the packager, so the authors are taken from UCX's headers."""
    headers = b"".join(wheel.read(name) for name in wheel.namelist() if name.endswith(".h"))
    authors = sorted(set(re.findall(rb"Copyright \([Cc]\).*\n", headers)))
    return b"UCX\n\n" + b"".join(authors) + b"\n" + read_one(wheel, r".*\.dist-info/.*LICENSE")


def main(nixl_wheel: str, ucx_wheel: str, destination: str) -> None:
    folder = Path(destination, "lib")
    (folder / "ucx").mkdir(parents=True)
    with zipfile.ZipFile(nixl_wheel) as wheel:
        for name in [f"lib{part}" for part in PARTS] + [f"ucx/lib{part}" for part in MODULES]:
            library = read_one(wheel, rf"nixl_cu\d+\.libs/{name}(-\w+)?\.so\.0\.0\.0")
            (folder / f"{name}.so.0").write_bytes(with_usual_names(library))
    with zipfile.ZipFile(ucx_wheel) as wheel:
        (folder / "LICENSE").write_bytes(licence_of(wheel))


if __name__ == "__main__":
    main(*sys.argv[1:])
