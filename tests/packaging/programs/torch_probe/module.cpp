// A module that is loaded by `import`.

#include <Python.h>
#include <torch/version.h>

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_module", NULL, -1, NULL};

PyMODINIT_FUNC PyInit__module(void) {
    PyObject *module = PyModule_Create(&definition);
    PyModule_AddIntConstant(module, "MINOR", TORCH_VERSION_MINOR);
    return module;
}
