"""The independent rebuild: cibuildwheel, in podman, on an image that is made here.

The image is conda-forge's packages on glibc 2.28, laid out as PyPA's manylinux images are. podman
keeps it in a private store, and pulls nothing.
"""

import os
import resource
import shutil
import ssl
import sys
import tarfile
import tempfile
from pathlib import Path

from ci.release.reproduce import compare
from ferrule_tools.conda import conda_environment
from ferrule_tools.errors import ToolError
from ferrule_tools.progress import step

_IMAGE = "localhost/ferrule-manylinux"
_UTILITIES = "bash coreutils diffutils findutils gawk grep gzip sed tar which"
# What the manylinux policy promises besides glibc, and PyPI's and conda's programs count on.
_LIBRARIES = ("libgcc_s.so.1", "libstdc++.so.6", "libz.so.1")
_PROCESSES = 4096
_CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
# The settings by which this machine reaches its registries.
_PASSED_ON = "PIP_INDEX_URL UV_DEFAULT_INDEX FERRULE_CONDA_CHANNEL"


def podman() -> str:
    if not (found := shutil.which("podman")):
        raise ToolError("There is no podman.", "Run `ci/install-labs release` as root.")
    return found


def rebuild_in_container(sdist: Path, wheel: Path) -> None:
    with tempfile.TemporaryDirectory(prefix="ferrule-container-") as name:
        scratch = Path(name)
        env = _private_podman(scratch)
        image = _make_image(scratch / "image.tar")
        with step("build with cibuildwheel, in a container") as current:
            print(f"  the log is {current.log}", file=sys.stderr)
            settings = ["PATH=/usr/local/bin:/usr/bin:/bin", "LANG=C.UTF-8", "HOME=/root"]
            settings += [f"{v}={_CERTIFICATES}" for v in ("SSL_CERT_FILE", "CARGO_HTTP_CAINFO")]
            settings += [f"PIP_CERT={_CERTIFICATES}"]
            changes = [f"--change=ENV {setting}" for setting in settings]
            try:
                current.run([podman(), "import", *changes, image, _IMAGE], env=env)
                command = [sys.executable, "-m", "cibuildwheel", "--only=cp310-manylinux_x86_64"]
                current.run([*command, "--output-dir=out", sdist], env=env, cwd=scratch)
            finally:
                current.run([podman(), "rmi", "--all", "--force"], env=env)
        (rebuilt,) = (scratch / "out").glob("*.whl")
        compare(wheel, rebuilt, "cibuildwheel")


def _private_podman(scratch: Path) -> dict[str, str]:
    # podman's default limits can be higher than a sandbox may set. It lowers its own to pid_max.
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    limits = [f"nofile={files}:{files}", f"nproc={_PROCESSES}:{_PROCESSES}"]
    (scratch / "containers.conf").write_text(
        f"[containers]\ndefault_ulimits = {limits}\n"
        "[engine]\ncgroup_manager = 'cgroupfs'\nevents_logger = 'none'\nruntime = 'runc'\n"
        f"tmp_dir = '{scratch}/tmp'\n"
    )
    (scratch / "storage.conf").write_text(
        f"[storage]\ndriver = 'overlay'\ngraphroot = '{scratch}/store'\nrunroot = '{scratch}/run'\n"
    )
    return {
        **{name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
        "CONTAINERS_CONF": str(scratch / "containers.conf"),
        "CONTAINERS_STORAGE_CONF": str(scratch / "storage.conf"),
        "CIBW_CACHE_PATH": str(scratch / "cibuildwheel"),
        "CIBW_MANYLINUX_X86_64_IMAGE": _IMAGE,
        "CIBW_ENVIRONMENT_PASS_LINUX": _PASSED_ON,
        "CIBW_CONTAINER_ENGINE": (
            "podman; create_args: --pull=never --network=host; disable_host_mount: true"
        ),
    }


def _make_image(tarball: Path) -> Path:
    system = conda_environment(
        "image", [*_UTILITIES.split(), "libstdcxx", "libzlib", "sysroot_linux-64=2.28"]
    )
    (sysroot,) = system.glob("*-conda-linux-gnu/sysroot")
    pythons = {
        # cibuildwheel runs its own helpers with 3.9.
        tag: conda_environment(f"image-{tag}", [f"python={series}", "pip", "python-build"])
        for tag, series in (("cp39", "3.9"), ("cp310", "3.10"))
    }
    links = {
        "bin": "usr/bin",
        "lib64": "usr/lib64",
        **{f"usr/lib64/{library.name}": str(library) for library in (sysroot / "lib64").iterdir()},
        **{f"usr/lib64/{name}": f"{system}/lib/{name}" for name in _LIBRARIES},
        "usr/lib/locale": f"{sysroot}/usr/lib/locale",
        "usr/bin/sh": f"{system}/bin/bash",
        "usr/bin/ldd": f"{sysroot}/usr/bin/ldd",
        **{f"usr/bin/{program.name}": str(program) for program in (system / "bin").iterdir()},
        **{f"opt/python/{tag}-{tag}": str(prefix) for tag, prefix in pythons.items()},
    }
    with step("make the image"), tarfile.open(tarball, "w", dereference=False) as tar:
        # conda's files name their own prefix, so each keeps the path that it has here.
        for prefix in (system, *pythons.values()):
            tar.add(prefix)
        for name, target in links.items():
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, target
            tar.addfile(link)
        folder = tarfile.TarInfo("tmp")
        folder.type, folder.mode = tarfile.DIRTYPE, 0o1777
        tar.addfile(folder)
        trusted = ssl.get_default_verify_paths().cafile or system / "ssl/cacert.pem"
        tar.add(os.path.realpath(trusted), _CERTIFICATES)
    return tarball
