"""`--library`: where a library can come from, how it is linked, and when it is refused."""

import hashlib
import json
import shlex
import subprocess
import tarfile

import pytest
from test_compilers import OTHER_ARCH, c_project, needed
from test_small_projects import answer, exports, write

from ci.manual import block
from ferrule_tools.cache import cache_root
from ferrule_tools.config import Config, load_config
from ferrule_tools.errors import ToolError, UsageError
from ferrule_tools.libraries.prepare import library_prefixes
from ferrule_tools.toolchain.gcc import gcc_compiler
from ferrule_tools.toolchain.setup import Setup
from ferrule_tools.toolchain.target import Target
from ferrule_tools.wheel.explain import explain_output

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

USER = c_project("the_answer()", "#include <answer.h>", "libraries=['answer']")
HEADER = "int the_answer(void);"
CODE = "int the_answer(void) { return 42; }"
NEW_CODE = "#include <sys/random.h>\nint the_answer(void) { return getrandom(0, 0, 0); }"


def installed(folder, *kinds, code=CODE, flags="", target=None):
    """A prefix with libanswer as an archive (`a`), a shared library (`so`), or both."""
    write(folder, {"include/answer.h": HEADER, "lib/a.c": code, "LICENSE": "Answer's terms"})
    compiler = gcc_compiler(target or Target(), Setup())
    cc, ar = shlex.join(compiler.commands["c"]), compiler.tools["ar"][0]
    scripts = {
        "a": f"{cc} {flags} -c a.c && {ar} rcs libanswer.a a.o",
        "so": f"{cc} -shared a.c -o libanswer.so -Wl,-soname,libanswer.so",
    }
    for kind in kinds:
        subprocess.run(scripts[kind], shell=True, cwd=folder / "lib", check=True)
    return folder


def prefixes(folder, *entries):
    return library_prefixes(Config(library=entries), folder, Target(), Setup("gcc"))


def credited(site):
    sbom = json.loads(next(site.glob("*.dist-info/sboms/ferrule.cdx.json")).read_text())
    return {part["name"]: part for part in sbom["components"]}


def test_packages_with_archives_are_linked_statically_and_credited(tools, build, tmp_path):
    top = "#include <yaml.h>\n#include <zlib.h>"
    value = "(*yaml_get_version_string() == '0') + (zlibVersion()[2] - '0') * 10"
    # A folder that has a package's name is not a prefix.
    files = c_project(value, top, "libraries=['yaml', 'z']", **{"yaml/__init__.py": ""})
    site = build(files, *block("libraries.md", "--library yaml").text.split()[2:])
    assert answer(site) == 31
    (library,) = site.rglob("*.so")
    assert exports(library) == {"PyInit_demo"}
    assert not [name for name in needed(library) if name.startswith(("libz", "libyaml"))]
    assert credited(site)["yaml"]["licenses"] == [{"expression": "MIT"}]
    assert credited(site)["zlib"]["purl"].startswith("pkg:conda/zlib@1.3")
    assert "Permission" in next(site.glob("*.dist-info/licenses/yaml-*/*")).read_text()


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_a_prefix_without_an_archive_is_bundled(build, tmp_path, compiler):
    prefix = installed(tmp_path / "my prefix", "so")
    site = build(USER, "--library", prefix, "--compiler", compiler)
    assert answer(site) == 42
    assert list(site.glob("demo.libs/libanswer-*.so"))
    assert "libanswer" in credited(site)
    assert next(site.glob("*/licenses/libanswer-*/LICENSE")).read_text() == "Answer's terms"
    assert not [p for p in site.rglob("*.so") if bytes(cache_root()) in p.read_bytes()]


def test_a_project_that_names_places_in_usr_gets_the_librarys_files(build, tmp_path):
    prefix = installed(tmp_path / "prefix", "a")
    write(prefix, {"include/answer2/inner.h": HEADER})
    options = "include_dirs=['/usr/include/answer2'], extra_objects=['/usr/lib/libanswer.a']"
    files = c_project("the_answer()", "#include <inner.h>", options)
    assert answer(build(files, "--library", prefix)) == 42


def is_static(prefix):
    return (prefix / "lib/libanswer.so").read_bytes().startswith(b"GROUP(")


def test_an_archive_is_preferred_unless_it_cannot_go_into_a_module(tmp_path):
    code = "__thread int n = 42; int the_answer(void) { return n; }"
    installed(tmp_path / "good", "a", "so", code=code)
    installed(tmp_path / "fixed", "a", "so", code=code, flags="-fno-PIC")
    assert list(map(is_static, prefixes(tmp_path, "./good", "./fixed"))) == [True, False]


def test_a_tar_archive_and_a_single_file_serve_as_a_prefix_does(tmp_path):
    folder = installed(tmp_path / "prefix", "a")
    for name, top in (("flat.tar.gz", "."), ("wrapped.tar", "answer-1.0")):
        with tarfile.open(tmp_path / name, "w:gz") as tar:
            tar.add(folder, top)
    for prefix in prefixes(tmp_path, "flat.tar.gz", "wrapped.tar", "prefix/lib/libanswer.a"):
        assert is_static(prefix)
        assert (prefix / "include/answer.h").read_text() == HEADER
        assert (prefix / "licenses/libanswer/LICENSE").exists()


def test_a_changed_prefix_is_read_again_and_its_paths_lead_to_the_copy(tmp_path):
    folder = installed(tmp_path / "prefix", "a")
    script = "#!/bin/sh\nprefix=/built/elsewhere\necho -I$prefix/include"
    description = "prefix=/built/elsewhere\nlibdir=${prefix}/lib64\nVersion: 7.1\n"
    write(folder, {"bin/answer-config": script, "lib/pkgconfig/answer.pc": description})
    (first,) = prefixes(tmp_path, "./prefix")
    assert subprocess.check_output(first / "bin/answer-config", text=True) == f"-I{first}/include\n"
    assert (
        f"prefix={first}\nlibdir=${{prefix}}/lib\n"
        in (first / "lib/pkgconfig/answer.pc").read_text()
    )
    write(folder, {"include/answer.h": "changed"})
    assert (prefixes(tmp_path, "./prefix")[0] / "include/answer.h").read_text() == "changed"


def test_a_library_that_would_raise_the_glibc_is_refused(tools, tmp_path):
    newer = Target(glibc="2.28")
    shared = installed(tmp_path / "shared", "so", code=NEW_CODE, target=newer)
    project = write(tmp_path / "demo", USER)
    done = tools("wheel", project, "--library", shared, "-o", tmp_path / "out", status=1)
    assert block("libraries.md", "needs GLIBC_2.25").text in done.stderr
    assert not (tmp_path / "out").exists()
    installed(tmp_path / "static", "a", code=NEW_CODE, target=newer)
    with pytest.raises(ToolError, match=r"(?s)libanswer.a needs glibc's getrandom.*--glibc 2\.25"):
        prefixes(tmp_path, "./static")


def test_a_library_for_the_other_cpu_is_refused(tmp_path):
    installed(tmp_path / "other", "a", target=Target(OTHER_ARCH))
    with pytest.raises(UsageError, match=r"libanswer\.a is not for"):
        prefixes(tmp_path, "./other")


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ("./nowhere", "does not exist"),
        ("./empty", "has no include folder"),
        ("./system", "is a whole system"),
        ("notes.txt", "is not a tar archive"),
        ("Lib PQ; rm", "neither a conda-forge package nor a file"),
        ("libpq=0.0.1", "conda-forge has no libpq=0.0.1"),
        ("libzlib", "holds no header.*\nAsk for zlib"),
    ],
)
def test_a_wrong_entry_is_named(tmp_path, entry, said):
    write(tmp_path, {"empty/a": "", "system/include/features.h": "", "notes.txt": "text"})
    with pytest.raises(ToolError, match=said):
        prefixes(tmp_path, entry)


def pinned_project(folder):
    cmake = """cmake_minimum_required(VERSION 3.20)
    project(answer C)
    add_library(answer answer.c)
    target_compile_definitions(answer PRIVATE ANSWER=${ANSWER})
    install(TARGETS answer)
    install(FILES answer.h TYPE INCLUDE)"""
    files = {"CMakeLists.txt": cmake, "answer.h": HEADER, "COPYING": "Answer's terms"}
    write(folder / "source", {**files, "answer.c": CODE.replace("42", "ANSWER")})
    with tarfile.open(folder / "answer.tar.gz", "w:gz") as tar:
        tar.add(folder / "source", "answer-1.0")
    table = block("libraries.md", "library-source.answer").text
    archive = (folder / "answer.tar.gz").read_bytes()
    return {**USER, "pyproject.toml": table, "vendor/answer-1.0.tar.gz": archive}


def test_a_pinned_source_is_verified_then_built_and_credited(tools, build, tmp_path):
    files = pinned_project(tmp_path)
    real = hashlib.sha256(files["vendor/answer-1.0.tar.gz"]).hexdigest()
    done = tools("wheel", write(tmp_path / "demo", files), "-o", tmp_path / "out", status=1)
    assert f"has the SHA-256 {real}, not the pinned 0000" in done.stderr
    site = build({"pyproject.toml": files["pyproject.toml"].replace("0" * 64, real)})
    assert answer(site) == 42
    assert not list(site.glob("*.libs"))
    assert credited(site)["answer"]["licenses"] == [{"expression": "MIT"}]
    assert list(site.glob("*.dist-info/licenses/answer-1.0/COPYING"))


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('sha256 = "0', 'sha256 = "', "no valid `sha256`"),
        ('license = "MIT"', "", "no valid `license`"),
        ("license =", "licence =", "Did you mean 'license'"),
        ('"MIT"', '"free for all"', "no valid `license`"),
        ('version = "1.0"', 'version = "../1"', "no valid `version`"),
    ],
)
def test_a_mistake_in_a_pinned_source_is_named(tmp_path, old, new, said):
    table = block("libraries.md", "library-source.answer").text
    (tmp_path / "pyproject.toml").write_text(table.replace(old, new))
    with pytest.raises(UsageError, match=said):
        load_config(tmp_path / "pyproject.toml")


@pytest.mark.parametrize(
    ("output", "package"),
    [
        ("a.c:1:10: fatal error: libpq-fe.h: No such file or directory", "libpq"),
        ("a.c:1:10: fatal error: 'libxml/tree.h' file not found", "libxml2"),
        ("ld: cannot find -ljpeg: No such file or directory", "libjpeg-turbo"),
        ("Error: pg_config executable not found.", "libpq"),
        ("/bin/sh: 1: xslt-config: not found", "libxslt"),
        ("FileNotFoundError: [Errno 2] No such file or directory: 'gdal-config'", "libgdal-core"),
        ("Package 'libffi', required by 'virtual:world', not found", "libffi"),
        ("a.c:1:10: fatal error: unheard_of.h: No such file or directory", "NAME"),
    ],
)
def test_what_a_build_misses_names_the_package_to_ask_for(output, package):
    assert f"`--library {package}`" in explain_output(output)
