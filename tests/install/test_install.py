"""What users install works outside the checkout.

KVFERRY_BUILD_DIR names a finished build, by default build/default.
"""

import json
import os
import sys
import zipfile

import pytest
from commands import BUILD, HERE, ROOT, run

CORES = str(len(os.sched_getaffinity(0)))


def install_and_try(requirement, environment, **variables):
    """Returns what `kvferry doctor` says in a new environment."""
    python, command = environment / "bin/python", environment / "bin/kvferry"
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    run(sys.executable, "-m", "pip", "--python", python, "install", requirement, **variables)
    run(python, "-I", HERE / "hand_over.py", "ucx")
    assert "every byte verified" in run(command, "demo", "--tokens", "64")
    findings = json.loads(run(command, "doctor", "--json"))["findings"]
    said = "\n".join(finding["text"] for finding in findings)
    assert str(ROOT) not in said
    return said


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built with this environment's tools and beside the build, so that ccache has the objects."""
    folder = tmp_path_factory.mktemp("wheel")
    run(
        *(sys.executable, "-m", "pip", "wheel", ROOT, "--no-deps", "--no-build-isolation"),
        *("--config-settings", f"build-dir={BUILD}-wheel", "--wheel-dir", folder),
        CXX=os.environ.get("CXX", "c++"),
        CCACHE_BASEDIR=str(ROOT),
        KVFERRY_WERROR="ON",
        CMAKE_BUILD_PARALLEL_LEVEL=os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", CORES),
    )
    [path] = folder.glob("kvferry-*.whl")
    return path


def test_the_wheel_works_in_a_new_environment(wheel, tmp_path):
    install_and_try(wheel, tmp_path)


def test_the_wheel_has_types_and_a_licence_and_needs_nothing_of_the_checkout(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        assert {"kvferry/py.typed", "kvferry/_native.pyi", "kvferry/bin/kvferry"} <= set(names)
        assert {"kvferry/ucx/ucx/libuct_ib.so.0", "kvferry/ucx/LICENSE"} <= set(names)
        assert any(name.endswith("/licenses/LICENSE") for name in names)
        assert [name for name in names if bytes(ROOT / ".deps") in archive.read(name)] == []


@pytest.mark.from_git
@pytest.mark.parametrize("cuda", ["OFF", "AUTO"])
def test_pip_installs_from_git(tmp_path, cuda):
    said = install_and_try(f"git+file://{ROOT}", tmp_path, KVFERRY_CUDA=cuda)
    assert cuda == "AUTO" or "this build lacks CUDA" in said


def test_the_examples_build_and_run_against_an_installed_tree(tmp_path):
    # Moved, so that nothing can depend on where it was installed.
    run("cmake", "--install", BUILD, "--prefix", tmp_path / "first")
    prefix, examples = (tmp_path / "first").rename(tmp_path / "prefix"), tmp_path / "examples"
    run(
        "cmake", "-GNinja", "-S", ROOT / "examples", "-B", examples, f"-DCMAKE_PREFIX_PATH={prefix}"
    )
    run("cmake", "--build", examples)
    assert str(prefix) in run("ldd", examples / "decode_node")

    path = f"{prefix / 'bin'}:{examples}:{os.environ['PATH']}"
    assert ", 0 values wrong" in run(ROOT / "examples/by_hand.sh", PATH=path)


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ("-DCMAKE_DISABLE_FIND_PACKAGE_OpenSSL=ON", "install libssl-dev"),
        ("-DCMAKE_DISABLE_FIND_PACKAGE_Python=ON -DKVFERRY_PYTHON=ON", "install python3-dev"),
        (
            "-DKVFERRY_DEPS_DIR=/nowhere -DKVFERRY_FETCH=OFF -DCMAKE_FIND_ROOT_PATH=/nowhere "
            "-DCMAKE_FIND_ROOT_PATH_MODE_INCLUDE=ONLY -DOPENSSL_INCLUDE_DIR=/usr/include",
            "run scripts/fetch-libraries",
        ),
    ],
    ids=["openssl", "python", "libraries"],
)
def test_a_missing_dependency_is_named_with_its_cure(tmp_path, settings, advice):
    command = ["cmake", "-GNinja", "-S", ROOT, "-B", tmp_path, "-DKVFERRY_CUDA=OFF"]
    assert advice in run(*command, *settings.split(), succeeds=False)
