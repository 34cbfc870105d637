"""Turns zig's pieces into an ordinary sysroot for its clang and lld.

`zig cc` compiles libc++ from source and generates glibc stubs that hold only the symbols of the
wanted version. But it also picks its own defaults, refuses many linker options, and links LLVM's
unwinder. So it is run once, and builds then use plain clang on what it made.
"""

import shlex
import shutil
from functools import partial
from itertools import pairwise
from pathlib import Path

from ferrule_tools import pins
from ferrule_tools.cache import cached, digest, file_digest, remove_tree
from ferrule_tools.conda import SUBDIRS, conda_environment
from ferrule_tools.errors import ToolError
from ferrule_tools.progress import Command, Step, step
from ferrule_tools.sources.archive import folders_hash
from ferrule_tools.toolchain import old_headers
from ferrule_tools.toolchain.launchers import FILES
from ferrule_tools.toolchain.parallel import compile_jobs, on_cores, run_all
from ferrule_tools.toolchain.programs import Programs
from ferrule_tools.toolchain.setup import Compiler
from ferrule_tools.toolchain.target import Target

# glibc's forced unwind (pthread_exit, which ends CPython's daemon threads) goes through libgcc_s,
# and crashes in frames that belong to another unwinder. So everything links a stub with these
# symbols, and the machine's real libgcc_s serves them at run time.
_UNWINDER = {
    "GCC_3.0": "DeleteException Find_FDE ForcedUnwind GetDataRelBase GetGR GetIP "
    "GetLanguageSpecificData GetRegionStart GetTextRelBase RaiseException Resume SetGR SetIP",
    "GCC_3.3": "Backtrace FindEnclosingFunction GetCFA Resume_or_Rethrow",
    "GCC_3.3.1": "__gcc_personality_v0",
    "GCC_4.2.0": "GetIPInfo",
}

# Each library of a wheel has its own libc++, and so its own type_info for std::exception. They
# must be compared by name, or one library could not catch what another throws.
_TYPES_BY_NAME = "-D_LIBCPP_TYPEINFO_COMPARISON_IMPLEMENTATION=2"


def sysroot_key(target: Target) -> str:
    code = [Path(__file__), Path(old_headers.__file__), FILES / "crtbegin.c"]
    tools = [pins.tools()["pypi"]["ziglang"], pins.tools()["cpu-detection"]]
    return digest(target, tools, pins.source("libc++"), list(map(file_digest, code)))


def build_sysroot(programs: Programs, target: Target) -> Path:
    def make(root: Path) -> None:
        with step(f"build libc++ and a glibc {target.glibc} sysroot for {target.arch}") as build:
            _verify_libcxx(programs.zig.parent)
            builder = _Builder(build, programs, target, root)
            run_all(builder.build, partial(install_libgcc, target))

    return cached("sysroots", f"{target.policy}-{sysroot_key(target)}", make)


def clang_compiler(programs: Programs, target: Target) -> Compiler:
    root = build_sysroot(programs, target)
    clang = [str(programs.zig), "clang", "--no-default-config"]
    options = ["--start-no-unused-arguments", *clang_options(programs, target, root)]
    return Compiler(
        commands={
            language: [*clang, f"--driver-mode={mode}", *options]
            for language, mode in (("c", "gcc"), ("c++", "g++"))
        },
        names={"c": ("cc", "gcc", "clang"), "c++": ("c++", "g++", "clang++")},
        linker=[str(programs.zig), "ld.lld"],
        sysroot=root,
        archives=("libc++.a", "libgcc.a"),
    )


def clang_options(programs: Programs, target: Target, root: Path) -> list[str]:
    return [
        f"--target={target.triple}",
        f"--sysroot={root}",
        f"-resource-dir={programs.zig.parent / 'lib'}",
        "-stdlib=libc++",
        "-fPIC",
        *(root / "defines").read_text().split(),
    ]


def install_libgcc(target: Target) -> Path:
    """The prefix of GCC's static runtime, of which clang's sysroot takes one file."""
    spec = f"libgcc-devel_{SUBDIRS[target.arch]}=={pins.tools()['cpu-detection']}"
    return conda_environment("libgcc", [spec])


def _verify_libcxx(zig_root: Path) -> None:
    pin = pins.source("libc++")
    if (found := folders_hash(zig_root, pin.zig)) != pin.contents:
        raise ToolError(
            f"The libc++ source in {zig_root} has the hash {found}, not the pinned {pin.contents}.",
            f"Delete {zig_root.parent} so that it is installed again, and check your index.",
        )


class _Builder:
    def __init__(self, current: Step, programs: Programs, target: Target, root: Path) -> None:
        self.step, self.programs, self.target, self.root = current, programs, target, root
        self.scratch = root / "scratch"
        self.lib = root / "usr/lib"

    def build(self) -> None:
        self.scratch.mkdir()
        self.lib.mkdir(parents=True)
        (self.scratch / "main.cc").write_text("int main() { try { throw 1; } catch (...) {} }\n")
        self._headers(self._preprocess())
        made = {
            Path(word).name: self.scratch / word
            for word in self._link()
            if (self.scratch / word).is_file()
        }
        self._glibc(made)
        self._start_files(made)
        self._unwinder()
        self._builtins(made["libcompiler_rt.a"])
        self._libcxx(made)
        glibc = self._defined("-D", *self.lib.glob("lib*.so.*"))
        glibc |= self._defined("-g", self.lib / "libc_nonshared.a")
        old_headers.prune_headers(self.root / "usr/include", self.target, glibc)
        remove_tree(self.scratch)

    def _run(self, command: Command, **env: str) -> str:
        env = {"ZIG_GLOBAL_CACHE_DIR": "zig", "ZIG_LOCAL_CACHE_DIR": "zig", "TMPDIR": ".", **env}
        return self.step.run(command, env=env, cwd=self.scratch)

    def _preprocess(self) -> list[str]:
        return self._zig("ZIG_VERBOSE_CC", "c++", "-O2", "-g0", "-s", "-E", "-o", "main.ii")

    def _link(self) -> list[str]:
        """Compiles libc++ and the rest on the way. `zig c++` would too, but it takes no -j."""
        jobs = compile_jobs()
        # zig counts two threads that only wait, and hands out no file while the thread that does
        # so compiles one itself. Two compiles more than the jobs keep the cores busy, and fit in
        # the jobs' memory, since each takes under a third of one's.
        threads = jobs + 4 if jobs > 1 else 1
        options = ["-OReleaseFast", "-fstrip", "-fPIE", "-lc++", "-lc", f"-j{threads}"]
        with on_cores(jobs):
            return self._zig("ZIG_VERBOSE_LINK", "build-exe", *options)

    def _zig(self, verbose: str, verb: str, *options: str) -> list[str]:
        """The last command that zig ran for main.cc."""
        triple = f"{self.target.arch}-linux-gnu.{self.target.glibc}"
        command = [verb, "-target", triple, "-fPIC", *options, "main.cc"]
        lines = self._run([self.programs.zig, *command], **{verbose: "1"}).splitlines()
        return [line for line in lines if "ld.lld " in line or " clang " in line][-1].split()

    def _compile(self, source: Path, output: Path, *options: str) -> None:
        common = clang_options(self.programs, self.target, self.root)
        self._run(
            [self.programs.zig, "clang", *common, "-O2", *options, "-c", source, "-o", output]
        )

    def _script(self, text: str, *names: str) -> None:
        for name in names:
            (self.lib / name).write_text(f"{text}\n")

    def _headers(self, words: list[str]) -> None:
        include = self.root / "usr/include"
        folders = [self.scratch / b for a, b in pairwise(words) if a == "-isystem"]
        for folder in reversed(folders):
            if folder.parent.name in ("libcxx", "libcxxabi"):
                shutil.copytree(folder, include / "c++/v1", dirs_exist_ok=True)
            elif folder.parent.parent.name == "libc":
                shutil.copytree(folder, include, dirs_exist_ok=True)
        defines = [word for word in words if word.startswith(("-D_LIBC", "-D__GLIBC"))]
        (self.root / "defines").write_text(shlex.join([*defines, _TYPES_BY_NAME]))

    def _glibc(self, made: dict[str, Path]) -> None:
        stubs = sorted(name for name in made if ".so." in name and name.startswith("lib"))
        for name in stubs:
            shutil.copyfile(made[name], self.lib / name)
            self._script(f"INPUT(AS_NEEDED({name}))", f"{name.partition('.')[0]}.so")
        shutil.copyfile(made["libc_nonshared.a"], self.lib / "libc_nonshared.a")
        # glibc 2.34 merged these into libc, so newer projects no longer ask for them.
        others = " ".join(name for name in stubs if name != "libc.so.6")
        self._script(f"GROUP(libc.so.6 libc_nonshared.a AS_NEEDED({others}))", "libc.so")

    def _start_files(self, made: dict[str, Path]) -> None:
        (self.scratch / "empty.c").touch()
        self._compile(self.scratch / "empty.c", self.scratch / "empty.o")
        self._compile(FILES / "crtbegin.c", self.scratch / "crtbegin.o")
        for source, names in (
            (made["Scrt1.o"], ("Scrt1.o", "crt1.o")),
            (self.scratch / "crtbegin.o", ("crtbeginS.o", "crtbegin.o")),
            (self.scratch / "empty.o", ("crti.o", "crtn.o", "crtendS.o", "crtend.o")),
        ):
            for name in names:
                shutil.copyfile(source, self.lib / name)

    def _unwinder(self) -> None:
        code, versions = "", ""
        for version, short_names in _UNWINDER.items():
            names = [n if n.startswith("_") else f"_Unwind_{n}" for n in short_names.split()]
            code += "".join(f"void {name}(void) {{}}\n" for name in names)
            versions += f"{version} {{ global: {'; '.join(names)}; }};\n"
        (self.scratch / "unwind.c").write_text(code)
        (self.scratch / "unwind.map").write_text(versions)
        self._compile(self.scratch / "unwind.c", self.scratch / "unwind.o")
        options = ["-shared", "-soname=libgcc_s.so.1", "--version-script=unwind.map", "unwind.o"]
        self._run([self.programs.zig, "ld.lld", *options, "-o", self.lib / "libgcc_s.so.1"])
        self._script("INPUT(AS_NEEDED(libgcc_s.so.1))", "libgcc_s.so", "libgcc_eh.a", "libunwind.a")

    def _defined(self, table: str, *files: Path) -> set[str]:
        listing = self._run([self.programs.llvm("nm"), table, "-j", "--defined-only", *files])
        return {line.partition("@")[0] for line in listing.splitlines() if line.strip()}

    def _builtins(self, archive: Path) -> None:
        """zig's builtins include plain versions of memcpy, cos and more, and glibc's are faster.
        Their CPU detection is a stub that finds no feature, so libgcc's takes its place."""
        ar, objcopy = self.programs.llvm("ar"), self.programs.llvm("objcopy")
        (libgcc,) = install_libgcc(self.target).glob("lib/gcc/*/*/libgcc.a")
        self._run([ar, "x", libgcc, "cpuinfo.o"])
        names = self._defined("-D", self.lib / "libc.so.6", self.lib / "libm.so.6")
        names |= self._defined("-g", self.scratch / "cpuinfo.o")
        (self.scratch / "replaced.txt").write_text("\n".join(sorted(names)))
        self._run([objcopy, "--localize-symbols=replaced.txt", archive, self.lib / "libgcc.a"])
        self._run([ar, "rs", self.lib / "libgcc.a", "cpuinfo.o"])
        self._script("INPUT(-lgcc)", "libatomic.a")

    def _libcxx(self, made: dict[str, Path]) -> None:
        zig_lib = self.programs.zig.parent / "lib"
        casts = self.scratch / "private_typeinfo.o"
        self._compile(
            zig_lib / "libcxxabi/src/private_typeinfo.cpp",
            casts,
            *("-std=c++23", "-DNDEBUG", "-fvisibility=hidden", f"-ffile-prefix-map={zig_lib}=."),
            *("-D_LIBCXXABI_BUILDING_LIBRARY", "-D_LIBCPP_BUILDING_LIBRARY"),
            f"-I{zig_lib / 'libcxx/src'}",
        )
        ar = self.programs.llvm("ar")
        self._run([ar, "r", made["libc++abi.a"], casts])
        self._run([ar, "qLs", self.lib / "libc++.a", made["libc++.a"], made["libc++abi.a"]])
        self._script("INPUT(-lc++)", "libc++abi.a", "libstdc++.a", "libstdc++fs.a", "libsupc++.a")
