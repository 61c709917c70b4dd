/* A program that embeds Python and activates perftramp through its C API. Usage: linked SCRIPT
 * It also generates a little machine code of its own, and adds that to the perf map. */
#include <Python.h>
#include <perftramp.h>
#include <sys/mman.h>

static int run_generated_code(void) {
    /* again: dec rdi; jnz again; ret */
    static const unsigned char count_down[] = {0x48, 0xff, 0xcf, 0x75, 0xfb, 0xc3};
    void *code = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (code == MAP_FAILED)
        return 1;
    memcpy(code, count_down, sizeof count_down);
    if (mprotect(code, 4096, PROT_READ | PROT_EXEC) < 0)
        return 1;
    if (perftramp_add_map_entry(code, sizeof count_down, "generated::count_down") < 0)
        fprintf(stderr, "no name for generated code: %s\n", perftramp_message());
    ((void (*)(long))code)(400000000);
    return 0;
}

int main(int argc, char **argv) {
    FILE *file = argc == 2 ? fopen(argv[1], "r") : NULL;
    if (file == NULL) {
        fprintf(stderr, "usage: %s SCRIPT\n", argv[0]);
        return 2;
    }
    Py_Initialize();
    if (perftramp_activate("perf") < 0)
        fprintf(stderr, "no Python names: %s\n", perftramp_message());
    int failed = PyRun_SimpleFileEx(file, argv[1], 1);
    perftramp_deactivate();
    return Py_FinalizeEx() < 0 || failed || run_generated_code();
}
