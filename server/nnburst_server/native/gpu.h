/* GPU memory that can sleep on the host. native/gpu_ledger.py says what each field means. */
#pragma once

#define _GNU_SOURCE
#include "layout.h"
#include "request.h"

#include <pthread.h>

enum { GPUS = 16, TENANTS = 1024, REFUSAL_BYTES = 512, OUT_OF_MEMORY = 2 };
enum { AWAKE_ON_GPU, FALLING_ASLEEP, ASLEEP_ON_HOST };
enum { NO_ORDER, ORDER_TO_SLEEP, ORDER_TO_STAY };
enum { NO_REQUEST, ASKING, GRANTED, REFUSED };
enum { TO_USE, TO_CAPTURE, TO_START };

typedef struct {
    _Atomic int64_t state, users, blocked;
    _Atomic int64_t used_at, touched_at, touched_outside_at, woke_at, failed_at;
    _Atomic int64_t order, quiet_at;
    _Atomic int64_t request, purpose, wanted_gpu, wanted_bytes, asked_at, failures;
    _Atomic int64_t sleeps, wakes, wake_ns, host_bytes, bytes[GPUS];
    char refusal[REFUSAL_BYTES];
} Tenant;

typedef struct {
    _Atomic int64_t count, own_thread;
    unsigned char uuids[GPUS][16];
    Tenant tenants[TENANTS];
} Ledger;

/* One of PyTorch's allocations. Its address is its own for life, with or without memory behind it. */
typedef struct Block {
    char *address, *copy;
    size_t size;
    int gpu, tenant, is_mapped, is_pinned;
    struct Block *next;
} Block;

/* dlsym. Linking to it would tie the wheel to a recent C library. */
typedef void *Finder(void *library, const char *name);

/* gpu_blocks.c. The functions that return an int return the driver's status. */
int find_driver(void *library, Finder *find);
int can_move(int gpu);
void read_uuid(int gpu, unsigned char *uuid);
int is_capturing(void);
void allow_calls_beside_captures(void);
size_t block_size(int gpu, size_t wanted);
int create_block(Block *block);
void destroy_block(Block *block);
int await_gpus(void);
int move_to_host(Block *blocks);
int move_to_gpu(Block *blocks);
void drop_copy(Block *block);

/* gpu_tenants.c */
int try_to_enter(Tenant *tenant);
void stop_using(Tenant *tenant);

/* imports.c */
struct link_map;
int redirect_import(struct link_map *library, const char *name, void *replacement);
