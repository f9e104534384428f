"""Times the cache operators beside their ceilings and peers, and checks what each one wrote.

cmake --build build/default --target all cub_copy
PYTHONPATH=build/default/python python benchmarks/operators.py [SECTION...]

The operators of FlashInfer, SGLang and vLLM are timed too, where those can be imported.
"""

import argparse
import platform
from pathlib import Path

import torch
from operator_sections.copies import copies, transfers
from operator_sections.host import host
from operator_sections.moves import moves
from operator_sections.stores import stores

import kvferry as kf


def main() -> None:
    sections = {section.__name__: section for section in (copies, transfers, moves, stores, host)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(sections))
    default = Path(__file__).resolve().parents[1] / "build/default/benchmarks/libcub_copy.so"
    parser.add_argument("--cub", type=Path, default=default, help="the target cub_copy")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(sections):
        parser.error(f"there is no section {unknown.pop()!r}")

    torch.manual_seed(0)
    torch.set_num_threads(1)
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    print(f"{gpu or 'No GPU'}, {platform.machine()}, torch {torch.__version__}")
    for name in options.sections or sections:
        if gpu or name == "host":
            sections[name](options)
        else:
            print(f"Skipped {name}: it needs a GPU.")
    if gpu:
        kf.check_indices()


if __name__ == "__main__":
    main()
