/* A program that embeds Python and does not use perftramp's API. Usage: host SCRIPT */
#include <Python.h>

/* Not inlined, so that a profile shows it. */
__attribute__((noinline)) int run_plugin(const char *path) {
    FILE *file = fopen(path, "r");
    if (file == NULL) {
        perror(path);
        return 1;
    }
    int failed = PyRun_SimpleFile(file, path);
    fclose(file);
    return failed != 0;
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fprintf(stderr, "usage: %s SCRIPT\n", argv[0]);
        return 2;
    }
    Py_Initialize();
    int status = run_plugin(argv[1]);
    return Py_FinalizeEx() < 0 ? 1 : status;
}
