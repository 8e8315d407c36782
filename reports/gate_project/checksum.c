/* FNV-1a over a buffer. Each step waits for the last, so time is in proportion to the steps. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define WORK_PERCENT 100

static PyObject *checksum(PyObject *self, PyObject *argument) {
    const unsigned char *data = (const unsigned char *)PyBytes_AsString(argument);
    if (!data) return NULL;
    const size_t size = (size_t)PyBytes_Size(argument);
    uint64_t sum = 0xcbf29ce484222325u;
    for (size_t left = size * WORK_PERCENT / 100; left;) {
        const size_t count = left < size ? left : size;
        for (size_t i = 0; i < count; i++) sum = (sum ^ data[i]) * 0x100000001b3u;
        left -= count;
    }
    return PyLong_FromUnsignedLongLong(sum);
}

static PyMethodDef methods[] = {{"checksum", checksum, METH_O, NULL}, {NULL, NULL, 0, NULL}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "checksum", NULL, 0, methods};

PyMODINIT_FUNC PyInit_checksum(void) { return PyModule_Create(&module); }
