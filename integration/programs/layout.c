/* Prints the value of each C expression in fields.h, from an interpreter's own headers. */

#define Py_BUILD_CORE 1
#include <Python.h>
#include <frameobject.h>
#include <opcode.h>
#include <stddef.h>
#if PY_MAJOR_VERSION == 2
/* It has no internal headers, and otherwise takes the branches for 3.7. */
#elif PY_MINOR_VERSION == 7
#include <internal/pystate.h>
#elif PY_MINOR_VERSION >= 8
#include <internal/pycore_pystate.h>
#endif
#if PY_MINOR_VERSION >= 9
#include <internal/pycore_interp.h>
#include <internal/pycore_runtime.h>
#endif
#if PY_MINOR_VERSION >= 14
#include <internal/pycore_interpframe.h>
#endif
#if PY_MINOR_VERSION >= 11
#include <internal/pycore_dict.h>
#include <internal/pycore_frame.h>
#include <internal/pycore_moduleobject.h>
typedef _PyInterpreterFrame Frame;
#define FRAME_VARIABLES localsplus
#define FIRST_THREAD threads.head
#else
typedef PyFrameObject Frame;
#define FRAME_VARIABLES f_localsplus
#define FIRST_THREAD tstate_head
#endif
#if PY_MINOR_VERSION >= 12
#define MODULES imports.modules
#else
#define MODULES modules
#endif
#if PY_MINOR_VERSION >= 10
#define CODE_LINE_TABLE co_linetable
#else
#define CODE_LINE_TABLE co_lnotab
#endif
#if PY_MINOR_VERSION >= 13
#define FRAME_CODE f_executable
#define FRAME_INSTRUCTION instr_ptr
#else
#define FRAME_CODE f_code
#define FRAME_INSTRUCTION prev_instr
#endif
#if PY_MINOR_VERSION >= 14
#define SUBSCRIPT_OPCODE BINARY_OP
#else
#define SUBSCRIPT_OPCODE BINARY_SUBSCR
#endif

int main(void) {
#if PY_MAJOR_VERSION > 2
    PyASCIIObject text = {.state = {.compact = 1, .ascii = 1}};
    size_t STR_COMPACT_ASCII = *(unsigned int *)&text.state;
#endif
#define FIELD(expression) printf("%zu\n", (size_t)(expression));
#include "fields.h"
}
