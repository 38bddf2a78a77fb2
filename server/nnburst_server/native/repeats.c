/* Batches of a shared object's calls that repeat earlier ones in all but the values of their rows.
 *
 * The loop takes and answers the calls, and Python runs the method once for them all. */

#include "loop.h"

#include <string.h>

/* After a wait for callers that did not come, so many batches start at once. */
#define BATCHES_AFTER_A_MISS 16

/* Whether the posted message is the one that Python knows. */
int is_repeated(Request *request) {
    Repeat *repeat = request->repeat;
    return repeat->rows && !memcmp(request->tensors->data + repeat->known_at, repeat->known, (size_t)repeat->known_bytes) &&
           !memcmp(request->tensors->data + sizeof(int64_t), repeat->sizes, sizeof repeat->sizes);
}

EXPORT int run_repeats(Request **members, int count, int executor) {
    (void)executor;
    void *owners[MOST_MEMBERS];
    for (int n = 0; n < count; n++) owners[n] = members[n]->repeat->owner;
    return members[0]->repeat->start(owners, count);
}

/* As lingering.py does. Returns 0 once the batch should start. */
int should_linger(Batcher *batcher, int count) {
    if (count >= batcher->crowd || batcher->running > 1 || !batcher->linger_ns) return 0;
    if (batcher->batches_to_skip) return batcher->batches_to_skip-- < 0;
    if (now_ns() - batcher->ended_at < batcher->linger_ns) return 1;
    if (2 * (batcher->crowd - count) > batcher->answered) batcher->batches_to_skip = BATCHES_AFTER_A_MISS;
    return 0;
}
