/* Connects two libzmq sockets over loopback, and reports on the descriptors that this opened. */
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sodium.h>
#include <stdio.h>
#include <sys/socket.h>
#include <zmq.h>

int main(void) {
    void *context = zmq_ctx_new();
    void *server = zmq_socket(context, ZMQ_PAIR), *client = zmq_socket(context, ZMQ_PAIR);
    int on = 1, idle = 77;
    char address[64], byte;
    size_t length = sizeof address;
    zmq_setsockopt(client, ZMQ_TCP_KEEPALIVE, &on, sizeof on);
    zmq_setsockopt(client, ZMQ_TCP_KEEPALIVE_IDLE, &idle, sizeof idle);
    if (zmq_bind(server, "tcp://127.0.0.1:*")) return 2;
    zmq_getsockopt(server, ZMQ_LAST_ENDPOINT, address, &length);
    zmq_connect(client, address);
    zmq_send(client, "x", 1, 0);
    zmq_recv(server, &byte, 1, 0);

    int opened = 0, inheritable = 0, kept_alive = 0;
    for (int fd = 3; fd < 256; fd++) {
        int flags = fcntl(fd, F_GETFD), alive = 0, seconds = 0;
        socklen_t size = sizeof(int);
        if (flags < 0) continue;
        opened++;
        inheritable += !(flags & FD_CLOEXEC);
        getsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &alive, &size);
        getsockopt(fd, IPPROTO_TCP, TCP_KEEPIDLE, &seconds, &size);
        kept_alive += alive && seconds == idle;
    }
    printf("{\"opened\": %d, \"inheritable\": %d, \"kept_alive\": %d, \"curve\": %d, \"sodium\": \"%s\"}\n",
           opened, inheritable, kept_alive, zmq_has("curve"), sodium_version_string());
    return 0;
}
