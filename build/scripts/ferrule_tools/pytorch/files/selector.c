// Takes the place of a torch extension, and loads the build of it that fits the process's torch.
//
// `import` enters through PyInit_*, and torch.ops.load_library through the constructor. After that
// no call passes through this library. selector.py writes builds.h.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

// Of Python's stable ABI. They are declared here so that one source serves every Python.
typedef struct PyObject PyObject;
extern PyObject *PyExc_ImportError, *PyExc_OSError;
int Py_AddPendingCall(int (*function)(void *), void *argument);
void Py_DecRef(PyObject *object);
char *PyBytes_AsString(PyObject *bytes);
PyObject *PyDict_GetItemString(PyObject *dict, const char *key);
void PyErr_Clear(void);
PyObject *PyErr_Format(PyObject *type, const char *format, ...);
int PyGILState_Ensure(void);
void PyGILState_Release(int state);
PyObject *PyImport_GetModuleDict(void);
PyObject *PyImport_ImportModule(const char *name);
PyObject *PyObject_GetAttrString(PyObject *object, const char *name);
PyObject *PyUnicode_AsUTF8String(PyObject *text);

struct build {
    int major, minor, patch;
    int stable;                // serves every later release too
    const char *library;       // from this file's folder
    const char *without_cuda;  // loads `library` where torch has no CUDA; NULL if it needs none
    int cuda;                  // the major version of CUDA that torch must have, or 0 for any
    const char *needs[16];     // NVIDIA's libraries that it calls
};

// PACKAGE, SUPPORTED, BUILDS, ENTRY_POINTS(X) and FUNCTIONS(X)
#include "builds.h"

static const struct build builds[] = {BUILDS};
static void *loaded;
static char problem[2 * PATH_MAX];
static int problem_is_pending;

static void describe(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(problem, sizeof problem, format, arguments);
    va_end(arguments);
}

// Reads a string of torch.version. It runs no Python code, which could hand the GIL to a thread
// that then waits for the loader's lock while the constructor holds it.
static int read_torch_version(const char *name, char *text, size_t size) {
    PyObject *module = PyDict_GetItemString(PyImport_GetModuleDict(), "torch.version");
    PyObject *value = module ? PyObject_GetAttrString(module, name) : NULL;
    PyObject *bytes = value ? PyUnicode_AsUTF8String(value) : NULL;
    if (bytes)
        snprintf(text, size, "%s", PyBytes_AsString(bytes));
    Py_DecRef(bytes);
    Py_DecRef(value);
    PyErr_Clear();
    return bytes != NULL;
}

// A nightly has the number of the release to come, and not yet its ABI.
static int is_released(const char *version) {
    int length = 0;
    sscanf(version, "%*d.%*d.%*d%n", &length);
    const char *suffix = version + length;
    return *suffix == '\0' || *suffix == '+' || strncmp(suffix, ".post", 5) == 0;
}

static const struct build *choose(const char *version) {
    int major, minor, patch, released = is_released(version);
    if (sscanf(version, "%d.%d.%d", &major, &minor, &patch) != 3)
        return NULL;
    for (size_t i = 0; i < sizeof builds / sizeof *builds; i++) {
        const struct build *build = &builds[i];
        int order = major != build->major ? major - build->major : minor - build->minor;
        if (order == 0 ? released && patch >= build->patch : order > 0 && build->stable)
            return build;
    }
    return NULL;
}

// Whether the build's CUDA code can run beside this torch. If not, `problem` says why.
static int cuda_fits(const struct build *build, const char *version) {
    char cuda[32];
    if (!read_torch_version("cuda", cuda, sizeof cuda)) {
        describe("This call into %s needs CUDA, and torch %s was built without it.", PACKAGE,
                 version);
        return 0;
    }
    if (build->cuda && atoi(cuda) != build->cuda) {
        describe("The kernels of %s need a torch with CUDA %d, and torch %s has CUDA %s.", PACKAGE,
                 build->cuda, version, cuda);
        return 0;
    }
    for (const char *const *name = build->needs; *name; name++) {
        if (!dlopen(*name, RTLD_NOW | RTLD_GLOBAL)) {
            describe("This call into %s needs %s: %s.", PACKAGE, *name, dlerror());
            return 0;
        }
    }
    return 1;
}

#define ADDRESS(id, name) static void *address_##id;
FUNCTIONS(ADDRESS)

static void open_library(const char *relative) {
    Dl_info self;
    char path[2 * PATH_MAX];
    dladdr(&loaded, &self);
    const char *slash = strrchr(self.dli_fname, '/');
    int folder = slash ? slash + 1 - self.dli_fname : 0;
    snprintf(path, sizeof path, "%.*s%s", folder, self.dli_fname, relative);
    // A folder of links to single files, as Bazel makes, has the build beside the link. Where only
    // the selector is linked, the build is beside its target.
    char target[PATH_MAX];
    if (access(path, F_OK) != 0 && realpath(self.dli_fname, target)) {
        folder = strrchr(target, '/') + 1 - target;
        snprintf(path, sizeof path, "%.*s%s", folder, target, relative);
    }
    if (!(loaded = dlopen(path, RTLD_NOW | RTLD_LOCAL))) {
        describe("%s cannot load its library: %s", PACKAGE, dlerror());
        return;
    }
#define LOOK_UP(id, name) address_##id = dlsym(loaded, name);
    FUNCTIONS(LOOK_UP)
}

// Sets `loaded`, or else `problem`. The caller holds the GIL.
static void load(void) {
    char version[128];
    if (!read_torch_version("__version__", version, sizeof version)) {
        describe("%s is an extension of torch. Import torch before loading it.", PACKAGE);
        return;
    }
    const struct build *build = choose(version);
    if (!build) {
        describe("%s was built for torch %s, and this is torch %s%s. Install one of those "
                 "releases of torch, or a build of %s for this one.", PACKAGE, SUPPORTED, version,
                 is_released(version) ? "" : ", a nightly or source build whose ABI is no release's",
                 PACKAGE);
    } else if (!build->without_cuda || cuda_fits(build, version)) {
        open_library(build->library);
    } else {
        open_library(build->without_cuda);
        if (loaded)
            *(const char **)dlsym(loaded, "ferrule_unavailable_reason") = strdup(problem);
    }
}

// A constructor cannot make dlopen fail, so Python raises the error as soon as dlopen returns.
// The selector is then unloaded, so that a second attempt runs the constructor and fails as well.
static int raise_problem(void *unused) {
    (void)unused;
    if (!problem_is_pending)
        return 0;
    Dl_info self;
    dladdr(&loaded, &self);
    void *handle = dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD);
    if (handle && dlclose(handle) == 0)
        Py_AddPendingCall(dlclose, handle);
    PyErr_Format(PyExc_OSError, "%s", problem);
    return -1;
}

__attribute__((constructor)) static void on_dlopen(void) {
    int state = PyGILState_Ensure();
    load();
    if (!loaded) {
        problem_is_pending = 1;
        // Only the main thread runs pending calls. On another, this error becomes the cause of
        // the one that ctypes raises.
        if (syscall(SYS_gettid) != getpid() || Py_AddPendingCall(raise_problem, NULL) != 0)
            PyErr_Format(PyExc_OSError, "%s", problem);
    }
    PyGILState_Release(state);
}

__attribute__((unused)) static void *enter(const char *name) {
    if (!loaded) {
        problem_is_pending = 0;
        PyErr_Clear();
        PyObject *torch = PyImport_ImportModule("torch");
        if (!torch)
            return NULL;
        Py_DecRef(torch);
        load();
    }
    if (!loaded)
        return PyErr_Format(PyExc_ImportError, "%s", problem);
    void *(*entry)(void) = (void *(*)(void))dlsym(loaded, name);
    if (!entry)
        return PyErr_Format(PyExc_ImportError, "%s has no %s for this torch.", PACKAGE, name);
    return entry();
}

#define ENTRY_POINT(id, name) \
    void *entry_##id(void) __asm__(name); \
    void *entry_##id(void) { return enter(name); }
ENTRY_POINTS(ENTRY_POINT)

// dlsym on the selector, as ctypes calls it, answers with the address in the chosen build.
#define FUNCTION(id, name) \
    static void *resolve_##id(void) { return address_##id; } \
    void function_##id(void) __asm__(name) __attribute__((ifunc("resolve_" #id)));
FUNCTIONS(FUNCTION)
