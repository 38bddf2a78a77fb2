/* How Python and the loop take turns with a client's state, or with a queue on the GPU. */

#include "loop.h"

int borrow(Loan *loan) {
    if (!loan->is_lent || atomic_exchange(&loan->is_in_use, 1)) return 0;
    if (loan->is_lent) return 1;
    give_back(loan);
    return 0;
}

void give_back(Loan *loan) {
    loan->is_in_use = 0;
    if (!loan->is_lent) wake_word(&loan->is_in_use);
}

EXPORT void lend(Loan *loan) { loan->is_lent = 1; }

/* Returns whether a run still has it. Then `take_back` waits for that run. */
EXPORT int stop_lending(Loan *loan) {
    loan->is_lent = 0;
    return (int)loan->is_in_use;
}

EXPORT void take_back(Loan *loan) {
    while (stop_lending(loan)) syscall(SYS_futex, &loan->is_in_use, FUTEX_WAIT, 1, NULL, NULL, 0);
}
