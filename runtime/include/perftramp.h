/* Python function names in Linux perf, for programs that embed CPython.
 *
 * Link with the library beside this file, whose path `perftramp run --print-library` prints.
 *
 * A function that fails returns -1, changes nothing, and leaves the cause and the remedy in
 * perftramp_message(). None of them sets or clears a Python exception.
 *
 * In a free-threaded build, "with the GIL held" means with an attached thread state.
 */
#ifndef PERFTRAMP_H
#define PERFTRAMP_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Enables Python function names for every call that starts from now on, in all threads. `backend` is
 * "perf", "perf_jit", or NULL for "perf". Other settings come from the PERFTRAMP_* variables. Returns 0.
 *
 * From Python 3.12 on, this covers every interpreter of the process, and stops the interpreter's own perf
 * support; with PERFTRAMP_BUILTIN=1 it starts that support instead. Before 3.12, it covers only the main
 * interpreter, and must be called there. It fails on a version or build that perftramp does not know.
 *
 * Call it with the GIL held, after each Py_Initialize. */
int perftramp_activate(const char *backend);

/* Disables Python function names, which restores the interpreter's speed. Returns 0, even if they were
 * already disabled. It also stops the interpreter's own perf support. Call it with the GIL held. */
int perftramp_deactivate(void);

/* Returns 1 if Python function names are enabled, by perftramp or by the interpreter's own perf support.
 * Otherwise returns 0, and perftramp_message() says why. Call it with the GIL held. */
int perftramp_status(void);

/* Adds a line to /tmp/perf-PID.map that gives `name` to the `size` bytes of generated code at
 * `address`. The name is 3 to 65534 bytes without a line feed. Returns 0.
 *
 * Any thread may call it at any time, except from a signal handler. It needs no GIL, no interpreter and
 * no activation. A forked child has a map of its own, without these lines. */
int perftramp_add_map_entry(const void *address, size_t size, const char *name);

/* Returns one line that describes this thread's latest failure, or why Python function names are
 * disabled, or else "". The text is valid until the thread next calls another of these functions. */
const char *perftramp_message(void);

#ifdef __cplusplus
}
#endif

#endif
