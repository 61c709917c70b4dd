/* Uses and misuses the C API, and prints each result on a line. */
#include <Python.h>
#include <perftramp.h>
#include <pthread.h>

#define SHOW(label, call) do { int result = call; printf("%s|%d|%s\n", label, result, perftramp_message()); } while (0)

static void *add_entries(void *prefix) {
    for (int number = 0; number < 500; number++) {
        char name[32];
        snprintf(name, sizeof name, "%s%d", (char *)prefix, number);
        if (perftramp_add_map_entry((void *)add_entries, 1, name) < 0)
            abort();
    }
    return NULL;
}

int main(void) {
    SHOW("early", perftramp_activate(NULL));
    SHOW("early entry", perftramp_add_map_entry((void *)main, 16, "before Python"));
    SHOW("two lines", perftramp_add_map_entry((void *)main, 16, "one\n1 1 two"));
    SHOW("no name", perftramp_add_map_entry((void *)main, 16, NULL));
    Py_Initialize();
    PyGILState_Ensure();
    SHOW("at first", perftramp_status());
    SHOW("bad back end", perftramp_activate("dtrace"));

    pthread_t threads[2];
    pthread_create(&threads[0], NULL, add_entries, "first ");
    pthread_create(&threads[1], NULL, add_entries, "second ");
    PyErr_SetString(PyExc_KeyError, "pending");
    SHOW("activate", perftramp_activate(NULL));
    SHOW("exception kept", PyErr_ExceptionMatches(PyExc_KeyError));
    PyErr_Clear();
    SHOW("on", perftramp_status());
    PyRun_SimpleString("import sys\ndef while_on(): assert sys.is_stack_trampoline_active()\nwhile_on()");
    pthread_join(threads[0], NULL);
    pthread_join(threads[1], NULL);

    Py_BEGIN_ALLOW_THREADS
    SHOW("no GIL", perftramp_deactivate());
    Py_END_ALLOW_THREADS
    SHOW("deactivate", perftramp_deactivate());
    SHOW("off", perftramp_status());
    PyRun_SimpleString("def while_off(): assert not sys.is_stack_trampoline_active()\nwhile_off()");
    Py_Finalize();
    Py_Initialize();
    SHOW("again", perftramp_activate("perf"));
    PyRun_SimpleString("def after_restart(): pass\nafter_restart()");
    return Py_FinalizeEx();
}
