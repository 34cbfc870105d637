// libzmq's C interface lets exceptions from the C++ library through, and one that reaches a
// Rust frame aborts the process. Each call that can allocate goes through a guard here.

#include <cerrno>
#include <cstdio>
#include <exception>

#include <zmq.h>

namespace {

// The errno of a caught exception; ffi.rs has the same number.
const int THROWN = ZMQ_HAUSNUMERO + 1000;
thread_local char thrown_text[200];

// Not catch (...), which would swallow glibc's forced unwind of an exiting thread.
template <typename Result, typename Call> Result guard(Result failure, Call call) {
    try {
        return call();
    } catch (const std::exception &error) {
        std::snprintf(thrown_text, sizeof thrown_text, "%s", error.what());
        errno = THROWN;
        return failure;
    }
}

} // namespace

#define GUARDED(result, failure, name, parameters, arguments)                                     \
    extern "C" result guarded_##name parameters {                                                 \
        return guard<result>(failure, [&] { return name arguments; });                            \
    }

GUARDED(void *, nullptr, zmq_ctx_new, (), ())
GUARDED(int, -1, zmq_ctx_set, (void *context, int option, int value), (context, option, value))
GUARDED(void *, nullptr, zmq_socket, (void *context, int kind), (context, kind))
GUARDED(int, -1, zmq_close, (void *socket), (socket))
GUARDED(int, -1, zmq_setsockopt, (void *socket, int option, const void *value, size_t size),
        (socket, option, value, size))
GUARDED(int, -1, zmq_getsockopt, (void *socket, int option, void *value, size_t *size),
        (socket, option, value, size))
GUARDED(int, -1, zmq_bind, (void *socket, const char *address), (socket, address))
GUARDED(int, -1, zmq_connect, (void *socket, const char *address), (socket, address))
GUARDED(int, -1, zmq_socket_monitor, (void *socket, const char *address, int events),
        (socket, address, events))
GUARDED(int, -1, zmq_msg_send, (zmq_msg_t *message, void *socket, int flags),
        (message, socket, flags))
GUARDED(int, -1, zmq_msg_recv, (zmq_msg_t *message, void *socket, int flags),
        (message, socket, flags))

extern "C" const char *guarded_exception_text() { return thrown_text; }

extern "C" unsigned guarded_libcxx_version() { return _LIBCPP_VERSION; }
