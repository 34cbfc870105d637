"""The guest's kernel and initial file system, made once in the user's cache. Neither needs root."""

import lzma
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from ci.labs import LabUnavailable, require
from ferrule_tools.cache import cached, digest, file_digest

# Debian's cloud kernel has no 9p.
_METAPACKAGE = "linux-image-amd64"
_MODULES = (
    *("virtio_pci", "virtio_net", "9pnet_virtio", "9p", "dummy"),
    # rdma_rxe asks for its checksum only when a device is added, so nothing lists it.
    *("crc32_generic", "ib_uverbs", "rdma_rxe"),
)
_INIT = Path(__file__).with_name("init.sh")


def _run(*command: str | Path, cwd: Path | None = None, given: bytes = b"") -> bytes:
    done = subprocess.run(command, cwd=cwd, input=given, capture_output=True)
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()
        raise LabUnavailable(f"The RDMA lab cannot make its image: {command[0]}: {said}")
    return done.stdout


def _newest_kernel_package() -> str:
    if shutil.which("apt-cache"):
        command = ["apt-cache", "depends", _METAPACKAGE]
        for word in subprocess.run(command, capture_output=True, text=True).stdout.split():
            if word.startswith("linux-image-") and word != _METAPACKAGE:
                return word
    raise LabUnavailable(
        f"apt does not know Debian's {_METAPACKAGE}. On Debian, run `apt-get update`; elsewhere, "
        "set FERRULE_LAB_KERNEL to the .deb file of a Debian kernel."
    )


def _unpack_kernel(package: Path, scratch: Path, into: Path) -> None:
    """Keeps the kernel, and the modules that the lab needs, numbered in their order of loading."""
    _run(require("dpkg-deb", "dpkg"), "--extract", package, scratch)
    kernel = next(scratch.glob("boot/vmlinuz-*"), None)
    if kernel is None:
        raise LabUnavailable(f"{package} holds no kernel. Name a linux-image package.")
    release = kernel.name.removeprefix("vmlinuz-")
    base = scratch if (scratch / "lib/modules").exists() else scratch / "usr"
    _run(require("depmod", "kmod"), "--basedir", base, release)
    query = ("--dirname", base, "--set-version", release, "--config", os.devnull, "--show-depends")
    steps = _run(require("modprobe", "kmod"), *query, "--all", *_MODULES).decode().splitlines()
    files = (Path(s.removeprefix("insmod ").strip()) for s in steps if s.startswith("insmod "))
    (into / "modules").mkdir()
    for index, file in enumerate(dict.fromkeys(files)):
        code = lzma.decompress(file.read_bytes()) if file.suffix == ".xz" else file.read_bytes()
        (into / "modules" / f"{index:02}-{file.name.removesuffix('.xz')}").write_bytes(code)
    shutil.copyfile(kernel, into / "vmlinuz")


def _kernel_folder() -> Path:
    named = os.environ.get("FERRULE_LAB_KERNEL")
    if named and not os.path.isfile(named):
        raise LabUnavailable(f"FERRULE_LAB_KERNEL names {named}, which is not a file.")
    name = file_digest(Path(named))[:16] if named else _newest_kernel_package()

    def make(folder: Path) -> None:
        with tempfile.TemporaryDirectory(dir=folder) as temporary:
            scratch = Path(temporary)
            if not named:
                # apt checks the file against the distribution's signed index.
                _run("apt-get", "-oAPT::Sandbox::User=", "download", name, cwd=scratch)
            package = Path(named) if named else next(scratch.glob("*.deb"))
            _unpack_kernel(package, scratch / "tree", folder)

    return cached("labs", f"{name}-{digest(_MODULES)}", make)


def boot_files() -> tuple[Path, Path]:
    """The kernel and its initramfs."""
    busybox, cpio = Path(require("busybox", "busybox-static")), require("cpio", "cpio")
    if subprocess.run(["ldd", busybox], capture_output=True).returncode == 0:
        raise LabUnavailable(f"{busybox} needs libraries. Install the package busybox-static.")
    kernel = _kernel_folder()

    def make(folder: Path) -> None:
        tree = folder / "tree"
        shutil.copytree(kernel / "modules", tree / "modules")
        for name in ("bin", "dev", "host"):
            (tree / name).mkdir()
        for source, name in ((busybox, "bin/busybox"), (_INIT, "init")):
            shutil.copyfile(source, tree / name).chmod(0o755)
        names = "".join(f"{path.relative_to(tree)}\n" for path in sorted(tree.rglob("*")))
        archive = _run(cpio, "-o", "-H", "newc", "-R", "0:0", cwd=tree, given=names.encode())
        (folder / "initramfs").write_bytes(archive)
        shutil.rmtree(tree)

    key = digest(kernel.name, file_digest(busybox), file_digest(_INIT))
    return kernel / "vmlinuz", cached("labs", f"initramfs-{key}", make) / "initramfs"
