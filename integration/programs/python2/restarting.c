/* Starts Python 2.7 twice, and runs a function in the main interpreter and in a sub-interpreter. */

#include <Python.h>

static int define_and_call(const char *kind, int round) {
    char code[100];
    snprintf(code, sizeof code, "def %s_%d(): pass\n%s_%d()\n", kind, round, kind, round);
    return PyRun_SimpleString(code);
}

int main(void) {
    int failures = 0;
    for (int round = 0; round < 2; round++) {
        Py_Initialize();
        failures |= define_and_call("main", round);
        PyThreadState *main_state = PyThreadState_Get(), *sub = Py_NewInterpreter();
        failures |= define_and_call("sub", round);
        Py_EndInterpreter(sub);
        PyThreadState_Swap(main_state);
        Py_Finalize();
    }
    return failures != 0;
}
