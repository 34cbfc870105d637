/* A getpid for this module alone, which asks the kernel once in each process.
 *
 * libzmq compares pids at every wake-up of a thread, and `PerProcess` at every use of its state, to
 * notice a fork. glibc has made each of those a system call since 2.25: some 15 of them in one
 * small tcp transfer. The symbol is hidden, so no other library binds to it.
 *
 * A child of vfork runs none of this module. One of _Fork or a raw clone runs no fork handler, so it
 * would see its parent's pid; but it may not use malloc either, and so cannot run Python.
 */
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/syscall.h>
#include <unistd.h>

/* What pthread_atfork calls. Only some CPUs have that one in a shared library. */
extern int __register_atfork(void (*)(void), void (*)(void), void (*)(void), void *);

static _Atomic pid_t known;
static bool told_of_forks;

static void forget(void) { atomic_store_explicit(&known, 0, memory_order_relaxed); }

__attribute__((constructor)) static void watch_forks(void) {
    told_of_forks = __register_atfork(NULL, NULL, forget, NULL) == 0;
}

__attribute__((visibility("hidden"))) pid_t own_pid(void) __asm__("getpid");

pid_t own_pid(void) {
    pid_t pid = atomic_load_explicit(&known, memory_order_relaxed);
    if (!pid) {
        pid = syscall(SYS_getpid);
        if (told_of_forks) atomic_store_explicit(&known, pid, memory_order_relaxed);
    }
    return pid;
}
