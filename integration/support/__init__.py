"""Code that the tests of the installed wheel and the benchmarks share."""
