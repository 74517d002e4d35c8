/* The recursion of generalised advantage estimation. */

#include "machine.h"

/* From the last of `steps` back, adds to each of the `errors` its discount times the next. */
EXPORTED void accumulate(float *errors, const float *discounts, int64_t steps, int64_t envs) {
    for (int64_t at = (steps - 1) * envs - 1; at >= 0; at--)
        errors[at] += discounts[at] * errors[at + envs];
}
