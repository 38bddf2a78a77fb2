/* One step of a client whose state keeps its shape. carried_state.py has the rules. */

#include "loop.h"

#include <string.h>

static Tensor *earlier_state(Request *request) {
    return &request->tensors[request->inputs - request->state_tensors];
}

static Tensor *later_state(Request *request) { return earlier_state(request) + request->outputs; }

/* Returns 0 if Python has the state, or must go back to the one before. */
int begin_step(Request *request, Mailbox *mailbox) {
    State *state = request->state;
    if (!borrow(&state->loan)) return 0;
    int64_t last = mailbox->given_up, first = mailbox->first_given_up, mark = state->sequence + 1;
    if ((first ? first : last) <= mark && mark <= last) return give_back(&state->loan), 0;
    Tensor *earlier = earlier_state(request), *later = later_state(request);
    for (int64_t n = 0; n < request->state_tensors; n++)
        memcpy(earlier[n].data, later[n].data, (size_t)earlier[n].bytes);
    return 1;
}

/* Returns the outcome, which is FAILED if the state has changed its shape. */
int end_step(Request *request, uint32_t sequence, int outcome) {
    Tensor *earlier = earlier_state(request), *later = later_state(request);
    for (int64_t n = 0; n < request->state_tensors && outcome == RAN; n++)
        if (!has_same_extents(&earlier[n], &later[n], NO_ROWS)) outcome = FAILED;
    if (outcome == RAN) {
        request->state->sequence = sequence;
        request->state->has_advanced = 1;
    }
    for (int64_t n = 0; n < request->state_tensors && outcome == FAILED; n++)
        memcpy(later[n].data, earlier[n].data, (size_t)earlier[n].bytes);
    give_back(&request->state->loan);
    return outcome;
}
