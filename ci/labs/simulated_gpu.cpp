// The CUDA driver and NCCL, simulated on the host's memory and compiled against NVIDIA's headers.
// It lets Ferrule's own logic run with no GPU, and refuses what NVIDIA's manuals forbid. It shows
// nothing about real hardware.
//
// Queued work happens as late as is allowed, so that a missing wait shows. There are four GPUs,
// none a peer of another, and CUDA_VISIBLE_DEVICES may name one. An allocation is the mapping of a
// file in $SIMULATED_GPU, whose name starts with its GPU's number and then its kind. NCCL's
// messages are files there too, and some files switch on a fault: see `exists`.

#include <cuda.h>
#include <fcntl.h>
#include <nccl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <deque>
#include <fstream>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

using std::string, std::to_string;

struct CUstream_st {
    std::deque<std::function<void()>> queued;
    size_t done = 0;
    void run_until(size_t position) {
        for (; done < position; done++) queued.front()(), queued.pop_front();
    }
};
struct CUevent_st {
    CUstream stream;
    size_t after;
};
struct ncclComm {
    string id;
    int rank, size, busy;
    // Where the caller had the handle put, and the thread whose work is in progress.
    ncclComm_t *slot;
    std::thread::id worker;
    std::map<int, int> sent, received;
};

namespace {

// The second letter of a file's name. Any other is ordinary memory, from cuMemAlloc.
constexpr char DESCRIPTOR = 'D', FABRIC = 'F';

struct Allocation {
    CUdeviceptr base;
    size_t size;
    string file;
    bool is_virtual() const { return file[1] == DESCRIPTOR || file[1] == FABRIC; }
};
struct Import {
    CUdeviceptr base;
    size_t size;
    string file;
    int opened;
};

std::recursive_mutex lock;
bool started;
thread_local std::vector<long> contexts;
std::map<string, long> counts;
// By the owner's pid and address.
std::map<std::pair<int, CUdeviceptr>, Import> imported;
std::map<CUdeviceptr, size_t> allocated;
char next_kind = '-';
size_t next_piece;
// NCCL's kernels, each of which says whether it could finish.
std::deque<std::pair<ncclComm *, std::function<bool()>>> kernels;
size_t finished;
int launching;
thread_local std::vector<std::function<bool()>> sends, receives;
thread_local ncclComm *grouped;

string path(const string &name) { return getenv("SIMULATED_GPU") + ("/" + name); }
bool exists(const string &name) { return !access(path(name).c_str(), F_OK); }

// The one GPU that this process sees, or -1 if it sees all.
int only_visible() {
    const char *named = getenv("CUDA_VISIBLE_DEVICES");
    return named ? atoi(named) : -1;
}

bool find(CUdeviceptr address, Allocation *found) {
    std::ifstream maps("/proc/self/maps");
    for (string line; getline(maps, line);) {
        CUdeviceptr end;
        sscanf(line.c_str(), "%llx-%llx", &found->base, &end);
        if (found->base > address || address >= end) continue;
        found->size = end - found->base;
        found->file = line.substr(line.rfind('/') + 1);
        return line.find(path("")) != string::npos;
    }
    return false;
}

CUdeviceptr map_file(const string &file, CUdeviceptr at, size_t size, int access) {
    int fd = open(path(file).c_str(), O_RDWR);
    void *base = mmap((void *)at, size, access, MAP_SHARED | (at ? MAP_FIXED : 0), fd, 0);
    return close(fd), CUdeviceptr(base);
}

CUdeviceptr reserve(size_t size, CUdeviceptr hint = 0) {
    return CUdeviceptr(mmap((void *)hint, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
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

// For tests: how often something has happened, such as "waits", or how many "imports" are open.
extern "C" long simulated_count(const char *name) {
    std::lock_guard held(lock);
    return counts[name];
}
// For tests: makes cuMemAlloc give virtual memory in pieces, as torch's expandable_segments does.
extern "C" void simulated_allocator(char kind, size_t piece) { next_kind = kind, next_piece = piece; }

DRIVER(cuInit, unsigned) { return started = true, counts["inits"]++, OK; }
DRIVER(cuDriverGetVersion, int *version) { return *version = CUDA_VERSION, OK; }
DRIVER(cuGetErrorName, CUresult, const char **text) { return *text = "SIMULATED", OK; }
DRIVER(cuGetErrorString, CUresult, const char **text) { return *text = "refused", OK; }
DRIVER(cuDeviceGetCount, int *count) {
    return *count = only_visible() < 0 ? 4 : 1, started ? OK : CUDA_ERROR_NOT_INITIALIZED;
}
DRIVER(cuDeviceGet, CUdevice *device, int ordinal) {
    return *device = only_visible() < 0 ? ordinal : only_visible(), OK;
}
DRIVER(cuDeviceGetName, char *name, int len, CUdevice) { return snprintf(name, len, "Simulated"), OK; }
DRIVER(cuDeviceGetPCIBusId, char *id, int len, CUdevice device) {
    return snprintf(id, len, "0000:A%d:00.0", device), OK;
}
DRIVER(cuDeviceGetAttribute, int *value, CUdevice_attribute, CUdevice) { return *value = 0, OK; }
DRIVER(cuDevicePrimaryCtxRetain, CUcontext *context, CUdevice device) {
    std::lock_guard held(lock);
    return counts["context " + to_string(device)] = 1, *context = CUcontext(device + 1L), OK;
}
DRIVER(cuDevicePrimaryCtxGetState, CUdevice device, unsigned *, int *active) {
    std::lock_guard held(lock);
    return *active = counts["context " + to_string(device)], OK;
}
DRIVER(cuCtxPushCurrent, CUcontext context) { return contexts.push_back(long(context) - 1), OK; }
DRIVER(cuCtxPopCurrent, CUcontext *) { return contexts.pop_back(), OK; }

DRIVER(cuStreamCreate, CUstream *stream, unsigned) {
    IN_CONTEXT;
    return *stream = new CUstream_st, OK;
}
DRIVER(cuMemcpyAsync, CUdeviceptr to, CUdeviceptr from, size_t len, CUstream stream) {
    IN_CONTEXT;
    counts["copies"]++;
    return stream->queued.push_back([=] { memcpy((void *)to, (void *)from, len); }), OK;
}
DRIVER(cuMemcpy2DAsync, const CUDA_MEMCPY2D *given, CUstream stream) {
    IN_CONTEXT;
    CUDA_MEMCPY2D copy = *given;
    if (copy.srcMemoryType != CU_MEMORYTYPE_UNIFIED || copy.dstMemoryType != CU_MEMORYTYPE_UNIFIED ||
        copy.srcXInBytes || copy.srcY || copy.dstXInBytes || copy.dstY)
        return CUDA_ERROR_NOT_SUPPORTED;
    if (std::min(copy.srcPitch, copy.dstPitch) < copy.WidthInBytes || exists("refuse-pitch"))
        return CUDA_ERROR_INVALID_VALUE;
    counts["copies"]++;
    stream->queued.push_back([=] {
        for (size_t row = 0; row < copy.Height; row++)
            memcpy((char *)copy.dstDevice + row * copy.dstPitch,
                   (char *)copy.srcDevice + row * copy.srcPitch, copy.WidthInBytes);
    });
    return OK;
}
// Stream 0 is the caller's, on which a test queues a kernel with this.
CUstream_st callers;
extern "C" void simulated_fill(void *data, int byte, size_t len) {
    callers.queued.push_back([=] { memset(data, byte, len); });
}
DRIVER(cuStreamSynchronize, CUstream stream) {
    IN_CONTEXT;
    stream = stream ? stream : &callers;
    counts["waits"] += !stream->queued.empty();
    return stream->run_until(stream->done + stream->queued.size()), OK;
}
DRIVER(cuMemHostAlloc, void **memory, size_t len, unsigned) {
    IN_CONTEXT;
    return *memory = malloc(len), OK;
}
DRIVER(cuMemFreeHost, void *memory) { return free(memory), OK; }

DRIVER(cuMemAlloc, CUdeviceptr *base, size_t len) {
    IN_CONTEXT;
    size_t piece = next_piece ? next_piece : (len + 4095) & ~4095, total = (len + piece - 1) / piece * piece;
    // Like the driver, this reuses the address that was freed last.
    *base = reserve(total, counts["freed"]);
    for (size_t at = 0; at < total; at += piece) {
        string name = path(to_string(contexts.back()) + next_kind + "XXXXXX");
        int fd = mkstemp(name.data());
        if (fd < 0 || ftruncate(fd, piece) || close(fd)) return CUDA_ERROR_OUT_OF_MEMORY;
        map_file(name.substr(name.rfind('/') + 1), *base + at, piece, PROT_READ | PROT_WRITE);
    }
    return allocated[*base] = total, OK;
}
DRIVER(cuMemFree, CUdeviceptr base) {
    IN_CONTEXT;
    counts["freed"] = base;
    return munmap((void *)base, allocated.at(base)), allocated.erase(base), OK;
}
DRIVER(cuMemGetAddressRange, CUdeviceptr *base, size_t *size, CUdeviceptr address) {
    IN_CONTEXT;
    Allocation found;
    if (!find(address, &found)) return CUDA_ERROR_NOT_FOUND;
    return *base = found.base, *size = found.size, OK;
}
DRIVER(cuPointerGetAttribute, void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    Allocation found;
    if (attribute != CU_POINTER_ATTRIBUTE_BUFFER_ID || !find(address, &found)) return CUDA_ERROR_INVALID_VALUE;
    return *(unsigned long long *)value = std::hash<string>()(found.file), OK;
}

DRIVER(cuIpcGetMemHandle, CUipcMemHandle *handle, CUdeviceptr address) {
    IN_CONTEXT;
    Allocation found;
    if (!find(address, &found) || found.base != address || found.is_virtual()) return CUDA_ERROR_INVALID_VALUE;
    return snprintf(handle->reserved, 64, "%d %llx %zx %s", getpid(), address, found.size, found.file.c_str()), OK;
}
DRIVER(cuIpcOpenMemHandle, CUdeviceptr *base, CUipcMemHandle handle, unsigned) {
    IN_CONTEXT;
    std::pair<int, CUdeviceptr> name;
    size_t size;
    char file[64];
    sscanf(handle.reserved, "%d %llx %zx %s", &name.first, &name.second, &size, file);
    if (name.first == getpid()) return CUDA_ERROR_INVALID_CONTEXT;
    if (file[0] - '0' != contexts.back()) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    if (!imported.count(name)) imported[name] = {map_file(file, 0, size, PROT_READ | PROT_WRITE), size, file, 0};
    Import &import = imported[name];
    if (import.file != file) return CUDA_ERROR_ALREADY_MAPPED;
    counts["opens"]++, counts["imports"]++;
    return import.opened++, *base = import.base, OK;
}
DRIVER(cuIpcCloseMemHandle, CUdeviceptr base) {
    IN_CONTEXT;
    for (auto &[name, import] : imported) {
        if (import.base != base) continue;
        if (!--import.opened) munmap((void *)base, import.size), imported.erase(std::pair(name));
        return counts["imports"]--, OK;
    }
    return CUDA_ERROR_INVALID_VALUE;
}

// A handle of virtual memory points to its file's name.
const string &file_of(CUmemGenericAllocationHandle handle) { return *(string *)handle; }
CUresult new_handle(CUmemGenericAllocationHandle *handle, const string &file) {
    return counts["handles"]++, *handle = CUmemGenericAllocationHandle(new string(file)), OK;
}
DRIVER(cuMemRetainAllocationHandle, CUmemGenericAllocationHandle *handle, void *address) {
    IN_CONTEXT;
    Allocation found;
    if (!find(CUdeviceptr(address), &found) || !found.is_virtual()) return CUDA_ERROR_INVALID_VALUE;
    return new_handle(handle, found.file);
}
DRIVER(cuMemRelease, CUmemGenericAllocationHandle handle) {
    IN_CONTEXT;
    return counts["handles"]--, delete &file_of(handle), OK;
}
DRIVER(cuMemExportToShareableHandle, void *into, CUmemGenericAllocationHandle handle,
       CUmemAllocationHandleType type, unsigned long long) {
    IN_CONTEXT;
    const string &file = file_of(handle);
    if (type == CU_MEM_HANDLE_TYPE_FABRIC && file[1] == FABRIC) return strcpy((char *)into, file.c_str()), OK;
    if (type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || file[1] != DESCRIPTOR) return CUDA_ERROR_INVALID_VALUE;
    return *(int *)into = open(path(file).c_str(), O_RDWR), OK;
}
DRIVER(cuMemImportFromShareableHandle, CUmemGenericAllocationHandle *handle, void *from,
       CUmemAllocationHandleType type) {
    IN_CONTEXT;
    if (type == CU_MEM_HANDLE_TYPE_FABRIC) return new_handle(handle, (char *)from);
    char target[4096] = {};
    readlink(("/proc/self/fd/" + to_string(long(from))).c_str(), target, sizeof target - 1);
    if (string(target).rfind(path(""), 0)) return CUDA_ERROR_INVALID_VALUE;
    return new_handle(handle, strrchr(target, '/') + 1);
}
DRIVER(cuMemAddressReserve, CUdeviceptr *base, size_t size, size_t, CUdeviceptr, unsigned long long) {
    IN_CONTEXT;
    return counts["opens"]++, counts["imports"]++, *base = reserve(size), OK;
}
DRIVER(cuMemAddressFree, CUdeviceptr base, size_t size) {
    IN_CONTEXT;
    Allocation found;
    if (find(base, &found)) return CUDA_ERROR_INVALID_VALUE;
    return counts["imports"]--, munmap((void *)base, size), OK;
}
DRIVER(cuMemMap, CUdeviceptr at, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
       unsigned long long) {
    IN_CONTEXT;
    struct stat file;
    if (stat(path(file_of(handle)).c_str(), &file) || offset || size != size_t(file.st_size))
        return CUDA_ERROR_NOT_SUPPORTED;
    return map_file(file_of(handle), at, size, PROT_NONE), OK;
}
DRIVER(cuMemUnmap, CUdeviceptr at, size_t size) {
    IN_CONTEXT;
    return mmap((void *)at, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0), OK;
}
DRIVER(cuMemSetAccess, CUdeviceptr at, size_t size, const CUmemAccessDesc *access, size_t) {
    IN_CONTEXT;
    Allocation found;
    CUdevice device;
    cuDeviceGet(&device, access->location.id);
    if (!find(at, &found) || access->location.type != CU_MEM_LOCATION_TYPE_DEVICE) return CUDA_ERROR_INVALID_VALUE;
    if (found.file[0] - '0' != device) return CUDA_ERROR_INVALID_DEVICE;
    return mprotect((void *)at, size, access->flags), OK;
}

DRIVER(cuEventCreate, CUevent *event, unsigned) {
    IN_CONTEXT;
    return *event = new CUevent_st{}, OK;
}
DRIVER(cuEventRecord, CUevent event, CUstream stream) {
    IN_CONTEXT;
    if (stream) return *event = {stream, stream->done + stream->queued.size()}, OK;
    // While NCCL is at work, its kernel is not yet on the stream.
    return event->after = launching ? 0 : finished + kernels.size(), OK;
}
DRIVER(cuEventSynchronize, CUevent event) {
    IN_CONTEXT;
    if (!event->stream) return OK;
    event->stream->run_until(event->after);
    // With more queued, the GPU works on while the CPU does.
    return counts[event->stream->queued.empty() ? "waits" : "overlaps"]++, OK;
}
DRIVER(cuEventQuery, CUevent event) {
    IN_CONTEXT;
    for (; !kernels.empty() && kernels.front().second(); finished++) kernels.pop_front();
    return finished >= event->after ? OK : CUDA_ERROR_NOT_READY;
}
DRIVER(cuEventDestroy, CUevent event) { return delete event, OK; }

// NCCL has the faults of its oldest releases: 2.14 to 2.17 use the address of the caller's handle
// until they are ready, and up to 2.18 an abort stops only the work that its own thread began.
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
    *comm = new ncclComm{id.internal, rank, size, 0, comm, {}, {}, {}};
    std::ofstream(path(message(*comm, rank, rank, -1)));
    return ncclInProgress;
}
NCCL(ncclCommGetAsyncError, ncclComm_t comm, ncclResult_t *state) {
    std::lock_guard held(lock);
    if (comm->slot && *comm->slot != comm) return *state = ncclInternalError, ncclSuccess;
    if (comm->busy && !exists("stall-launch") && !--comm->busy) launching--;
    *state = comm->busy ? ncclInProgress : ncclSuccess;
    for (int rank = 0; rank < comm->size; rank++)
        if (!exists(message(comm, rank, rank, -1))) *state = ncclInProgress;
    if (*state == ncclSuccess) comm->slot = nullptr;
    if (exists("cut")) *state = ncclRemoteError;
    return ncclSuccess;
}
NCCL(ncclCommAbort, ncclComm_t comm) {
    std::lock_guard held(lock);
    for (auto &kernel : kernels)
        if (kernel.first == comm) kernel = {nullptr, [] { return true; }};
    if (comm->busy) launching--;
    if (comm->busy && comm->worker != std::this_thread::get_id()) counts["unsafe aborts"]++;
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
    grouped->worker = std::this_thread::get_id();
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
