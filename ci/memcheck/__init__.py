"""The native code under valgrind."""
