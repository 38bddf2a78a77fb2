/* A worker's executors and channels. This memory is the worker's own, except where it says so. */
#pragma once

#define _GNU_SOURCE
#include "layout.h"
#include "request.h"

/* One thread at a time holds a channel. Others may mark it meanwhile: as RUNG, to go into a queue
 * again, or as WANTED, to go to Python. */
enum { CLOSED, FREE, HELD, RUNG, WANTED };
enum { CALLS, QUEUE_NS, COMPUTE_NS, BYTES_IMPORTED, BYTES_COPIED, COUNTS };
enum { QUEUE_LATENCIES, COMPUTE_LATENCIES, BUCKETS = 128 };
/* What a channel's client can do. */
enum { SOCKET_ONLY = 0, HANDS_OFF = 2 };
enum { UNPINNED = -1, BESIDE_CALLER = -2 };

/* A model's batches. native/__init__.py has the same structure. */
typedef struct {
    int64_t at_once;
    volatile int64_t most_rows;
    int64_t shares_device; /* Its batches overlap on one device, and do not have cores of their own. */
    volatile int64_t trusted_rows, declined_rows; /* Python must try a larger batch first. */
    _Atomic int64_t running, running_calls;
    _Atomic int64_t crowd; /* The calls that ran or waited when a batch last ended. */
    volatile int64_t linger_ns; /* How long after that a batch waits for as many. */
    int64_t ended_at, answered, batches_to_skip;
    _Atomic int64_t sizes[MOST_MEMBERS + 1]; /* How many batches have had each number of calls. */
} Batcher;

/* What the daemon reads of a channel for `status`, and after a crash. running_calls.py has the layout. */
enum { RECORD_WORDS = 51 };
typedef struct {
    int64_t model, client, pid;
    volatile int64_t length, words[RECORD_WORDS];
    volatile double began;
    volatile char method[64];
} Record;

typedef struct {
    _Alignas(128) _Atomic int claim;
    Mailbox *mailbox; /* Shared with the client. */
    Record *record;
    _Atomic(Batcher *) batcher; /* NULL if its model does not batch. */
    int socket, version;
    uint32_t runs_alone; /* The sequence number of a call whose batch has failed. */
    int64_t poll_ns, answered_at, eager_calls;
    _Atomic int is_python_only;
    _Atomic int64_t sequence, cancelled;
    _Atomic(Request *) running;
    _Atomic int64_t counts[COUNTS];
    _Atomic(Request *) requests[SLOTS];
    volatile uint32_t latencies[2][BUCKETS]; /* Python reads them long before they wrap around. */
} Channel;

typedef struct {
    _Alignas(128) _Atomic int state, must_retire;
    _Atomic int64_t running_since, active_at;
    int number, cpu, cursor;
    Queue *queue; /* On the board, which all clients share. */
    int64_t polling_since, checked_at, switches;
    int expects_call; /* Its last caller is eager, and shares its core. */
    Yielding yielding;
    uint64_t callers; /* A bit for each, by its number modulo 64. */
    int64_t counting_since;
    struct Batch *later[2]; /* They go on running on a device. The oldest comes first. */
} Executor;

typedef struct {
    Board *board;
    int count, dispatcher_alarm, monitor_alarm;
    cpu_set_t cores;
    uint16_t executor_of_cpu[MOST_CPUS];
    _Atomic int words_in_use, has_python_work, is_exclusive, is_monitor_asleep;
    _Atomic(Executor *) poller;
    _Atomic int64_t no_polling_until, polling_pause;
    Executor *executors;
    Queue parked;     /* Channels that wait for a batch to end. */
    Queue for_python; /* Channels that stay held until an executor brings them to Python. */
    Channel channels[MOST_CHANNELS];
} Loop;

/* A call that the loop has admitted. Its channel is held. */
typedef struct {
    Channel *channel;
    Request *request;
    uint32_t sequence, cpu;
    uint16_t mode;
} Call;

/* What has become of a call. */
enum { FOR_PYTHON, ANSWERED, TRY_AGAIN, PARKED, NEXT_HAS_COME, HELD_FOR_LATER };

typedef struct Batch {
    Call calls[MOST_MEMBERS];
    int count;
    int64_t room, began;
} Batch;

static inline int index_of(Loop *loop, Channel *channel) { return (int)(channel - loop->channels); }

static inline int has_call(Channel *channel) {
    return sequence_in(&channel->mailbox->request_word) != sequence_in(&channel->mailbox->reply_word);
}

/* call.c */
int admit(Loop *loop, Executor *executor, Channel *channel, Call *call, int64_t now);
void dismiss(Call *call);
void mark_started(Call *call, int64_t began);
int conclude(Call *call, int outcome, int members, int64_t began, int64_t ended);
void send_reply(Loop *loop, Call *call, int is_quick, int members);

/* state.c */
int begin_step(Request *request, Mailbox *mailbox);
int end_step(Request *request, uint32_t sequence, int outcome);

/* batch.c */
int begin_batch(Loop *loop, Call *first);
void gather(Loop *loop, Executor *executor, Batch *batch, int is_quick);
int is_trusted(Call *calls, int count);
void end_batch(Loop *loop, Executor *executor, Batcher *batcher, int count, int outcome);

/* repeats.c */
int is_repeated(Request *request);
int should_linger(Batcher *batcher, int count);

/* queues.c */
int clear_bit(Queue *queue, int index);
int dequeue(Loop *loop, Queue *queue, int *cursor);
int take_from(Loop *loop, Queue *queue, int index);
int let_go(Loop *loop, Queue *queue, int index, int has_new_call);
void pass_on(Loop *loop, Queue *queue, int index);
void hand_to_python(Loop *loop, int index);
void share_calls(Loop *loop, Executor *executor, Queue *queue);
int has_other_work(Loop *loop, Executor *executor);
int take_channel(Loop *loop, Executor *executor);
int release_channel(Loop *loop, Queue *queue, int index);
int sleep_until_needed(Loop *loop, Executor *executor);
void set_state(Executor *executor, int state);
void become_occupied(Loop *loop, Executor *executor);
void call_for_help(Loop *loop);

/* cores.c */
int is_own_core(Loop *loop, Executor *executor, uint32_t cpu);
void pin(Loop *loop, Executor *executor, int cpu);
int poll_beside_caller(Loop *loop, Executor *executor, Channel *channel, int64_t run_ns);
int poll_in_place(Loop *loop, Executor *executor, Channel *channel);
void stop_polling(Loop *loop, Executor *executor);
