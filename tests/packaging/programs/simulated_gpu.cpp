// The CUDA driver and NCCL, simulated on the host's memory and compiled against NVIDIA's headers.
// It lets Ferrule's own logic run with no GPU, and refuses what NVIDIA's manuals forbid. It shows
// nothing about real hardware.
//
// Queued work happens as late as is allowed, so that a missing wait shows. There are four GPUs,
// none a peer of another. Memory can be shared if it maps a file in $SIMULATED_GPU, whose name
// starts with its GPU's number; NCCL's messages are files there too.

#include <cuda.h>
#include <fcntl.h>
#include <nccl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <deque>
#include <fstream>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

using std::string, std::to_string;

struct CUstream_st {
    std::vector<std::function<void()>> queued;
};
struct CUevent_st {
    size_t after;
};
struct ncclComm {
    string id;
    int rank, size, busy;
    std::map<int, int> sent, received;
};

namespace {

std::mutex lock;
thread_local std::vector<long> contexts;
std::map<CUdeviceptr, size_t> imported;
// NCCL's kernels, each of which says whether it could finish.
std::deque<std::pair<ncclComm *, std::function<bool()>>> kernels;
size_t finished;
int launching;
thread_local std::vector<std::function<bool()>> sends, receives;
thread_local ncclComm *grouped;

string path(const string &name) { return getenv("SIMULATED_GPU") + ("/" + name); }
bool exists(const string &name) { return !access(path(name).c_str(), F_OK); }

bool find_mapping(CUdeviceptr address, CUdeviceptr *base, size_t *size, string *file) {
    std::ifstream maps("/proc/self/maps");
    for (string line; getline(maps, line);) {
        CUdeviceptr end;
        sscanf(line.c_str(), "%llx-%llx", base, &end);
        if (*base > address || address >= end) continue;
        *size = end - *base;
        *file = line.substr(line.rfind('/') + 1);
        return line.find(path("")) != string::npos;
    }
    return false;
}

string message(ncclComm *comm, int from, int to, int number) {
    return comm->id + "-" + to_string(from) + "-" + to_string(to) + "-" + to_string(number);
}

void put(ncclComm *comm, int to, const void *data, size_t len) {
    grouped = comm;
    string name = path(message(comm, comm->rank, to, comm->sent[to]++));
    sends.push_back([=] {
        std::ofstream(name + "~").write((const char *)data, len);
        return !rename((name + "~").c_str(), name.c_str());
    });
}

void take(ncclComm *comm, int from, void *data, size_t len, bool add = false) {
    grouped = comm;
    string name = message(comm, from, comm->rank, comm->received[from]++);
    receives.push_back([=] {
        std::vector<float> got(len / 4 + 1);
        if (!std::ifstream(path(name)).read((char *)got.data(), len)) return false;
        if (!add) memcpy(data, got.data(), len);
        for (size_t i = 0; add && i < len / 4; i++) ((float *)data)[i] += got[i];
        return true;
    });
}

} // namespace

#define DRIVER(name, ...) extern "C" CUresult name(__VA_ARGS__)
#define NCCL(name, ...) extern "C" ncclResult_t name(__VA_ARGS__)
#define IN_CONTEXT                                                                                 \
    std::lock_guard held(lock);                                                                    \
    if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT
#define WHEN_IDLE(type)                                                                            \
    if (comm->busy || contexts.empty() || datatype != type) return ncclInvalidArgument
constexpr CUresult OK = CUDA_SUCCESS;

DRIVER(cuInit, unsigned) { return OK; }
DRIVER(cuDriverGetVersion, int *version) { return *version = CUDA_VERSION, OK; }
DRIVER(cuGetErrorName, CUresult, const char **text) { return *text = "SIMULATED", OK; }
DRIVER(cuGetErrorString, CUresult, const char **text) { return *text = "refused", OK; }
DRIVER(cuDeviceGetCount, int *count) { return *count = 4, OK; }
DRIVER(cuDeviceGet, CUdevice *device, int ordinal) { return *device = ordinal, OK; }
DRIVER(cuDeviceGetName, char *name, int len, CUdevice) { return snprintf(name, len, "Simulated"), OK; }
DRIVER(cuDeviceGetPCIBusId, char *id, int len, CUdevice device) {
    return snprintf(id, len, "0000:A%d:00.0", device), OK;
}
DRIVER(cuDeviceGetAttribute, int *value, CUdevice_attribute, CUdevice) { return *value = 0, OK; }
DRIVER(cuDevicePrimaryCtxRetain, CUcontext *context, CUdevice device) {
    return *context = CUcontext(device + 1L), OK;
}
DRIVER(cuCtxPushCurrent, CUcontext context) { return contexts.push_back(long(context) - 1), OK; }
DRIVER(cuCtxPopCurrent, CUcontext *) { return contexts.pop_back(), OK; }

DRIVER(cuStreamCreate, CUstream *stream, unsigned) {
    IN_CONTEXT;
    return *stream = new CUstream_st, OK;
}
DRIVER(cuMemcpyAsync, CUdeviceptr to, CUdeviceptr from, size_t len, CUstream stream) {
    IN_CONTEXT;
    return stream->queued.push_back([=] { memcpy((void *)to, (void *)from, len); }), OK;
}
// Stream 0 is the caller's, on which a test queues a kernel with this.
CUstream_st callers;
extern "C" void simulated_fill(void *data, int byte, size_t len) {
    callers.queued.push_back([=] { memset(data, byte, len); });
}
DRIVER(cuStreamSynchronize, CUstream stream) {
    IN_CONTEXT;
    stream = stream ? stream : &callers;
    for (auto &work : stream->queued) work();
    return stream->queued.clear(), OK;
}
DRIVER(cuMemHostAlloc, void **memory, size_t len, unsigned) {
    IN_CONTEXT;
    return *memory = malloc(len), OK;
}
DRIVER(cuMemFreeHost, void *memory) { return free(memory), OK; }

DRIVER(cuMemGetAddressRange, CUdeviceptr *base, size_t *size, CUdeviceptr address) {
    IN_CONTEXT;
    string file;
    return find_mapping(address, base, size, &file) ? OK : CUDA_ERROR_NOT_FOUND;
}
DRIVER(cuIpcGetMemHandle, CUipcMemHandle *handle, CUdeviceptr address) {
    IN_CONTEXT;
    CUdeviceptr base;
    size_t size;
    string file;
    if (!find_mapping(address, &base, &size, &file) || base != address) return CUDA_ERROR_INVALID_VALUE;
    return snprintf(handle->reserved, 64, "%d %zu %s", getpid(), size, file.c_str()), OK;
}
DRIVER(cuIpcOpenMemHandle, CUdeviceptr *base, CUipcMemHandle handle, unsigned) {
    IN_CONTEXT;
    int owner;
    size_t size;
    char file[64];
    sscanf(handle.reserved, "%d %zu %s", &owner, &size, file);
    if (owner == getpid()) return CUDA_ERROR_INVALID_CONTEXT;
    if (file[0] - '0' != contexts.back()) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    int fd = open(path(file).c_str(), O_RDWR);
    *base = CUdeviceptr(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0));
    return close(fd), imported[*base] = size, OK;
}
DRIVER(cuIpcCloseMemHandle, CUdeviceptr base) {
    IN_CONTEXT;
    return munmap((void *)base, imported.at(base)), imported.erase(base), OK;
}
extern "C" int simulated_imports() { return imported.size(); }

DRIVER(cuEventCreate, CUevent *event, unsigned) {
    IN_CONTEXT;
    return *event = new CUevent_st, OK;
}
DRIVER(cuEventRecord, CUevent event, CUstream) {
    IN_CONTEXT;
    // While NCCL is at work, its kernel is not yet on the stream.
    return event->after = launching ? 0 : finished + kernels.size(), OK;
}
DRIVER(cuEventQuery, CUevent event) {
    IN_CONTEXT;
    for (; !kernels.empty() && kernels.front().second(); finished++) kernels.pop_front();
    return finished >= event->after ? OK : CUDA_ERROR_NOT_READY;
}
DRIVER(cuEventDestroy, CUevent event) { return delete event, OK; }

NCCL(ncclGetVersion, int *version) { return *version = NCCL_VERSION_CODE, ncclSuccess; }
const char *ncclGetErrorString(ncclResult_t) { return "simulated error"; }
const char *ncclGetLastError(ncclComm_t) { return "The cable is cut."; }
NCCL(ncclGetUniqueId, ncclUniqueId *id) {
    static int made;
    return snprintf(id->internal, sizeof id->internal, "%d.%d", getpid(), made++), ncclSuccess;
}
NCCL(ncclCommInitRankConfig, ncclComm_t *comm, int size, ncclUniqueId id, int rank, ncclConfig_t *config) {
    if (contexts.empty() || config->magic != NCCL_API_MAGIC || config->blocking) return ncclInvalidArgument;
    if (exists("refuse-" + to_string(rank))) return ncclSystemError;
    *comm = new ncclComm{id.internal, rank, size, 0, {}, {}};
    std::ofstream(path(message(*comm, rank, rank, -1)));
    return ncclInProgress;
}
NCCL(ncclCommGetAsyncError, ncclComm_t comm, ncclResult_t *state) {
    std::lock_guard held(lock);
    if (comm->busy && !--comm->busy) launching--;
    *state = comm->busy ? ncclInProgress : ncclSuccess;
    for (int rank = 0; rank < comm->size; rank++)
        if (!exists(message(comm, rank, rank, -1))) *state = ncclInProgress;
    if (exists("cut")) *state = ncclRemoteError;
    return ncclSuccess;
}
NCCL(ncclCommAbort, ncclComm_t comm) {
    std::lock_guard held(lock);
    for (auto &kernel : kernels)
        if (kernel.first == comm) kernel = {nullptr, [] { return true; }};
    if (comm->busy) launching--;
    return delete comm, ncclSuccess;
}
NCCL(ncclGroupStart) { return grouped = nullptr, ncclSuccess; }
NCCL(ncclGroupEnd) {
    std::lock_guard held(lock);
    if (!grouped) return ncclSuccess;
    for (auto *steps : {&sends, &receives}) {
        for (auto &step : *steps) kernels.emplace_back(grouped, step);
        steps->clear();
    }
    return grouped->busy = 3, launching++, ncclInProgress;
}
NCCL(ncclSend, const void *data, size_t len, ncclDataType_t datatype, int peer, ncclComm_t comm, cudaStream_t) {
    WHEN_IDLE(ncclUint8);
    return put(comm, peer, data, len), ncclSuccess;
}
NCCL(ncclRecv, void *data, size_t len, ncclDataType_t datatype, int peer, ncclComm_t comm, cudaStream_t) {
    WHEN_IDLE(ncclUint8);
    return take(comm, peer, data, len), ncclSuccess;
}
NCCL(ncclBroadcast, const void *from, void *into, size_t len, ncclDataType_t datatype, int root,
     ncclComm_t comm, cudaStream_t) {
    WHEN_IDLE(ncclUint8);
    for (int rank = 0; comm->rank == root && rank < comm->size; rank++) put(comm, rank, from, len);
    return take(comm, root, into, len), ncclSuccess;
}
NCCL(ncclAllGather, const void *from, void *into, size_t len, ncclDataType_t datatype, ncclComm_t comm,
     cudaStream_t) {
    WHEN_IDLE(ncclUint8);
    for (int rank = 0; rank < comm->size; rank++) {
        put(comm, rank, from, len);
        take(comm, rank, (char *)into + rank * len, len);
    }
    return ncclSuccess;
}
NCCL(ncclAllReduce, const void *from, void *into, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
     ncclComm_t comm, cudaStream_t) {
    WHEN_IDLE(ncclFloat32 || op != ncclSum);
    for (int rank = 0; rank < comm->size; rank++) {
        put(comm, rank, from, count * 4);
        take(comm, rank, into, count * 4, rank > 0);
    }
    return ncclSuccess;
}
