/* Runs code on the stack, as gcc and gfortran do for a nested function whose address is taken. */

int add_one(int number) {
    int nested(void) { return number + 1; }
    int (*volatile pointer)(void) = nested;
    return pointer();
}
