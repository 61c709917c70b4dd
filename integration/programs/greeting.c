/* Prints a line and ends with status 7. It is built against several C libraries. */
#include <stdio.h>

int main(void) {
    puts("hello");
    return 7;
}
