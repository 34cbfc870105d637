/* Each function returns a count, and the reason when the driver could not be asked. */
#include <Python.h>
#include <cuda_runtime_api.h>
#include <errno.h>
#include <infiniband/verbs.h>

static PyObject *rdma_devices(PyObject *module, PyObject *unused) {
    int count = 0;
    struct ibv_device **devices = ibv_get_device_list(&count);
    if (!devices) return Py_BuildValue("is", 0, strerror(errno));
    ibv_free_device_list(devices);
    return Py_BuildValue("is", count, NULL);
}

static PyObject *gpus(PyObject *module, PyObject *unused) {
    int count = 0;
    cudaError_t status = cudaGetDeviceCount(&count);
    if (status != cudaSuccess) return Py_BuildValue("is", 0, cudaGetErrorName(status));
    return Py_BuildValue("is", count, NULL);
}

static PyMethodDef functions[] = {
    {"rdma_devices", rdma_devices, METH_NOARGS},
    {"gpus", gpus, METH_NOARGS},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "hardware_count", NULL, 0, functions};

PyMODINIT_FUNC PyInit_hardware_count(void) { return PyModuleDef_Init(&definition); }
