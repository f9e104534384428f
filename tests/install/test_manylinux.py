"""The wheel that scripts/wheel has left in dist/ keeps the promises of docs/installing.md."""

import json
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from commands import BUILD, HERE, ROOT, run

TOOLCHAIN = ROOT / ".deps/manylinux"
BINARIES = ("kvferry/_native.abi3.so", "kvferry/bin/kvferry")
PIP = (sys.executable, "-m", "pip")
TRANSPORTS = ("mapped", "tcp", "ucx")


@pytest.fixture(scope="module")
def wheel():
    [path] = (ROOT / "dist").glob("kvferry-*-cp310-abi3-manylinux_2_28_x86_64.whl")
    return path


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """Laid out as a build is, so that the other suites can run on it."""
    folder = tmp_path_factory.mktemp("installed")
    run(*PIP, "install", "--target", folder / "python", wheel)
    (folder / "bin").symlink_to("python/bin")
    return folder


@pytest.mark.parametrize("binary", BINARIES)
def test_every_kernel_has_machine_code_from_ampere_to_blackwell(installed, binary):
    run(*PIP, "install", "--target", installed / "tools", "nvidia-cuda-cuobjdump")
    [cuobjdump] = (installed / "tools").glob("**/bin/cuobjdump")
    listing = run(cuobjdump, "--list-elf", "--list-ptx", installed / "python" / binary)
    kinds = re.findall(r"sm_\d+\.\w+", listing)
    assert set(kinds) == {
        "sm_80.cubin",
        "sm_90.cubin",
        "sm_100.cubin",
        "sm_120.cubin",
        "sm_120.ptx",
    }
    assert len({kinds.count(kind) for kind in kinds}) == 1


def test_the_module_exports_no_library_and_shares_the_systems_exceptions(installed):
    module = installed / "python" / BINARIES[0]
    exported = run("nm", "--dynamic", "--defined-only", "--demangle", "--just-symbols", module)
    assert "PyInit__native" in exported
    assert re.findall(r"^(?:SSL_|EVP_|OPENSSL_|cuda|__cxa_).*", exported, re.MULTILINE) == []
    imported = run("nm", "--dynamic", "--undefined-only", module)
    for symbol in ("__cxa_throw", "__cxa_begin_catch", "__cxa_get_globals"):
        assert symbol in imported


def test_the_wheel_has_the_licences_and_no_path_of_its_builder(wheel):
    with zipfile.ZipFile(wheel) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    licences = {Path(name).name for name in files if "/licenses/" in name and files[name]}
    assert {"LICENSE", "cuda-runtime", "libfmt", "libspdlog", "nanobind", "openssl"} <= licences
    assert b"Redistribution and use" in files["kvferry/ucx/LICENSE"]
    # NVIDIA's modules beside these are proprietary.
    modules = {Path(name).name for name in files if re.match("kvferry/ucx/ucx/.", name)}
    assert modules == {f"lib{m}.so.0" for m in ("ucm_cuda", "uct_cuda", "uct_ib", "uct_ib_mlx5")}
    for folder in (ROOT, TOOLCHAIN.resolve()):
        assert [name for name in files if bytes(folder) + b"/" in files[name]] == []


@pytest.fixture(scope="module", params=["python=3.10", "python"], ids=["oldest", "newest"])
def bare(request, wheel, tmp_path_factory):
    """Runs commands where there is only glibc 2.28, GCC 7's runtime, Python and the wheel."""
    root = tmp_path_factory.mktemp("root")
    create = ("micromamba", "create", "--yes", "--override-channels", "--channel", "conda-forge")
    run(*create, "--no-pyc", "--prefix", root / "python", request.param, "pip")
    run(root / "python/bin/python", "-m", "pip", "download", "--dest", root / "wheels", wheel)
    # Python's own, newer runtime would hide what the wheel needs of the system's.
    for pattern in ("libstdc++*", "libgcc_s*"):
        for library in (root / "python/lib").glob(pattern):
            library.unlink()
    shutil.copytree(TOOLCHAIN / "tools/x86_64-conda-linux-gnu/sysroot/lib64", root / "lib64")
    for library in ("libstdc++.so.6", "libgcc_s.so.1"):
        shutil.copy(TOOLCHAIN / "runtime/lib" / library, root / "lib64")
    shutil.copy(HERE / "hand_over.py", root)

    def inside(program, *arguments):
        return run(
            *("bwrap", "--unshare-all", "--die-with-parent", "--bind", root, "/", "--clearenv"),
            *("--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "--ro-bind", "/sys", "/sys"),
            *("--setenv", "KVFERRY_TOKEN", "token", f"/python/bin/{program}", *arguments),
        )

    inside("python", "-m", "pip", "install", "--no-index", "--find-links", "/wheels", "kvferry")
    return inside


def test_a_bare_system_moves_a_request_on_every_path(bare):
    result = json.loads(bare("python", "/hand_over.py", *TRANSPORTS))
    assert [path.split("/")[0] for path in result["paths"]] == ["mapped", "tls", "ucx"]
    assert "/lib64/libstdc++.so.6" in result["files"]


def test_a_bare_system_runs_the_command(bare):
    assert "every byte verified" in bare("kvferry", "demo", "--tokens", "64")
    findings = json.loads(bare("kvferry", "doctor", "--json"))["findings"]
    assert "this build lacks" not in json.dumps(findings)
    assert any(finding["topic"] == "ucx" and finding["verdict"] == "ok" for finding in findings)


def test_the_wheels_openssl_talks_to_the_systems(installed):
    command = [BUILD / "bin/kvferry", "coordinator", "--listen", "127.0.0.1:0"]
    token = {"KVFERRY_TOKEN": "token"}
    with subprocess.Popen(command, env=token, stdout=subprocess.PIPE, text=True) as coordinator:
        try:
            address = coordinator.stdout.readline().split()[-1]
            program = f"from hand_over import *; print(hand_over('tcp', '{address}'))"
            path = f"{installed / 'python'}:{HERE}"
            assert run(sys.executable, "-c", program, PYTHONPATH=path, **token) == "tls\n"
        finally:
            coordinator.kill()


@pytest.fixture(scope="module")
def nixl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nixl")
    run(*PIP, "install", "--no-deps", "--target", folder, "nixl-cu13==1.5.1")
    return folder


@pytest.mark.parametrize("ucx", ["kvferry/ucx", "libucx/lib"])
@pytest.mark.parametrize("order", [("kvferry", "nixl"), ("nixl", "kvferry")], ids="-".join)
def test_one_process_holds_both_kvferry_and_nixl(installed, nixl, order, ucx):
    folder = installed / "python" / ucx
    output = run(
        *("bwrap", "--unshare-net", "--die-with-parent", "--dev-bind", "/", "/"),
        *(sys.executable, HERE / "beside_nixl.py", *order, *order),
        PYTHONPATH=f"{installed / 'python'}:{nixl}",
        KVFERRY_UCX_DIR=str(folder),
        UCX_NET_DEVICES="lo",
    )
    files = json.loads(output.splitlines()[-1])
    # Each keeps to its own UCX.
    homes = {Path(file).parent for file in files if "/libucp" in file}
    assert homes == {folder, nixl / "nixl_cu13.libs"}


def test_rdma_needs_only_the_systems_libibverbs(installed):
    guest = (sys.executable, "tests/rdma/guest.py", "tests/rdma/run", sys.executable)
    output = run(*guest, "-m", "short", cwd=ROOT, KVFERRY_BUILD_DIR=str(installed))
    if output.startswith("SKIPPED"):
        pytest.skip(output)
    assert "takes_rdma_with_the_wheels_ucx_and_opens_no_port_for_it PASSED" in output


def test_the_python_suite_passes_on_the_wheel(installed):
    run(sys.executable, "-m", "pytest", "--quiet", cwd=ROOT, PYTHONPATH=str(installed / "python"))
