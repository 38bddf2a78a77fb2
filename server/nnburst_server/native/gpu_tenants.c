/* Stands in for three functions that PyTorch calls, so that its memory on a GPU can sleep.
 *
 * cudaMalloc waits until the daemon has made room. PyTorch calls cudaGetDevice before each use of a
 * GPU, so that is where a sleeping model wakes. None of this may need Python: a thread that waits
 * here holds the allocator's lock, and another may hold the GIL while it waits for that. */

#include "gpu.h"

#include <poll.h>
#include <search.h>
#include <stdlib.h>

/* No operation takes this long from its start to its last launch. */
#define LONGEST_OPERATION_NS 30000000000
/* Pinning takes far longer than copying, so a model that takes turns keeps its copy on the host. */
#define KEEP_COPIES_NS 60000000000
#define LOOK_MS 1
#define TIDY_MS 10000

static Ledger *ledger;
static int doorbell = -1, is_forked;
static _Atomic int has_started;
static int (*real_malloc)(void **, size_t), (*real_free)(void *), (*real_get_device)(int *);
static __thread Tenant *entered;

/* `asking` lets one thread ask at a time. `lock` guards the blocks, and is held while they move. */
static struct {
    pthread_mutex_t asking, lock;
    Block *blocks;
} private[TENANTS];
static pthread_mutex_t news_lock = PTHREAD_MUTEX_INITIALIZER, tree_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t news = PTHREAD_COND_INITIALIZER;
static void *by_address;

static int number_of(Tenant *tenant) { return (int)(tenant - ledger->tenants); }

static void ring(void) { send(doorbell, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL); }

static void wait_while(_Atomic int64_t *word, int64_t value) {
    pthread_mutex_lock(&news_lock);
    while (*word == value) pthread_cond_wait(&news, &news_lock);
    pthread_mutex_unlock(&news_lock);
}

/* A sleep sets the state before it reads these, and a use sets these before it reads the state. */
static void note_touch(Tenant *tenant, int is_inside) {
    int64_t now = clock_ns(CLOCK_MONOTONIC_COARSE);
    if (tenant->touched_at != now) tenant->touched_at = now;
    if (!is_inside && tenant->touched_outside_at != now) tenant->touched_outside_at = now;
}

static int compare(const void *one, const void *other) {
    uintptr_t first = (uintptr_t)((Block *)one)->address, second = (uintptr_t)((Block *)other)->address;
    return (first > second) - (first < second);
}

static void count_copies(Tenant *tenant) {
    int64_t bytes = 0;
    for (Block *block = private[number_of(tenant)].blocks; block; block = block->next)
        bytes += block->copy ? (int64_t)block->size : 0;
    tenant->host_bytes = bytes;
}

static int is_at_rest(Tenant *tenant) {
    int64_t quiet_at = tenant->quiet_at, outside_at = tenant->touched_outside_at;
    int is_outside_over = !outside_at || outside_at < quiet_at || now_ns() - outside_at > LONGEST_OPERATION_NS;
    return is_outside_over && (tenant->users == tenant->blocked || tenant->touched_at < quiet_at);
}

/* Returns whether the order is dealt with. */
static int try_to_sleep(Tenant *tenant) {
    if (tenant->state == ASLEEP_ON_HOST) return 1;
    if (!is_at_rest(tenant)) return 0;
    tenant->state = FALLING_ASLEEP;
    if (!is_at_rest(tenant)) {
        tenant->state = AWAKE_ON_GPU;
        return 0;
    }
    allow_calls_beside_captures();
    /* A model file's calls await their own work, and waiting for all would spoil another's capture. */
    int may_have_work = !number_of(tenant) || tenant->users;
    int status = (may_have_work && await_gpus()) || move_to_host(private[number_of(tenant)].blocks);
    if (status) tenant->failed_at = now_ns();
    else tenant->sleeps++;
    tenant->state = status ? AWAKE_ON_GPU : ASLEEP_ON_HOST;
    return 1;
}

/* Returns the milliseconds until it should be looked at again, or -1. */
static int tend(Tenant *tenant) {
    int is_settled = tenant->state == AWAKE_ON_GPU && now_ns() - tenant->woke_at > KEEP_COPIES_NS;
    int64_t order = tenant->order;
    if (order || (is_settled && tenant->host_bytes)) {
        Block **blocks = &private[number_of(tenant)].blocks;
        pthread_mutex_lock(&private[number_of(tenant)].lock);
        if (order == ORDER_TO_STAY || (order && try_to_sleep(tenant))) {
            tenant->order = NO_ORDER;
            ring();
        }
        for (Block *block = *blocks; block && !order; block = block->next) drop_copy(block);
        count_copies(tenant);
        pthread_mutex_unlock(&private[number_of(tenant)].lock);
    }
    return tenant->order ? LOOK_MS : tenant->host_bytes ? TIDY_MS : -1;
}

/* Puts tenants to sleep as the daemon says, and passes its answers on. Returns when it has gone. */
EXPORT void obey_gpu_orders(void) {
    ledger->own_thread = syscall(SYS_gettid);
    for (;;) {
        int pause = -1;
        for (int64_t n = 0; n < ledger->count; n++) {
            int own = tend(&ledger->tenants[n]);
            if (own >= 0 && (pause < 0 || own < pause)) pause = own;
        }
        pthread_mutex_lock(&news_lock);
        pthread_cond_broadcast(&news);
        pthread_mutex_unlock(&news_lock);
        int has_rung = poll(&(struct pollfd){doorbell, POLLIN, 0}, 1, pause) > 0;
        if (has_rung && !recv(doorbell, &(char){0}, 1, MSG_DONTWAIT)) return;
    }
}

static int wake_up(Tenant *tenant) {
    int64_t began = now_ns();
    int status = move_to_gpu(private[number_of(tenant)].blocks);
    if (status) return status;
    tenant->woke_at = now_ns();
    tenant->wake_ns = tenant->woke_at - began;
    tenant->wakes++;
    tenant->state = AWAKE_ON_GPU;
    return 0;
}

static int add_block(Tenant *tenant, Block *block) {
    int status = create_block(block);
    if (status) return status;
    pthread_mutex_lock(&tree_lock);
    int is_known = tsearch(block, &by_address, compare) != NULL;
    pthread_mutex_unlock(&tree_lock);
    if (!is_known) return destroy_block(block), OUT_OF_MEMORY;
    block->next = private[block->tenant].blocks;
    private[block->tenant].blocks = block;
    tenant->bytes[block->gpu] += (int64_t)block->size;
    return 0;
}

static int is_granted(Tenant *tenant) {
    tenant->request = ASKING;
    ring();
    wait_while(&tenant->request, ASKING);
    return tenant->request == GRANTED;
}

/* Returns once the tenant is awake, and has the block if there is one. If `is_blocked`, the thread
 * is one of its users, and it may be put to sleep meanwhile. */
static int obtain(Tenant *tenant, Block *block, int purpose, int gpu, int is_blocked) {
    pthread_mutex_t *asking = &private[number_of(tenant)].asking, *lock = &private[number_of(tenant)].lock;
    int status = 0;
    tenant->blocked += is_blocked;
    pthread_mutex_lock(asking);
    tenant->purpose = purpose;
    tenant->wanted_gpu = gpu;
    tenant->wanted_bytes = block ? (int64_t)block->size : 0;
    tenant->asked_at = now_ns();
    pthread_mutex_lock(lock);
    for (int failures = 0; block || purpose == TO_START || tenant->state != AWAKE_ON_GPU; failures++) {
        tenant->failures = failures;
        pthread_mutex_unlock(lock);
        int may_try = is_granted(tenant);
        pthread_mutex_lock(lock);
        status = !may_try ? OUT_OF_MEMORY : tenant->state == AWAKE_ON_GPU ? 0 : wake_up(tenant);
        if (!status && block) status = add_block(tenant, block);
        if (!may_try || status != OUT_OF_MEMORY) break;
    }
    tenant->blocked -= is_blocked;
    tenant->used_at = now_ns();
    note_touch(tenant, entered != NULL);
    pthread_mutex_unlock(lock);
    tenant->request = NO_REQUEST;
    pthread_mutex_unlock(asking);
    ring();
    return status;
}

static void start(int gpu) {
    read_uuid(gpu, ledger->uuids[gpu]);
    /* The first use of a GPU takes room for a context, which no function here would see. */
    if (!atomic_exchange(&has_started, 1)) obtain(ledger->tenants, NULL, TO_START, gpu, 0);
}

static int get_device(int *gpu) {
    int status = real_get_device(gpu);
    if (status || is_forked) return status;
    if (!has_started && can_move(*gpu)) start(*gpu);
    Tenant *tenant = entered ? entered : ledger->tenants;
    note_touch(tenant, entered != NULL);
    return tenant->state == AWAKE_ON_GPU ? 0 : obtain(tenant, NULL, TO_USE, 0, entered != NULL);
}

static int allocate(void **address, size_t size) {
    int gpu;
    if (is_forked || !size || size >> 60 || real_get_device(&gpu) || !can_move(gpu))
        return real_malloc(address, size);
    start(gpu);
    Tenant *tenant = entered ? entered : ledger->tenants;
    Block *block = malloc(sizeof *block);
    if (!block) return OUT_OF_MEMORY;
    *block = (Block){.size = block_size(gpu, size), .gpu = gpu, .tenant = number_of(tenant)};
    int purpose = is_capturing() ? TO_CAPTURE : TO_USE;
    int status = obtain(tenant, block, purpose, gpu, entered && purpose == TO_USE);
    if (status) free(block);
    else *address = block->address;
    return status;
}

static int deallocate(void *address) {
    if (is_forked) return real_free(address);
    pthread_mutex_lock(&tree_lock);
    Block **found = tfind(&(Block){.address = address}, &by_address, compare), *block = found ? *found : NULL;
    if (block) tdelete(block, &by_address, compare);
    pthread_mutex_unlock(&tree_lock);
    if (!block) return real_free(address);
    Tenant *tenant = &ledger->tenants[block->tenant];
    pthread_mutex_lock(&private[block->tenant].lock);
    Block **link = &private[block->tenant].blocks;
    while (*link != block) link = &(*link)->next;
    *link = block->next;
    tenant->host_bytes -= block->copy ? (int64_t)block->size : 0;
    destroy_block(block);
    tenant->bytes[block->gpu] -= (int64_t)block->size;
    pthread_mutex_unlock(&private[block->tenant].lock);
    free(block);
    return 0;
}

/* Returns 0 if it is asleep, or is to sleep. Otherwise it stays awake until `stop_using`. */
int try_to_enter(Tenant *tenant) {
    tenant->users++;
    note_touch(tenant, 1);
    if (tenant->state == AWAKE_ON_GPU && !tenant->order) return 1;
    tenant->users--;
    return 0;
}

void stop_using(Tenant *tenant) {
    tenant->used_at = now_ns();
    tenant->users--;
}

/* From here to `leave_tenant`, what this thread allocates is the tenant's. It never waits. */
EXPORT int enter_if_awake(Tenant *tenant) { return try_to_enter(tenant) && (entered = tenant); }

/* The same, after any wait that it takes. Returns the driver's status. */
EXPORT int wake_and_enter(Tenant *tenant) {
    wait_while(&tenant->order, ORDER_TO_SLEEP);
    /* It counts as a user already, or the tenant could be asleep again before it has done anything. */
    tenant->users++;
    entered = tenant;
    int status = obtain(tenant, NULL, TO_USE, 0, 1);
    if (status) entered = NULL, tenant->users--;
    return status;
}

EXPORT void leave_tenant(Tenant *tenant) {
    entered = NULL;
    stop_using(tenant);
}

static void after_fork(void) {
    is_forked = 1;
    close(doorbell);
}

/* Returns 0 if this PyTorch or this driver is not of the kind that it knows. */
EXPORT int manage_gpu_memory(void *pytorch, struct link_map *map, void *driver, Finder *find, Ledger *shared,
                             int socket) {
    real_malloc = find(pytorch, "cudaMalloc");
    real_free = find(pytorch, "cudaFree");
    real_get_device = find(pytorch, "cudaGetDevice");
    if (!(sizeof(void *) == 8 && real_malloc && real_free && real_get_device && find_driver(driver, find))) return 0;
    ledger = shared;
    doorbell = socket;
    for (int n = 0; n < TENANTS; n++) {
        pthread_mutex_init(&private[n].asking, NULL);
        pthread_mutex_init(&private[n].lock, NULL);
    }
    return !pthread_atfork(NULL, NULL, after_fork) && redirect_import(map, "cudaFree", deallocate) &&
           redirect_import(map, "cudaGetDevice", get_device) &&
           redirect_import(map, "cudaMalloc", allocate);
}
