/* A collector for Intel's JIT profiling API, which takes the place of VTune's. It prints each event as
 * one line of tab-separated fields. The structures are those of Intel's jitprofiling.h. */

#include <stdio.h>

#ifndef IS_ACTIVE
#define IS_ACTIVE 1
#endif

enum { SHUTDOWN = 2, METHOD_LOAD_FINISHED = 13 };

struct line {
    unsigned end_offset, number;
};

struct method {
    unsigned id;
    const char *name;
    void *address;
    unsigned size, line_count;
    const struct line *lines;
    unsigned class_id;
    const char *class_name, *file;
};

unsigned Initialize(void) {
    dprintf(1, "initialize\n");
    return IS_ACTIVE;
}

#ifndef WITHOUT_NOTIFY
unsigned NotifyEvent(unsigned event, const struct method *method) {
    if (event == METHOD_LOAD_FINISHED && method->line_count == 1)
        dprintf(1, "method\t%u\t%lu\t%u\t%s\t%s\t%u\t%u\n", method->id, (unsigned long)method->address,
                method->size, method->name, method->file, method->lines->end_offset,
                method->lines->number);
    else
        dprintf(1, event == SHUTDOWN ? "shutdown\n" : "unexpected event\n");
    return 1;
}
#endif
