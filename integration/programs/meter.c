/* A module that tells callgrind what to count, and has a pass-through hook to compare ours with. */

#include <Python.h>
#include <valgrind/callgrind.h>

static PyObject *instrument(PyObject *module, PyObject *unused) {
    CALLGRIND_START_INSTRUMENTATION;
    Py_RETURN_NONE;
}

static PyObject *zero(PyObject *module, PyObject *unused) {
    CALLGRIND_ZERO_STATS;
    Py_RETURN_NONE;
}

static PyObject *dump(PyObject *module, PyObject *label) {
    CALLGRIND_DUMP_STATS_AT(PyBytes_AS_STRING(label));
    Py_RETURN_NONE;
}

#if PY_MINOR_VERSION >= 11
/* This compiles to a single jump. */
static PyObject *pass_through(PyThreadState *thread, struct _PyInterpreterFrame *frame, int throw) {
    return _PyEval_EvalFrameDefault(thread, frame, throw);
}

static PyObject *set_hook(PyObject *module, PyObject *unused) {
    _PyInterpreterState_SetEvalFrameFunc(PyInterpreterState_Get(), pass_through);
    Py_RETURN_NONE;
}
#endif

static PyMethodDef methods[] = {
    {"instrument", instrument, METH_NOARGS},
    {"zero", zero, METH_NOARGS},
    {"dump", dump, METH_O},
#if PY_MINOR_VERSION >= 11
    {"set_hook", set_hook, METH_NOARGS},
#endif
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "meter", NULL, 0, methods};

PyMODINIT_FUNC PyInit_meter(void) {
    PyObject *module = PyModule_Create(&definition);
#ifdef Py_GIL_DISABLED
    PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    return module;
}
