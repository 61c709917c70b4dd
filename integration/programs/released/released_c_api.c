/* Uses every C function of perftramp 0.1.0. The pointers fail to compile if a type changes. */
#include <Python.h>
#include <perftramp.h>

#define CHECK(condition) \
    do { \
        if (!(condition)) { \
            fprintf(stderr, "failed: %s: %s\n", #condition, message()); \
            return 1; \
        } \
    } while (0)

static int (*activate)(const char *) = perftramp_activate;
static int (*deactivate)(void) = perftramp_deactivate;
static int (*status)(void) = perftramp_status;
static int (*add_map_entry)(const void *, size_t, const char *) = perftramp_add_map_entry;
static const char *(*message)(void) = perftramp_message;

int main(void) {
    CHECK(strcmp(message(), "") == 0);
    Py_Initialize();
    PyGILState_Ensure();
    CHECK(status() == 0 && strlen(message()) > 0);
    CHECK(activate("dtrace") == -1 && strstr(message(), "dtrace"));
    CHECK(activate("perf_jit") == 0 && activate("perf") == 0 && activate(NULL) == 0);
    CHECK(status() == 1);
    CHECK(PyRun_SimpleString("def embedded(): pass\nembedded()") == 0);
    CHECK(add_map_entry((const void *)main, 16, "generated code") == 0);
    CHECK(add_map_entry((const void *)main, 16, "two\nlines") == -1);
    CHECK(deactivate() == 0 && status() == 0);
    return Py_FinalizeEx();
}
