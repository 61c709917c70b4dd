/* Native code with a large frame, most of which keeps whatever was on the stack before. */

#include <time.h>

void spin(int bytes, double seconds) {
    volatile char frame[bytes];
    clock_t end = clock() + seconds * CLOCKS_PER_SEC;
    frame[0] = 0;
    while (clock() < end)
        for (int round = 0; round < 100000; round++)
            frame[0]++;
}
