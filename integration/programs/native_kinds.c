/* Native code of the kinds that are hard to name or to unwind. */

#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#ifndef NAME
#define NAME original_work
#endif

/* Only the full symbol table has this name. */
static __attribute__((noinline, noclone)) void NAME(void) {
    for (volatile int round = 0; round < 1000000; round++) {
    }
}

static void repeat(void (*function)(void)) {
    for (clock_t end = clock() + CLOCKS_PER_SEC / 5; clock() < end;)
        function();
}

void hidden(void) { repeat(NAME); }

static void read_clock(void) {
    struct timespec now;
    for (int round = 0; round < 10000; round++)
        clock_gettime(CLOCK_MONOTONIC, &now);
}

void in_vdso(void) { repeat(read_clock); }

static void handler(int number) { repeat(NAME); }

void in_signal_handler(void) {
    signal(SIGUSR1, handler);
    raise(SIGUSR1);
    signal(SIGUSR1, SIG_DFL);
}

/* As another JIT would: a loop that keeps a frame pointer, named in the perf map afterwards. */
void in_generated_code(void) {
    /* push rbp; mov rbp, rsp; mov ecx, 1000000; again: dec ecx; jnz again; pop rbp; ret */
    const char code[] = "\x55\x48\x89\xe5\xb9\x40\x42\x0f\x00\xff\xc9\x75\xfc\x5d\xc3";
    void *page = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(page, code, sizeof code);
    mprotect(page, 4096, PROT_READ | PROT_EXEC);
    repeat(page);
    char path[64];
    snprintf(path, sizeof path, "/tmp/perf-%d.map", getpid());
    FILE *map = fopen(path, "a");
    fprintf(map, "%lx %zx JS:*loop app.js:3\n", (unsigned long)page, sizeof code);
    fclose(map);
}
