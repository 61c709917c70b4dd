/* Starts and finalises the interpreter at argv[1] once for each further argument, and runs that. */

#include <Python.h>

int main(int count, char **arguments) {
    for (int index = 2; index < count; index++) {
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
        Py_SetProgramName(Py_DecodeLocale(arguments[1], NULL));
        Py_Initialize();
        if (PyRun_SimpleString(arguments[index]) != 0 || Py_FinalizeEx() != 0) {
            return 1;
        }
    }
}
