"""A compiler whose libraries need a newer C++ runtime than this process can load."""

import sys

import pytest

from jaxrl.ops.kernels.native import building

# It builds a stand-in for the library, which lacks a symbol unless it has its own runtime.
COMPILER = """
import subprocess, sys
log, archive, *flags = sys.argv[1:]
if "-print-file-name=libstdc++.a" in flags:
    print(archive)
elif "-shared" in flags:
    open(log, "a").write("built\\n")
    newer = "int newer;" if "-static-libstdc++" in flags else "extern int newer;"
    source = newer + "int answer() { return 42 + newer; }"
    command = ["c++", "-shared", "-fPIC", "-x", "c", "-", "-o", flags[-1]]
    subprocess.run(command, input=source, text=True, check=True)
"""


@pytest.fixture
def newer_compiler(tmp_path, monkeypatch):
    def install(archive):
        (script := tmp_path / "compiler.py").write_text(COMPILER)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        (wrapper := tmp_path / "cxx").write_text(
            f'#!/bin/sh\nexec {sys.executable} {script} {tmp_path / "log"} {archive} "$@"\n'
        )
        wrapper.chmod(0o755)
        monkeypatch.setenv("CXX", str(wrapper))
        return lambda: (tmp_path / "log").read_text().count("built")

    return install


def test_the_library_takes_its_own_runtime_and_is_not_built_again(newer_compiler):
    builds = newer_compiler("/somewhere/libstdc++.a")
    for _ in range(2):
        assert (building._library("dense").answer(), builds()) == (42, 2)


def test_with_no_runtime_to_take_the_cause_is_named_and_it_is_not_built_again(newer_compiler):
    builds = newer_compiler("libstdc++.a")  # as a compiler answers when it has none
    for _ in range(2):
        building._warn.cache_clear()
        with pytest.warns(UserWarning, match="not be loaded.*undefined symbol.*no newer than"):
            assert not building.is_available.__wrapped__("dense")
        assert builds() == 1
