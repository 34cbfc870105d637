"""Which conda-forge package to ask for, by the name that a failed build gives."""

import re

# For each package: its headers' names or folders, libraries, programs and CMake or pkg-config
# names, each as `_plain` writes it. A package's own name counts too.
_PACKAGES = {
    "alsa-lib": "alsa asound",
    "bzip2": "bzlib bz2",
    "c-ares": "ares cares",
    "cairo": "",
    "cyrus-sasl": "sasl sasl2",
    "eigen": "eigen3",
    "expat": "",
    "fftw": "fftw3 fftw3f",
    "freetype": "freetype2 ft2build",
    "geos": "geos_c",
    "glib": "glib-2.0 gobject-2.0",
    "gmp": "",
    "graphviz": "cgraph",
    "gsl": "",
    "hdf5": "",
    "icu": "unicode icuuc icu-uc icu-i18n",
    "krb5": "gssapi gssapi_krb5",
    "lcms2": "",
    "leveldb": "",
    "libarchive": "",
    "libboost-devel": "boost",
    "libbrotli": "brotli brotlienc brotlidec",
    "libcurl": "",
    "libev": "",
    "libevent": "event2",
    "libffi": "",
    "libgdal-core": "gdal",
    "libgit2": "",
    "libjpeg-turbo": "jpeg jpeglib turbojpeg",
    "liblzma": "",
    "libnetcdf": "nc",
    "libpng": "png16",
    "libpq": "libpq-fe pq-fe pg postgresql",
    "librdkafka": "",
    "libsndfile": "",
    "libsodium": "",
    "libssh2": "",
    "libtiff": "tiffio",
    "libusb": "usb-1.0",
    "libuv": "",
    "libwebp": "",
    "libxcb": "",
    "libxcrypt": "crypt",
    "libxml2": "xml xml-2.0",
    "libxslt": "exslt",
    "lz4-c": "lz4 lz4frame",
    "lzo": "lzo1x lzo2",
    "mariadb-connector-c": "mariadb",
    "mpfr": "",
    "mysql-devel": "mysql mysqlclient",
    "ncurses": "curses ncursesw",
    "openblas": "blas cblas lapack lapacke",
    "openjpeg": "openjp2",
    "openldap": "ldap lber",
    "openssl": "ssl crypto",
    "pcre2": "pcre2-8",
    "portaudio": "",
    "proj": "",
    "readline": "",
    "snappy": "snappy-c",
    "sqlite": "sqlite3",
    "unixodbc": "sql sqlext odbc",
    "yaml": "yaml-0.1",
    "zeromq": "zmq",
    "zlib": "z zconf libzlib",
    "zstd": "",
}


def _plain(name: str) -> str:
    """libxml/tree.h gives xml, /usr/lib/libz.so gives z, and pg_config gives pg."""
    name = name.lower().rpartition("/")[2] if name.startswith("/") else name.lower()
    ending = r"(\.(h|hpp|a|so.*)|[-_]config|-dev(el)?)$"
    return re.sub(ending, "", name.partition("/")[0]).removeprefix("lib")


_BY_NAME = {
    _plain(name): package
    for package, names in _PACKAGES.items()
    for name in (package, *names.split())
}


def package_for(name: str) -> str | None:
    """The package with that header, library, `*-config` program or CMake package, if known."""
    return _BY_NAME.get(_plain(name))
