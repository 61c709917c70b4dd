/* Not linked to libpython. Loads it late, unloads it, loads it again, and runs a script:
 * late_host LIBPYTHON global|local|deep SCRIPT */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

__attribute__((noinline)) int run_plugin(void *python, const char *path) {
    int (*run)(FILE *, const char *, int, void *) = dlsym(python, "PyRun_SimpleFileExFlags");
    return run(fopen(path, "r"), path, 1, NULL) != 0;
}

int main(int count, char **words) {
    int scope = strcmp(words[2], "global") == 0  ? RTLD_GLOBAL
                : strcmp(words[2], "local") == 0 ? RTLD_LOCAL
                                                 : RTLD_DEEPBIND;
    dlclose(dlopen(words[1], RTLD_NOW | scope));
    void *python = dlopen(words[1], RTLD_NOW | scope);
    void (*initialize)(void) = dlsym(python, "Py_Initialize");
    initialize();
    return run_plugin(python, words[3]) || dlerror() != NULL;
}
