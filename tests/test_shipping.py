"""`check`, `stage`, and how `run` finds libraries."""

import json
import os
import re
import shutil
import subprocess

import pytest
from harness import ckptwrap


def build(folder, output, source, *flags):
    (folder / output).parent.mkdir(exist_ok=True)
    command = ["cc", "-x", "c", "-", "-o", output, *flags]
    subprocess.run(command, input=source, text=True, cwd=folder, check=True)


@pytest.fixture
def built(folder):
    """bin/app needs libouter.so, which needs libinner.so. The app leaves a mark if it is run."""
    shared = ("-shared", "-fPIC", "-Lvendor")
    build(folder, "vendor/libinner.so", "int inner(void) { return 41; }", *shared)
    build(
        folder,
        "vendor/libouter.so",
        "int inner(void); int outer(void) { return inner() + 1; }",
        *shared,
        "-linner",
    )
    source = """#include <stdio.h>
        int outer(void); int main(void) { fopen("ran", "w"); printf("%d", outer()); }"""
    link = ("-Lvendor", "-louter", "-Wl,-rpath-link,vendor")
    build(folder, "bin/app", source, *link, "-Wl,--disable-new-dtags,-rpath,$ORIGIN/../vendor")
    build(folder, "bin/runpath", source, *link, "-Wl,--enable-new-dtags,-rpath,$ORIGIN/../vendor")
    return folder


def check(folder, *words, env=None):
    result = ckptwrap("check", "--json", *words, cwd=folder, env=env)
    return result.returncode, json.loads(result.stdout)


def test_check_passes_a_whole_program_without_running_it(built):
    status, report = check(built, "bin/app")
    assert status == 0 and {"libouter.so", "libinner.so"} <= report["libraries"].keys()
    symbols = subprocess.check_output(["objdump", "-T", "bin/app"], cwd=built, text=True)
    needed = re.findall(r"GLIBC_([\d.]+)", symbols)
    assert report["glibc"] == max(needed, key=lambda each: list(map(int, each.split("."))))
    assert not (built / "ran").exists()


def test_check_says_who_needs_a_library_and_where_it_was_sought(built):
    (built / "vendor/libinner.so").unlink()
    result = ckptwrap("check", "bin/app", cwd=built)
    assert result.returncode == 1
    assert re.search(f"libinner.so is missing.*by libouter.so.*in {built}/vendor", result.stdout)


def test_a_runpath_is_not_inherited_just_as_with_the_real_loader(built):
    assert subprocess.run(["bin/runpath"], cwd=built, capture_output=True).returncode == 127
    assert [each["library"] for each in check(built, "bin/runpath")[1]["missing"]] == [
        "libinner.so"
    ]
    assert check(built, "bin/runpath", "--lib-dir", "vendor")[0] == 0


def test_a_32_bit_build_is_named(built):
    build(built, "old", "void _start(void) {}", "-m32", "-nostdlib", "-static")
    status, report = check(built, "./old")
    assert status == 1 and "32-bit" in report["problems"][0]
    build(
        built, "vendor/libinner.so", "int inner(void) { return 0; }", "-m32", "-nostdlib", "-shared"
    )
    assert "libinner.so is 32-bit" in check(built, "bin/app")[1]["problems"][0]


def test_another_architecture_is_named(built):
    with open(built / "bin/app", "r+b") as file:
        file.seek(18)
        file.write((21).to_bytes(2, "little"))
    assert "PowerPC" in check(built, "bin/app")[1]["problems"][0]
    result = ckptwrap("run", "--", "bin/app", cwd=built)
    assert result.returncode == 126 and "PowerPC" in result.stderr


def test_a_glibc_that_is_too_old_is_named(built):
    data = (built / "bin/app").read_bytes()
    newest = check(built, "bin/app")[1]["glibc"]
    future = "9" + newest[1:]
    (built / "bin/app").write_bytes(
        data.replace(f"GLIBC_{newest}".encode(), f"GLIBC_{future}".encode())
    )
    status, report = check(built, "bin/app")
    assert status == 1 and report["glibc"] == future and "too old" in report["problems"][0]


@pytest.mark.parametrize("name", ["absent", "vendor", "notes"])
def test_check_says_when_it_could_not_look(built, name):
    (built / "notes").write_text("not a program")
    assert ckptwrap("check", name, cwd=built).returncode == 125


@pytest.mark.parametrize("flat", [False, True])
def test_a_staged_program_runs_where_nothing_else_is(built, tmp_path, flat):
    node = tmp_path / "no:de"
    assert ckptwrap("stage", "bin/app", "--to", node, cwd=built).returncode == 0
    assert sorted(os.listdir(node / "lib")) == ["libinner.so", "libouter.so"]
    shutil.rmtree(built)
    (node / "app").chmod(0o644)
    for library in (node / "lib").iterdir() if flat else ():
        library.rename(node / library.name)
    assert ckptwrap("run", "--", "app", cwd=node, env={}).stdout == "42"


def test_a_missing_library_stops_stage_and_is_named_by_run(built):
    (built / "vendor/libinner.so").unlink()
    assert ckptwrap("stage", "bin/app", "--to", "out", cwd=built).returncode == 125
    assert not (built / "out").exists()
    result = ckptwrap("run", "--", "bin/app", cwd=built)
    assert result.returncode == 127 and "ckptwrap: libinner.so is missing" in result.stderr


@pytest.mark.amber
def test_check_finds_the_same_libraries_for_sander_as_ldd(folder, amber_env):
    status, report = check(folder, "sander", env=amber_env)
    listing = subprocess.check_output(["ldd", report["program"]], text=True)
    expected = set(map(os.path.realpath, re.findall(r"(/\S+) \(0x", listing)))
    assert status == 0 and set(map(os.path.realpath, report["libraries"].values())) == expected


def test_staging_again_takes_the_rebuilt_library_and_not_the_old_copy(folder):
    source = "int value(void); int main(void) { return value(); }"
    for value in (1, 2):
        build(folder, "v/libvalue.so", f"int value(void) {{ return {value}; }}", "-shared")
        build(
            folder, "b/app", source, "-Lv", "-lvalue", f"-Wl,--enable-new-dtags,-rpath,{folder}/v"
        )
        assert ckptwrap("stage", "b/app", "--to", ".", cwd=folder).returncode == 0
        assert ckptwrap("run", "--", "./app", cwd=folder).returncode == value


def test_staging_does_not_replace_a_library_that_is_not_the_programs_own(built):
    (built / "out/lib").mkdir(parents=True)
    (built / "out/lib/libinner.so").write_text("someone else's")
    result = ckptwrap("stage", "bin/app", "--to", "out", cwd=built)
    assert result.returncode == 125 and "would replace out/lib/libinner.so" in result.stderr
    assert os.listdir(built / "out/lib") == ["libinner.so"]
