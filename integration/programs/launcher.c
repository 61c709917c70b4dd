/* Replaces itself with the command in its arguments. */
#include <unistd.h>

int main(int count, char **words) {
    if (count > 1) execv(words[1], words + 1);
    return 126;
}
