/* The mailbox and the board as hal.proto describes them, and what both ends do with them.
 *
 * The other side can write to all of this memory at any time. So each field is read once, and no
 * value from it is used as an index or a size before it has been checked. */
#pragma once

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { SLOTS = 256, BODY_BYTES = 1 << 20, MODE_RUN = 0, MODE_RESHAPED = 0x100 };
enum { REPLY_REPEATED = 1, REPLY_SHAPES = 5 };

typedef struct {
    _Atomic uint32_t request_word, client_cpu;
    volatile uint16_t slot, mode;
    volatile uint32_t request_length;
    volatile int64_t deadline;
    volatile uint32_t hands_off;
    _Atomic uint32_t sleeps_on_word;
    char unused1[24];
    volatile int64_t posted_at;
    _Atomic uint32_t given_up, first_given_up;
    char unused2[56];
    _Atomic uint32_t reply_word, worker_cpu;
    volatile uint32_t kind, reply_length, wants_hand_off, is_queueing;
    volatile int64_t updated_version;
    char unused3[24];
    volatile int64_t replied_at;
    char unused4[64];
    _Atomic uint32_t started;
    char unused5[4096 - 260];
    int64_t request_body[BODY_BYTES / 8], reply_body[BODY_BYTES / 8];
} Mailbox;

enum { ABSENT, ASLEEP, AWAKE, OCCUPIED };
enum { MOST_CHANNELS = 16384, MOST_CPUS = 2048 };

/* A bit for each channel whose call is waiting, and the state of the executor that serves them. */
typedef struct {
    _Atomic uint32_t state, bell;
    _Atomic int64_t running_since;
    _Atomic uint64_t calls[MOST_CHANNELS / 64];
    _Atomic uint32_t callers; /* How many channels its executor has served lately. */
    char unused[108];
} Queue;

typedef struct {
    volatile uint16_t executor_of_cpu[MOST_CPUS];
    Queue shared;
    Queue executors[];
} Board;

_Static_assert(sizeof(Mailbox) == 4096 + 2 * BODY_BYTES && sizeof(Queue) == 2176, "see hal.proto");

/* The time over which an executor counts its callers. */
#define LATELY_NS 8000000
/* A run that takes longer than this is not worth a caller's core. */
#define LONG_RUN_NS 2000000

static inline int64_t clock_ns(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static inline int64_t now_ns(void) { return clock_ns(CLOCK_MONOTONIC); }

/* The time from `then` to `now`, or 0 if `then` came from the other side and makes no sense. */
static inline int64_t since(int64_t then, int64_t now) {
    return then > 0 && then < now ? now - then : 0;
}

/* Two threads on one core pass it back and forth most cheaply by yielding. But if a third wants the
 * core, a yield gives that one a whole time slice. So after such a yield, both sleep for a while. */
typedef struct {
    uint32_t pause, left;
} Yielding;

#define LATE_NS 1000000
enum { LONGEST_PAUSE_OF_YIELDS = 8192 };

static inline int try_yield(Yielding *yielding) {
    if (yielding->left) return yielding->left--, 0;
    sched_yield();
    return 1;
}

static inline void judge_yield(Yielding *yielding, int64_t lost_ns) {
    if (lost_ns > LATE_NS) {
        uint32_t pause = 4 * yielding->pause + 8;
        yielding->pause = pause < LONGEST_PAUSE_OF_YIELDS ? pause : LONGEST_PAUSE_OF_YIELDS;
        yielding->left = yielding->pause / 2;
    } else if (yielding->pause) {
        yielding->pause -= 1 + yielding->pause / 64;
    }
}

static inline void relax(void) {
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* A word is sequence << 1 | asleep. A waiter sets `asleep` by compare-and-swap, and a publisher
 * clears it by exchange, so no wake-up is lost. */
static inline uint32_t sequence_in(_Atomic uint32_t *word) { return atomic_load(word) >> 1; }

/* Returns whether the word still holds `seen`. */
static inline int mark_asleep(_Atomic uint32_t *word, uint32_t seen) {
    uint32_t found = seen << 1;
    atomic_compare_exchange_strong(word, &found, found | 1);
    return found >> 1 == seen;
}

/* Returns whether the waiter must be woken. */
static inline int publish(_Atomic uint32_t *word, uint32_t sequence) {
    return atomic_exchange(word, sequence << 1) & 1;
}

static inline void ring_socket(int socket, uint32_t sequence) {
    char low_bits = (char)sequence;
    /* A full socket wakes the peer anyway, and a closed one is noticed on reading. */
    (void)send(socket, &low_bits, 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

static inline void wake_word(_Atomic uint32_t *word) {
    syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

static inline void enqueue(Queue *queue, uint32_t channel) {
    atomic_fetch_or(&queue->calls[channel / 64], UINT64_C(1) << channel % 64);
}

static inline void wake(Queue *queue) {
    atomic_fetch_add(&queue->bell, 1);
    wake_word(&queue->bell);
}
