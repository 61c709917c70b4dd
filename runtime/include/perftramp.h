/* Python names in Linux perf, for programs that embed CPython 3.6-3.11.
 *
 * Link with the library beside this file, whose path `perftramp run --print-library` prints.
 *
 * A function that fails returns -1, changes nothing, and leaves the cause and the remedy in
 * perftramp_message(). None of them sets or clears a Python exception.
 */
#ifndef PERFTRAMP_H
#define PERFTRAMP_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Names every Python call that starts from now on, in all threads. `backend` is "perf", "perf_jit",
 * or NULL for "perf". The other settings come from the PERFTRAMP_* variables. Returns 0.
 *
 * Call it with the GIL held, after each Py_Initialize. */
int perftramp_activate(const char *backend);

/* Stops naming calls, and gives the interpreter its full speed back. Returns 0, also if names were
 * off. Call it with the GIL held. */
int perftramp_deactivate(void);

/* Returns 1 if calls get names. Returns 0 if they do not, with the reason in perftramp_message().
 * Call it with the GIL held. */
int perftramp_status(void);

/* Adds a line to /tmp/perf-PID.map that gives `name` to the `size` bytes of generated code at
 * `address`. The name is 3 to 65534 bytes without a line feed. Returns 0.
 *
 * Any thread may call it at any time, with or without the GIL, an interpreter or names being on, but
 * not from a signal handler. A forked child has a map of its own, without these lines. */
int perftramp_add_map_entry(const void *address, size_t size, const char *name);

/* One line on this thread's latest failure, or on why names are off; "" if there has been none. It is
 * valid until the thread next calls another of these functions. */
const char *perftramp_message(void);

#ifdef __cplusplus
}
#endif

#endif
