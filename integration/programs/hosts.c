/* Embeds Python in one of several awkward ways, and runs a script: hosts WAY SCRIPT */
#include <Python.h>

__attribute__((noinline)) int run_plugin(const char *path) {
    int failed = PyRun_SimpleFileEx(fopen(path, "r"), path, 1);
    return Py_FinalizeEx() < 0 || failed;
}

static PyObject *make_module(void) { return NULL; }

int start(const char *way, const char *path) {
    if (strcmp(way, "isolated") == 0) {
        clearenv();
#if PY_VERSION_HEX >= 0x03080000
        PyConfig config;
        PyConfig_InitIsolatedConfig(&config);
        config.site_import = 0;
        Py_InitializeFromConfig(&config);
#else
        Py_IsolatedFlag = Py_IgnoreEnvironmentFlag = Py_NoSiteFlag = 1;
        Py_InitializeEx(0);
#endif
    } else {
        if (strcmp(way, "restarted") == 0) {
            PyImport_AppendInittab("host", make_module);
            Py_Initialize();
            PyRun_SimpleString("import json");
            Py_Finalize();
        }
        Py_Initialize();
    }
    return run_plugin(path) != 0;
}

int main(int count, char **words) { return start(words[1], words[2]); }
