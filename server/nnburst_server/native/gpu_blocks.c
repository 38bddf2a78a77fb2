/* Memory on a GPU whose addresses outlast it, by the virtual memory functions of NVIDIA's driver. */

#include "gpu.h"

#include <sys/mman.h>

enum { PINNED = 1, ON_DEVICE = 1, READ_WRITE = 3, NON_BLOCKING = 1, PORTABLE = 1, RELAXED = 2 };
enum { HAS_VIRTUAL_MEMORY = 102, HAS_RDMA = 110 };

typedef struct {
    int type, handle_types, place, gpu;
    void *windows;
    unsigned char compression, has_rdma, rest[6];
} Properties;

typedef struct {
    int place, gpu, rights;
} Access;

static struct {
    int (*cuDeviceGetCount)(int *), (*cuDeviceGetAttribute)(int *, int, int);
    int (*cuDeviceGetUuid)(void *, int), (*cuDeviceCanAccessPeer)(int *, int, int);
    int (*cuDevicePrimaryCtxRetain)(void **, int), (*cuCtxSynchronize)(void);
    int (*cuCtxPushCurrent_v2)(void *), (*cuCtxPopCurrent_v2)(void **);
    int (*cuStreamCreate)(void **, unsigned), (*cuStreamSynchronize)(void *);
    int (*cuThreadExchangeStreamCaptureMode)(int *);
    int (*cuMemGetAllocationGranularity)(size_t *, Properties *, int);
    int (*cuMemAddressReserve)(char **, size_t, size_t, char *, uint64_t), (*cuMemAddressFree)(char *, size_t);
    int (*cuMemCreate)(uint64_t *, size_t, Properties *, uint64_t), (*cuMemRelease)(uint64_t);
    int (*cuMemMap)(char *, size_t, size_t, uint64_t, uint64_t), (*cuMemUnmap)(char *, size_t);
    int (*cuMemSetAccess)(char *, size_t, Access *, size_t);
    int (*cuMemHostRegister_v2)(void *, size_t, unsigned), (*cuMemHostUnregister)(void *);
    int (*cuMemcpyAsync)(void *, void *, size_t, void *);
} cuda;

static struct {
    _Atomic(void *) context;
    void *stream;
} gpus[GPUS];

#define FIND(name) (cuda.name = find(library, #name))

/* Returns 0 if the driver is too old. */
int find_driver(void *library, Finder *find) {
    return FIND(cuDeviceGetCount) && FIND(cuDeviceGetAttribute) && FIND(cuDeviceGetUuid) &&
           FIND(cuDeviceCanAccessPeer) && FIND(cuDevicePrimaryCtxRetain) && FIND(cuCtxSynchronize) &&
           FIND(cuCtxPushCurrent_v2) && FIND(cuCtxPopCurrent_v2) && FIND(cuStreamCreate) &&
           FIND(cuStreamSynchronize) && FIND(cuThreadExchangeStreamCaptureMode) &&
           FIND(cuMemGetAllocationGranularity) && FIND(cuMemAddressReserve) && FIND(cuMemAddressFree) &&
           FIND(cuMemCreate) && FIND(cuMemRelease) && FIND(cuMemMap) && FIND(cuMemUnmap) &&
           FIND(cuMemSetAccess) && FIND(cuMemHostRegister_v2) && FIND(cuMemHostUnregister) &&
           FIND(cuMemcpyAsync);
}

static int has(int gpu, int attribute) {
    int value = 0;
    return !cuda.cuDeviceGetAttribute(&value, attribute, gpu) && value;
}

int can_move(int gpu) { return 0 <= gpu && gpu < GPUS && has(gpu, HAS_VIRTUAL_MEMORY); }

void read_uuid(int gpu, unsigned char *uuid) { cuda.cuDeviceGetUuid(uuid, gpu); }

/* PyTorch relaxes the thread's mode around an allocation, if and only if its stream captures. */
int is_capturing(void) {
    int mode = RELAXED;
    if (cuda.cuThreadExchangeStreamCaptureMode(&mode)) return 0;
    int was_relaxed = mode == RELAXED;
    cuda.cuThreadExchangeStreamCaptureMode(&mode);
    return was_relaxed;
}

void allow_calls_beside_captures(void) { cuda.cuThreadExchangeStreamCaptureMode(&(int){RELAXED}); }

static Properties properties_of(int gpu) {
    return (Properties){.type = PINNED, .place = ON_DEVICE, .gpu = gpu, .has_rdma = has(gpu, HAS_RDMA)};
}

size_t block_size(int gpu, size_t wanted) {
    Properties properties = properties_of(gpu);
    size_t step = 2 << 20;
    cuda.cuMemGetAllocationGranularity(&step, &properties, 0);
    return (wanted + step - 1) / step * step;
}

static int push_context(int gpu) { return cuda.cuCtxPushCurrent_v2(gpus[gpu].context); }

static void pop_context(void) { cuda.cuCtxPopCurrent_v2(&(void *){NULL}); }

static int open_gpu(int gpu) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    void *context;
    int status = 0;
    pthread_mutex_lock(&lock);
    if (!gpus[gpu].context && !(status = cuda.cuDevicePrimaryCtxRetain(&context, gpu))) {
        cuda.cuCtxPushCurrent_v2(context);
        if (!(status = cuda.cuStreamCreate(&gpus[gpu].stream, NON_BLOCKING))) gpus[gpu].context = context;
        pop_context();
    }
    pthread_mutex_unlock(&lock);
    return status;
}

static void unmap(Block *block) {
    if (block->is_mapped) cuda.cuMemUnmap(block->address, block->size);
    block->is_mapped = 0;
}

/* PyTorch's kernels read another GPU's memory wherever they could with cudaMalloc's. */
static void open_to_peers(Block *block) {
    int count = 0, is_peer;
    cuda.cuDeviceGetCount(&count);
    for (int peer = 0; peer < count; peer++)
        if (peer != block->gpu && !cuda.cuDeviceCanAccessPeer(&is_peer, peer, block->gpu) && is_peer)
            cuda.cuMemSetAccess(block->address, block->size, &(Access){ON_DEVICE, peer, READ_WRITE}, 1);
}

static int map(Block *block) {
    Properties properties = properties_of(block->gpu);
    uint64_t memory;
    int status = cuda.cuMemCreate(&memory, block->size, &properties, 0);
    if (status) return status;
    block->is_mapped = !(status = cuda.cuMemMap(block->address, block->size, 0, memory, 0));
    cuda.cuMemRelease(memory); /* The mapping keeps it. */
    Access own = {ON_DEVICE, block->gpu, READ_WRITE};
    if (status || (status = cuda.cuMemSetAccess(block->address, block->size, &own, 1))) unmap(block);
    else open_to_peers(block);
    return status;
}

int create_block(Block *block) {
    int status = open_gpu(block->gpu);
    if (status || (status = push_context(block->gpu))) return status;
    status = cuda.cuMemAddressReserve(&block->address, block->size, 0, NULL, 0);
    if (!status && (status = map(block))) cuda.cuMemAddressFree(block->address, block->size);
    pop_context();
    return status;
}

void drop_copy(Block *block) {
    if (block->is_pinned && !push_context(block->gpu)) {
        cuda.cuMemHostUnregister(block->copy);
        pop_context();
    }
    if (block->copy) munmap(block->copy, block->size);
    block->copy = NULL;
    block->is_pinned = 0;
}

void destroy_block(Block *block) {
    drop_copy(block);
    if (push_context(block->gpu)) return;
    if (block->is_mapped) cuda.cuCtxSynchronize(); /* As cudaFree does. PyTorch relies on that. */
    unmap(block);
    cuda.cuMemAddressFree(block->address, block->size);
    pop_context();
}

static int synchronize(int is_only_own_stream) {
    int status = 0;
    for (int gpu = 0; gpu < GPUS && !status; gpu++) {
        if (!gpus[gpu].context || (status = push_context(gpu))) continue;
        status = is_only_own_stream ? cuda.cuStreamSynchronize(gpus[gpu].stream) : cuda.cuCtxSynchronize();
        pop_context();
    }
    return status;
}

int await_gpus(void) { return synchronize(0); }

/* It is the process's own memory, so the host's budget sees it. Unpinned, it is only slower. */
static int make_copy(Block *block) {
    char *copy = mmap(NULL, block->size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (copy == MAP_FAILED) return OUT_OF_MEMORY;
    madvise(copy, block->size, MADV_HUGEPAGE);
    madvise(copy, block->size, MADV_DONTFORK);
    block->copy = copy;
    block->is_pinned = !cuda.cuMemHostRegister_v2(copy, block->size, PORTABLE);
    return 0;
}

/* Each block is readied while the one before it is copied. */
static int move(Block *blocks, int is_to_host) {
    int status = 0;
    for (Block *block = blocks; block && !status; block = block->next) {
        if ((status = push_context(block->gpu))) break;
        status = !is_to_host ? map(block) : block->copy ? 0 : make_copy(block);
        char *target = is_to_host ? block->copy : block->address;
        char *source = is_to_host ? block->address : block->copy;
        if (!status) status = cuda.cuMemcpyAsync(target, source, block->size, gpus[block->gpu].stream);
        pop_context();
    }
    int ended = synchronize(1);
    status = status ? status : ended;
    int is_on_host = is_to_host == !status;
    for (Block *block = blocks; block && is_on_host; block = block->next) unmap(block);
    return status;
}

/* If either fails, the blocks are where they were. */
int move_to_host(Block *blocks) { return move(blocks, 1); }

int move_to_gpu(Block *blocks) { return move(blocks, 0); }
