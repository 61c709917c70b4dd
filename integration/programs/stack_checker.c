/* Checks the stack pointer against the thread's stack, as a JVM or V8 does. */

#define _GNU_SOURCE
#include <pthread.h>

int is_on_the_threads_stack(void) {
    pthread_attr_t attributes;
    void *low;
    size_t size;
    pthread_getattr_np(pthread_self(), &attributes);
    pthread_attr_getstack(&attributes, &low, &size);
    pthread_attr_destroy(&attributes);
    return (size_t)((char *)__builtin_frame_address(0) - (char *)low) < size;
}
