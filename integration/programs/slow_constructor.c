/* A library that holds the dynamic loader's lock, in its constructor, until it is told to go on. */

#include <stdlib.h>
#include <unistd.h>

__attribute__((constructor)) static void wait_for_the_test(void) {
    int socket = atoi(getenv("CONSTRUCTOR_SOCKET"));
    char byte = 0;
    if (write(socket, &byte, 1) != 1 || read(socket, &byte, 1) != 1)
        abort();
}
