"""What the tests of the installed wheel share."""
