/* Calls back into Python from a thread that Python has not started. */

#include <pthread.h>
#include <stdlib.h>

struct calls {
    void (**functions)(void);
    int count;
};

static void *call_all(void *argument)
{
    struct calls *calls = argument;
    for (int index = 0; index < calls->count; index++)
        calls->functions[index]();
    return NULL;
}

void call_in_new_thread(void (**functions)(void), int count)
{
    struct calls calls = {functions, count};
    pthread_t thread;
    if (pthread_create(&thread, NULL, call_all, &calls) != 0)
        abort();
    pthread_join(thread, NULL);
}
