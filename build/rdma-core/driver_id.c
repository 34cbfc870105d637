/* Asks the kernel which driver serves a device. CMakeLists.txt includes this in libibverbs' init.c.
 *
 * rdma-core asks through libnl, which this build leaves out. Without the answer a provider matches
 * only by PCI id or by name, and those of ionic, mana and Broadcom's 57608 list neither. */

#include <linux/netlink.h>
#include <sys/socket.h>

/* Netlink aligns every message and attribute to four bytes. */
typedef uint32_t netlink_buffer[8192];

/* The payload of the first attribute of `type`, if it has `size` bytes or more. */
static const void *netlink_attribute(const struct nlmsghdr *message, int type, size_t size) {
    size_t at = NLMSG_HDRLEN;
    while (at + NLA_HDRLEN <= message->nlmsg_len) {
        const struct nlattr *attribute = (const void *)((const char *)message + at);
        if (attribute->nla_len < NLA_HDRLEN || at + attribute->nla_len > message->nlmsg_len) break;
        if ((attribute->nla_type & NLA_TYPE_MASK) == type && attribute->nla_len >= NLA_HDRLEN + size)
            return attribute + 1;
        at += NLA_ALIGN(attribute->nla_len);
    }
    return NULL;
}

/* Sends `request`, and reads every reply. Gives the 32-bit attribute `wanted` of the reply that is
 * about the device `name`, or of any reply if `name` is NULL; -1 if there is none. */
static int64_t netlink_ask(int fd, const struct nlmsghdr *request, const char *name, int wanted) {
    netlink_buffer buffer;
    int64_t answer = -1;
    if (send(fd, request, request->nlmsg_len, 0) < 0) return -1;
    for (;;) {
        ssize_t left = TEMP_FAILURE_RETRY(recv(fd, buffer, sizeof buffer, 0));
        if (left <= 0) return -1;
        for (struct nlmsghdr *reply = (void *)buffer; NLMSG_OK(reply, left);
             reply = NLMSG_NEXT(reply, left)) {
            if (reply->nlmsg_type == NLMSG_DONE || reply->nlmsg_type == NLMSG_ERROR) return answer;
            const uint32_t *value = netlink_attribute(reply, wanted, sizeof *value);
            const char *its_name =
                name ? netlink_attribute(reply, RDMA_NLDEV_ATTR_DEV_NAME, strlen(name) + 1) : NULL;
            if (value && (!name || (its_name && !strcmp(its_name, name)))) answer = *value;
            if (!(request->nlmsg_flags & NLM_F_DUMP)) return answer;
        }
    }
}

/* RDMA_DRIVER_UNKNOWN before Linux 5.3, and wherever netlink is refused. */
static uint32_t kernel_driver_id(const char *name) {
    int fd = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_RDMA);
    if (fd < 0) return RDMA_DRIVER_UNKNOWN;
    const struct nlmsghdr list = {
        .nlmsg_len = sizeof list,
        .nlmsg_type = RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_GET),
        .nlmsg_flags = NLM_F_REQUEST | NLM_F_DUMP,
    };
    int64_t index = netlink_ask(fd, &list, name, RDMA_NLDEV_ATTR_DEV_INDEX), id = -1;
    const struct {
        struct nlmsghdr header;
        struct nlattr index_header;
        uint32_t index;
        struct nlattr type_header;
        char type[8];
    } query = {
        .header = {
            .nlmsg_len = sizeof query,
            .nlmsg_type = RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_GET_CHARDEV),
            .nlmsg_flags = NLM_F_REQUEST,
        },
        .index_header = {NLA_HDRLEN + sizeof(uint32_t), RDMA_NLDEV_ATTR_DEV_INDEX},
        .index = index,
        .type_header = {NLA_HDRLEN + sizeof "uverbs", RDMA_NLDEV_ATTR_CHARDEV_TYPE},
        .type = "uverbs",
    };
    if (index >= 0) id = netlink_ask(fd, &query.header, NULL, RDMA_NLDEV_ATTR_UVERBS_DRIVER_ID);
    close(fd);
    return id < 0 ? RDMA_DRIVER_UNKNOWN : id;
}
