/* Gives each library its own handle, so that its static destructors run when it is unloaded. */
__attribute__((visibility("hidden"))) void *__dso_handle = &__dso_handle;

extern void __cxa_finalize(void *) __attribute__((weak));

__attribute__((destructor)) static void finalize(void) {
    if (__cxa_finalize) __cxa_finalize(__dso_handle);
}
