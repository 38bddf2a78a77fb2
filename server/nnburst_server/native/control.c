/* What Python sets and reads in the loop. */

#include "loop.h"

#include <sys/mman.h>

/* Fresh pages are zero, and cost nothing until they are used. The loop lasts as long as the worker. */
static void *allocate(size_t bytes) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return memory == MAP_FAILED ? NULL : memory;
}

EXPORT int64_t board_bytes(int executors) {
    return (int64_t)(sizeof(Board) + (size_t)executors * sizeof(Queue));
}

EXPORT Loop *create_loop(Board *board, int executors, int dispatcher_alarm, int monitor_alarm) {
    Loop *loop = allocate(sizeof(Loop));
    if (!loop || !(loop->executors = allocate((size_t)executors * sizeof(Executor)))) return NULL;
    loop->board = board;
    loop->count = executors;
    loop->dispatcher_alarm = dispatcher_alarm;
    loop->monitor_alarm = monitor_alarm;
    sched_getaffinity(0, sizeof loop->cores, &loop->cores);
    /* Under a quota there are more cores than executors, and an executor follows its callers. */
    for (int cpu = 0, rank = 0; cpu < CPU_SETSIZE; cpu++) {
        board->executor_of_cpu[cpu] = loop->executor_of_cpu[cpu] = (uint16_t)(rank % executors);
        rank += CPU_ISSET(cpu, &loop->cores) != 0;
    }
    for (int n = 0; n < executors; n++) {
        loop->executors[n].number = n;
        loop->executors[n].cpu = UNPINNED;
        loop->executors[n].queue = &board->executors[n];
    }
    return loop;
}

/* The channel must be closed, and so have no requests. */
EXPORT void open_channel(Loop *loop, int index, Mailbox *mailbox, int socket, int version,
                         int64_t poll_ns, Batcher *batcher, Record *record) {
    Channel *channel = &loop->channels[index];
    channel->mailbox = mailbox;
    channel->record = record;
    channel->socket = socket;
    channel->version = version;
    channel->poll_ns = poll_ns;
    channel->batcher = batcher;
    channel->runs_alone = 0;
    channel->cancelled = -1;
    channel->is_python_only = 0;
    for (int what = 0; what < COUNTS; what++) channel->counts[what] = 0;
    for (int n = 0; n < BUCKETS; n++) channel->latencies[0][n] = channel->latencies[1][n] = 0;
    if (index / 64 >= loop->words_in_use) loop->words_in_use = index / 64 + 1;
    channel->claim = FREE;
}

/* The caller must hold the channel. */
EXPORT void close_channel(Loop *loop, int index) {
    loop->channels[index].claim = CLOSED;
    for (int slot = 0; slot < SLOTS; slot++) loop->channels[index].requests[slot] = NULL;
}

/* The caller must hold the channel. */
EXPORT void set_batcher(Loop *loop, int index, Batcher *batcher) { loop->channels[index].batcher = batcher; }

EXPORT void set_python_only(Loop *loop, int index) { loop->channels[index].is_python_only = 1; }

/* Returns the request that the loop is using, which must not be freed yet. */
EXPORT Request *set_request(Loop *loop, int index, int slot, Request *request) {
    loop->channels[index].requests[slot] = request;
    return loop->channels[index].running;
}

/* Keeps a call from starting. Returns its request if it has started, for Python to cancel. */
EXPORT Request *cancel_call(Loop *loop, int index, int64_t sequence) {
    Channel *channel = &loop->channels[index];
    channel->cancelled = sequence;
    Request *running = channel->running;
    return channel->sequence == sequence ? running : NULL;
}

EXPORT void read_counts(Loop *loop, int index, int64_t *counts) {
    for (int what = 0; what < COUNTS; what++) counts[what] = loop->channels[index].counts[what];
}

EXPORT void read_latencies(Loop *loop, int index, uint32_t (*counts)[BUCKETS]) {
    for (int what = 0; what < 2; what++)
        for (int n = 0; n < BUCKETS; n++) counts[what][n] = loop->channels[index].latencies[what][n];
}

/* Moves the batcher's counts of sizes to `sizes`. */
EXPORT void take_batch_sizes(Batcher *batcher, int64_t *sizes) {
    for (int size = 0; size <= MOST_MEMBERS; size++) sizes[size] = atomic_exchange(&batcher->sizes[size], 0);
}

/* While it is set, no native run starts. */
EXPORT void set_exclusive(Loop *loop, int is_exclusive) { loop->is_exclusive = is_exclusive; }

/* Has the next call sound the monitor's alarm. */
EXPORT void set_monitor_asleep(Loop *loop) { loop->is_monitor_asleep = 1; }

/* For each executor, when its native run began, or 0. */
EXPORT void read_running_since(Loop *loop, int64_t *times) {
    for (int n = 0; n < loop->count; n++) times[n] = loop->executors[n].running_since;
}
