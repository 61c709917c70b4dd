/* Another tool in the process: a PEP 523 hook that counts frames, and a user of co_extra. */

#define Py_BUILD_CORE 1
#include <Python.h>
#if PY_MINOR_VERSION == 8
#include <internal/pycore_pystate.h>
#endif

#if PY_MINOR_VERSION >= 9
#define GET_HOOK() _PyInterpreterState_GetEvalFrameFunc(PyThreadState_Get()->interp)
#define SET_HOOK(hook) _PyInterpreterState_SetEvalFrameFunc(PyThreadState_Get()->interp, hook)
#else
#define GET_HOOK() (PyThreadState_Get()->interp->eval_frame)
#define SET_HOOK(hook) (PyThreadState_Get()->interp->eval_frame = (hook))
#endif

typedef PyObject *(*Evaluator)(void *, void *, void *);
/* This imitates two tools, and holds the hook that each replaced. Functions default to the first tool. */
static Evaluator found[2];
static long frames;
static int passes_on = 1;
/* Python code to run before each frame is passed on, as a debugger has. */
static PyObject *callback;
static int in_callback;

static PyObject *evaluate(int tool, void *first, void *second, void *third) {
    frames++;
    if (callback && !in_callback && !PyErr_Occurred()) {
        in_callback = 1;
        PyObject *result = PyObject_CallObject(callback, NULL);
        in_callback = 0;
        if (!result)
            return NULL;
        Py_DECREF(result);
    }
    return (passes_on ? found[tool] : (Evaluator)_PyEval_EvalFrameDefault)(first, second, third);
}

static PyObject *hook(void *first, void *second, void *third) { return evaluate(0, first, second, third); }
static PyObject *second_hook(void *first, void *second, void *third) { return evaluate(1, first, second, third); }

static PyObject *pass_on(PyObject *module, PyObject *value) {
    passes_on = PyObject_IsTrue(value);
    Py_RETURN_NONE;
}

static PyObject *set_callback(PyObject *module, PyObject *value) {
    Py_INCREF(value);
    callback = value == Py_None ? NULL : value;
    Py_RETURN_NONE;
}

static PyObject *install(PyObject *module, PyObject *arguments) {
    int tool = PyTuple_Size(arguments) && PyObject_IsTrue(PyTuple_GetItem(arguments, 0));
    found[tool] = (Evaluator)GET_HOOK();
    SET_HOOK((_PyFrameEvalFunction)(tool ? second_hook : hook));
    Py_RETURN_NONE;
}

/* Like most tools, this restores the hook that it replaced, without checking which is installed now. */
static PyObject *uninstall(PyObject *module, PyObject *arguments) {
    int tool = PyTuple_Size(arguments) && PyObject_IsTrue(PyTuple_GetItem(arguments, 0));
    SET_HOOK((_PyFrameEvalFunction)found[tool]);
    Py_RETURN_NONE;
}

static PyObject *first(PyObject *module, PyObject *unused) {
    Evaluator now = (Evaluator)GET_HOOK();
    int is_default = now == (Evaluator)_PyEval_EvalFrameDefault;
    int is_other = now == hook || now == second_hook;
    return PyUnicode_FromString(is_other ? "other" : is_default ? "default" : "perftramp");
}

static PyObject *count(PyObject *module, PyObject *unused) { return PyLong_FromLong(frames); }

/* This would crash on NULL or on another tool's value, so the tests would notice either. */
static void release(void *value) { Py_DECREF((PyObject *)value); }

static PyObject *request_index(PyObject *module, PyObject *unused) {
    return PyLong_FromSsize_t(_PyEval_RequestCodeExtraIndex(release));
}

static PyObject *set_extra(PyObject *module, PyObject *arguments) {
    PyObject *code, *value;
    Py_ssize_t index;
    if (!PyArg_ParseTuple(arguments, "OnO", &code, &index, &value) ||
        _PyCode_SetExtra(code, index, value) < 0) {
        return NULL;
    }
    Py_INCREF(value);
    Py_RETURN_NONE;
}

static PyObject *get_extra(PyObject *module, PyObject *arguments) {
    PyObject *code;
    Py_ssize_t index;
    void *value = NULL;
    if (!PyArg_ParseTuple(arguments, "On", &code, &index) || _PyCode_GetExtra(code, index, &value) < 0) {
        return NULL;
    }
    return Py_BuildValue("O", value ? (PyObject *)value : Py_None);
}

static PyObject *in_sub_interpreter(PyObject *module, PyObject *source) {
    const char *text = PyUnicode_AsUTF8(source);
    PyThreadState *main = PyThreadState_Swap(NULL), *sub = Py_NewInterpreter();
    int status = PyRun_SimpleString(text);
    Py_EndInterpreter(sub);
    PyThreadState_Swap(main);
    return PyBool_FromLong(status == 0);
}

static PyObject *errno_after(PyObject *module, PyObject *function) {
    errno = 77;
    PyObject *result = PyObject_CallObject(function, NULL);
    int after = errno;
    Py_XDECREF(result);
    return result ? PyLong_FromLong(after) : NULL;
}

static PyMethodDef methods[] = {
    {"install", install, METH_VARARGS},
    {"uninstall", uninstall, METH_VARARGS},
    {"set_callback", set_callback, METH_O},
    {"pass_on", pass_on, METH_O},
    {"first", first, METH_NOARGS},
    {"count", count, METH_NOARGS},
    {"request_index", request_index, METH_NOARGS},
    {"set_extra", set_extra, METH_VARARGS},
    {"get_extra", get_extra, METH_VARARGS},
    {"in_sub_interpreter", in_sub_interpreter, METH_O},
    {"errno_after", errno_after, METH_O},
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "hooks", NULL, 0, methods};

__attribute__((visibility("default"))) PyObject *PyInit_hooks(void) {
    PyObject *module = PyModule_Create(&definition);
#ifdef Py_GIL_DISABLED
    PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    return module;
}
