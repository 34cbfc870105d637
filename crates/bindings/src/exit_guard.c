/* Parks a thread that CPython ends while it is inside this module.
 *
 * Before 3.14, a daemon thread that wants the GIL back during shutdown is ended with pthread_exit,
 * which unwinds its stack. Rust would run destructors without the GIL, then catch the unwind, and
 * glibc would abort the process. pyo3 guards its own ways of taking the GIL, but not Python's: any
 * call into Python, even dropping a reference to an mmap, can release the GIL and take it again.
 *
 * The unwinder asks each frame's personality routine what to do, and finds Rust's through a weak
 * symbol. This strong one puts a check in front of it, so the thread stops at the first Rust frame
 * that has anything to clean up. Python 3.14 parks such a thread itself.
 */
#include <stdint.h>
#include <unistd.h>
#include <unwind.h>

typedef _Unwind_Reason_Code Personality(int, _Unwind_Action, uint64_t, struct _Unwind_Exception *,
                                        struct _Unwind_Context *);

extern Personality rust_eh_personality;

static _Unwind_Reason_Code park_if_forced(int version, _Unwind_Action actions, uint64_t class,
                                          struct _Unwind_Exception *exception,
                                          struct _Unwind_Context *context) {
    while (actions & _UA_FORCE_UNWIND)
        pause();
    return rust_eh_personality(version, actions, class, exception, context);
}

__attribute__((visibility("hidden"))) Personality *const
    personality __asm__("DW.ref.rust_eh_personality") = park_if_forced;
