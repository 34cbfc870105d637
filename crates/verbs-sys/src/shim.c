/* Flat functions over libibverbs. Much of its API is inline functions and large structures;
 * using them here leaves their layout to the compiler. ffi.rs mirrors this file.
 * A function that returns int gives 0 or an errno value, unless it says otherwise. */

/* Without this the linker drops every provider, and no device is ever found. */
#define RDMA_STATIC_PROVIDERS all

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>

/* The start of verbs_device_ops, from rdma-core's driver.h, which is not installed. */
struct provider {
    const char *name;
    uint32_t min_abi, max_abi;
    const void *match_table;
    const struct provider *const *members;
};

struct fv_limits {
    uint32_t ports, queue_depth, reads_issued, reads_served, infiniband_transport;
};

struct fv_port {
    uint32_t active, ethernet, needs_grh, lid, mtu, max_message, gids, pkeys;
};

struct fv_path {
    uint8_t gid[16];
    uint32_t port, gid_index, global, lid, mtu, traffic_class, service_level, pkey_index, timeout;
    uint32_t peer_number, peer_sequence, sequence, reads_issued, reads_served;
};

struct fv_request {
    uint64_t local, remote;
    uint32_t len, lkey, rkey, write;
};

struct fv_queue {
    struct ibv_comp_channel *channel;
    struct ibv_cq *cq;
    struct ibv_qp *qp;
};

enum { BATCH = 32 };

/* NULL follows the last. */
const char *fv_provider(size_t index) {
    const struct provider *all = (const void *)&verbs_provider_all;
    return all->members[index] ? all->members[index]->name : NULL;
}

struct ibv_device **fv_devices(void) { return ibv_get_device_list(NULL); }

int fv_limits(struct ibv_context *context, struct fv_limits *out) {
    struct ibv_device_attr attr;
    int error = ibv_query_device(context, &attr);
    if (error) return error;
    *out = (struct fv_limits){
        .ports = attr.phys_port_cnt,
        .queue_depth = attr.max_qp_wr < attr.max_cqe ? attr.max_qp_wr : attr.max_cqe,
        .reads_issued = attr.max_qp_init_rd_atom,
        .reads_served = attr.max_qp_rd_atom,
        .infiniband_transport = context->device->transport_type == IBV_TRANSPORT_IB,
    };
    return 0;
}

int fv_port(struct ibv_context *context, uint8_t number, struct fv_port *out) {
    struct ibv_port_attr attr;
    int error = ibv_query_port(context, number, &attr);
    if (error) return error;
    *out = (struct fv_port){
        .active = attr.state == IBV_PORT_ACTIVE,
        .ethernet = attr.link_layer == IBV_LINK_LAYER_ETHERNET,
        .needs_grh = !!(attr.flags & IBV_QPF_GRH_REQUIRED),
        .lid = attr.lid,
        .mtu = attr.active_mtu,
        .max_message = attr.max_msg_sz,
        .gids = attr.gid_tbl_len,
        .pkeys = attr.pkey_tbl_len,
    };
    return 0;
}

int fv_gid(struct ibv_context *context, uint32_t port, uint32_t index, uint8_t *gid,
           uint32_t *roce_v2) {
    struct ibv_gid_entry entry;
    int error = ibv_query_gid_ex(context, port, index, &entry, 0);
    if (error) return error;
    memcpy(gid, entry.gid.raw, 16);
    *roce_v2 = entry.gid_type == IBV_GID_TYPE_ROCE_V2;
    return 0;
}

/* The partition key at `index`, or 0, which is no valid key. */
uint16_t fv_pkey(struct ibv_context *context, uint8_t port, uint16_t index) {
    __be16 key;
    return ibv_query_pkey(context, port, index, &key) ? 0 : be16toh(key);
}

/* With a dma-buf (fd >= 0), `start` is an offset into it. NULL sets errno. */
struct ibv_mr *fv_register(struct ibv_pd *pd, int fd, uint64_t start, size_t len, uint64_t iova,
                           int writable, int remote, int relaxed, uint32_t *lkey, uint32_t *rkey) {
    int access = (writable ? IBV_ACCESS_LOCAL_WRITE : 0) | (remote ? IBV_ACCESS_REMOTE_READ : 0) |
                 (remote && writable ? IBV_ACCESS_REMOTE_WRITE : 0);
    /* The flag is optional: a kernel or a device that lacks it ignores it. */
    if (relaxed) access |= IBV_ACCESS_RELAXED_ORDERING;
    struct ibv_mr *mr = fd >= 0 ? ibv_reg_dmabuf_mr(pd, start, len, iova, fd, access)
                                : ibv_reg_mr_iova2(pd, (void *)start, len, iova, access);
    if (mr) {
        *lkey = mr->lkey;
        *rkey = mr->rkey;
    }
    return mr;
}

/* Frees nothing more if the queue pair survives, since the device may then still use it. */
int fv_queue_destroy(struct fv_queue *queue) {
    int error = queue->qp ? ibv_destroy_qp(queue->qp) : 0;
    if (error) {
        struct ibv_qp_attr attr = {.qp_state = IBV_QPS_RESET};
        ibv_modify_qp(queue->qp, &attr, IBV_QP_STATE);
        return error;
    }
    if (queue->cq) ibv_destroy_cq(queue->cq);
    if (queue->channel) ibv_destroy_comp_channel(queue->channel);
    free(queue);
    return 0;
}

/* A queue that never sleeps needs no channel, which saves a descriptor. NULL sets errno. */
struct fv_queue *fv_queue_create(struct ibv_pd *pd, uint32_t depth, int sleeps, uint32_t *number) {
    struct fv_queue *queue = calloc(1, sizeof *queue);
    if (!queue) return NULL;
    if (sleeps) {
        queue->channel = ibv_create_comp_channel(pd->context);
        if (!queue->channel || fcntl(queue->channel->fd, F_SETFL, O_NONBLOCK)) goto fail;
    }
    queue->cq = ibv_create_cq(pd->context, depth, NULL, queue->channel, 0);
    if (!queue->cq) goto fail;
    struct ibv_qp_init_attr attr = {
        .send_cq = queue->cq,
        .recv_cq = queue->cq,
        .cap = {.max_send_wr = depth, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1},
        .qp_type = IBV_QPT_RC,
        .sq_sig_all = 1,
    };
    queue->qp = ibv_create_qp(pd, &attr);
    if (!queue->qp) goto fail;
    *number = queue->qp->qp_num;
    return queue;
fail:;
    int error = errno;
    fv_queue_destroy(queue);
    errno = error;
    return NULL;
}

int fv_connect(struct fv_queue *queue, const struct fv_path *path) {
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT,
        .pkey_index = path->pkey_index,
        .port_num = path->port,
        .qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
    };
    int error = ibv_modify_qp(queue->qp, &attr,
                              IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    if (error) return error;

    attr = (struct ibv_qp_attr){
        .qp_state = IBV_QPS_RTR,
        .path_mtu = path->mtu,
        .dest_qp_num = path->peer_number,
        .rq_psn = path->peer_sequence,
        .max_dest_rd_atomic = path->reads_served,
        .min_rnr_timer = 12,
        .ah_attr = {
            .grh = {.sgid_index = path->gid_index, .hop_limit = 255,
                    .traffic_class = path->traffic_class},
            .dlid = path->lid,
            .sl = path->service_level,
            .is_global = path->global,
            .port_num = path->port,
        },
    };
    memcpy(attr.ah_attr.grh.dgid.raw, path->gid, 16);
    error = ibv_modify_qp(queue->qp, &attr,
                          IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                              IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    if (error) return error;

    /* Each of seven tries lasts 4.096 us << timeout. Soft-RoCE takes a count of 7 retries to mean
     * for ever. */
    attr = (struct ibv_qp_attr){
        .qp_state = IBV_QPS_RTS,
        .timeout = path->timeout,
        .retry_cnt = 6,
        .rnr_retry = 6,
        .sq_psn = path->sequence,
        .max_rd_atomic = path->reads_issued,
    };
    return ibv_modify_qp(queue->qp, &attr,
                         IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                             IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC);
}

/* Requests are chained, so that one doorbell serves a batch. */
int fv_post(struct fv_queue *queue, const struct fv_request *requests, size_t count) {
    struct ibv_send_wr chain[BATCH], *refused;
    struct ibv_sge pieces[BATCH];
    while (count) {
        size_t batch = count < BATCH ? count : BATCH;
        for (size_t i = 0; i < batch; i++, requests++, count--) {
            pieces[i] = (struct ibv_sge){requests->local, requests->len, requests->lkey};
            chain[i] = (struct ibv_send_wr){
                .next = i + 1 < batch ? &chain[i + 1] : NULL,
                .sg_list = &pieces[i],
                /* Some devices take a piece of length 0 to mean 2 GiB. */
                .num_sge = requests->len != 0,
                .opcode = requests->write ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ,
                .send_flags = IBV_SEND_SIGNALED,
                .wr.rdma = {.remote_addr = requests->remote, .rkey = requests->rkey},
            };
        }
        int error = ibv_post_send(queue->qp, chain, &refused);
        if (error) return error;
    }
    return 0;
}

/* How many requests have completed, or -1 with the reason in `failure`. */
int fv_poll(struct fv_queue *queue, const char **failure) {
    struct ibv_wc done[BATCH];
    int count = ibv_poll_cq(queue->cq, BATCH, done);
    *failure = "the completion queue is broken";
    for (int i = 0; i < count; i++) {
        if (done[i].status != IBV_WC_SUCCESS) {
            *failure = ibv_wc_status_str(done[i].status);
            return -1;
        }
    }
    return count < 0 ? -1 : count;
}

/* As fv_poll, but sleeps up to `milliseconds` if nothing has completed. */
int fv_wait(struct fv_queue *queue, int milliseconds, const char **failure) {
    if (!queue->channel) return fv_poll(queue, failure);
    if (ibv_req_notify_cq(queue->cq, 0)) {
        *failure = "the completion queue refuses notification";
        return -1;
    }
    /* What completed before the request for notice raises no event. */
    int count = fv_poll(queue, failure);
    if (count) return count;
    struct pollfd ready = {.fd = queue->channel->fd, .events = POLLIN};
    if (poll(&ready, 1, milliseconds) > 0) {
        struct ibv_cq *cq;
        void *unused;
        while (!ibv_get_cq_event(queue->channel, &cq, &unused)) ibv_ack_cq_events(cq, 1);
    }
    return fv_poll(queue, failure);
}
