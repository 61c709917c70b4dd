// A C++ extension module that calls back into Python: integrator.integrate(function, low, high).
//
//     g++ -O2 -shared -fPIC $(python3-config --includes) integrator.cpp -o integrator.so

#include <Python.h>

#include <cmath>

namespace numerics {

struct PythonError {};

class Simpson {
public:
    explicit Simpson(PyObject *function) : function_(function) {}

    // noinline keeps these as frames of their own in the profile.
    [[gnu::noinline]] double integrate(double low, double high, int steps) const {
        const double width = (high - low) / steps;
        double sum = sample(low) + sample(high);
        for (int step = 1; step < steps; step++) {
            sum += (step % 2 ? 4 : 2) * sample(low + step * width);
        }
        return sum * width / 3;
    }

private:
    // The callback's value, damped by a series that is slow on purpose.
    [[gnu::noinline]] double sample(double x) const {
        PyObject *result = PyObject_CallFunction(function_, "d", x);
        const double value = result ? PyFloat_AsDouble(result) : 0;
        Py_XDECREF(result);
        if (PyErr_Occurred()) {
            throw PythonError{};
        }
        double damping = 0;
        for (int term = 1; term <= 400; term++) {
            damping += std::exp(-x * term) / term;
        }
        return value / (1 + damping);
    }

    PyObject *function_;
};

}  // namespace numerics

static PyObject *integrate(PyObject *, PyObject *arguments) {
    PyObject *function;
    double low, high;
    if (!PyArg_ParseTuple(arguments, "Odd", &function, &low, &high)) {
        return nullptr;
    }
    try {
        return PyFloat_FromDouble(numerics::Simpson(function).integrate(low, high, 1000));
    } catch (const numerics::PythonError &) {
        return nullptr;
    }
}

static PyMethodDef methods[] = {{"integrate", integrate, METH_VARARGS, nullptr}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "integrator", nullptr, 0, methods};

PyMODINIT_FUNC PyInit_integrator() { return PyModule_Create(&definition); }
