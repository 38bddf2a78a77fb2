/* A GPU for machines that have none: what nnburst and allocator.c call of NVIDIA's driver and runtime.
 *
 * Its memory is the host's, and a use of it while it is not mapped is a crash. Every process notes
 * its bytes in the file FAKE_GPU, whose words are the capacity, the peak, and pairs of pid and bytes. */

#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

enum { WORDS = 4096, CONTEXT = 4 << 20, OUT_OF_MEMORY = 2 };
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static __thread int mode;

int take(int64_t bytes) {
    static int64_t *words, *own;
    static int file;
    pthread_mutex_lock(&lock);
    if (!words) words = mmap(0, 8 * WORDS, 3, MAP_SHARED, file = open(getenv("FAKE_GPU"), O_RDWR | O_CLOEXEC), 0);
    flock(file, LOCK_EX);
    int64_t used = bytes, *entry = words + 2;
    for (; *entry; entry += 2) used += kill((int)*entry, 0) ? 0 : entry[1];
    if (!own) *(own = entry) = getpid();
    int fits = bytes <= 0 || used <= words[0];
    if (fits) own[1] += bytes;
    if (fits && used > words[1]) words[1] = used;
    flock(file, LOCK_UN);
    pthread_mutex_unlock(&lock);
    return fits ? 0 : OUT_OF_MEMORY;
}

static int place(void *address, size_t size, int rights) {
    return mmap(address, size, rights, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != address;
}

int cudaGetDevice(int *gpu) { return *gpu = 0; }
int cudaMalloc(void **address, size_t size) { return take((int64_t)size) ?: !(*address = malloc(size)); }
int cudaFree(void *address) { return free(address), 0; }

int cuDeviceGetCount(int *count) { return !(*count = 1); }
int cuDeviceGetAttribute(int *value) { return !(*value = 1); }
int cuDeviceGetUuid(void *uuid) { return !memset(uuid, 7, 16); }
int cuDevicePrimaryCtxRetain(void **context) { return take(CONTEXT) ?: !(*context = &lock); }
int cuMemGetAllocationGranularity(size_t *step) { return !(*step = 1 << 20); }
int cuMemAddressReserve(void **address, size_t size) { return !(*address = mmap(0, size, 0, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)); }
int cuMemAddressFree(void *address, size_t size) { return munmap(address, size); }
int cuMemCreate(uint64_t *handle, size_t size) { return *handle = 1, take((int64_t)size); }
int cuMemMap(void *address, size_t size) { return place(address, size, 0); }
int cuMemSetAccess(void *address, size_t size) { return mprotect(address, size, PROT_READ | PROT_WRITE); }
int cuMemUnmap(void *address, size_t size) { return place(address, size, 0) || take(-(int64_t)size); }

/* A test may have a copy wait, by making the file FAKE_GPU_STALL. It then sees that file go. */
int cuMemcpyAsync(void *target, void *source, size_t size) {
    if (!unlink(getenv("FAKE_GPU_STALL"))) for (;;) pause();
    return !memcpy(target, source, size);
}

int cuThreadExchangeStreamCaptureMode(int *other) {
    int earlier = mode;
    mode = *other;
    *other = earlier;
    return 0;
}

#define NOTHING(name) int name(void) { return 0; }
NOTHING(cuDeviceCanAccessPeer) NOTHING(cuCtxSynchronize) NOTHING(cuCtxPushCurrent_v2) NOTHING(cuCtxPopCurrent_v2)
NOTHING(cuStreamCreate) NOTHING(cuStreamSynchronize) NOTHING(cuMemRelease) NOTHING(cuMemHostRegister_v2)
NOTHING(cuMemHostUnregister)
