/* Native code that uses the stack, for ctypes. */

#include <alloca.h>
#include <stddef.h>
#include <ucontext.h>

void *stack_pointer(void) { return __builtin_frame_address(0); }

/* Writes to each page of that many bytes of stack, from the top down. */
void use_stack(size_t bytes) {
    volatile char *room = alloca(bytes);
    for (size_t offset = 1; offset < bytes; offset += 2048) room[bytes - offset] = 1;
}

/* Calls `function` as a coroutine library would. */
void call_on_another_stack(void (*function)(void)) {
    static char stack[1 << 20];
    ucontext_t back, there;
    getcontext(&there);
    there.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
    there.uc_link = &back;
    makecontext(&there, function, 0);
    swapcontext(&back, &there);
}
