"""PyPI's sdists with OpenMP or Fortran, built unedited and run on glibc 2.17."""

import json
import zipfile

import pytest
from old_glibc import SERIES, install_for_old_glibc, run_on_old_glibc

from ci.published import published_sdist

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

# numpy's BLAS starts threads of its own, so only those that start later are counted.
THREADS = """import os
os.environ["OMP_NUM_THREADS"] = "3"
import numpy
def threads():
    return len(os.listdir("/proc/self/task"))
points = numpy.random.default_rng(0).random((20000, 3))
before = threads()
"""


@pytest.fixture
def built(tools, tmp_path):
    def build(requirement):
        options = ["-o", tmp_path, "--python", SERIES, "--json"]
        done = tools("wheel", published_sdist(requirement), *options)
        result = json.loads(done.stdout)
        assert "manylinux2014" in result["wheel"]
        assert not result["losses"]
        assert "clang" not in done.stderr
        zipfile.ZipFile(result["wheel"]).extractall(tmp_path / "site")
        # The last numpy that has wheels for glibc 2.17.
        return install_for_old_glibc(tmp_path / "site", "numpy==2.2.6")

    return build


def test_pykdtree_queries_on_openmp_threads(built):
    code = """from pykdtree.kdtree import KDTree
distances, found = KDTree(points).query(points)
print((found == numpy.arange(len(points))).all(), threads() - before)
"""
    assert run_on_old_glibc(built("pykdtree==1.4.3"), THREADS + code) == "True 2\n"


def test_hnswlib_indexes_on_threads(built):
    # It is compiled with -fopenmp, but starts a std::thread for each call, and joins it.
    code = """import hnswlib
index = hnswlib.Index("l2", 3)
index.init_index(len(points))
index.add_items(points, num_threads=3)
callers = set()
def note(label):
    callers.add(__import__("threading").get_native_id())
    return True
found, _ = index.knn_query(points[:300], num_threads=3, filter=note)
print((found[:, 0] == numpy.arange(300)).mean() > 0.95, len(callers - {os.getpid()}) > 1)
"""
    assert run_on_old_glibc(built("hnswlib==0.8.0"), THREADS + code) == "True True\n"


def test_apexpy_converts_coordinates_in_fortran(built):
    site = built("apexpy==2.1.0")
    assert list(site.glob("apexpy.libs/libgfortran-*"))
    # Its README gives 57.48 and 93.59. The Fortran code reads its coefficients from a file.
    code = """from apexpy import Apex
print(*(round(float(x), 1) for x in Apex(date=2015.3).convert(60, 15, "geo", "apex", height=300)))
"""
    assert run_on_old_glibc(site, code) == "57.5 93.6\n"
