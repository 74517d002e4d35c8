/* Minibatches from SB3's replay buffers. kernels.h describes the arguments. */

#include <string.h>

#include "common.h"

/* The start of NumPy's public `bitgen_t`. */
typedef struct {
    void *state;
    uint64_t (*next_uint64)(void *state);
    uint32_t (*next_uint32)(void *state);
} BitGenerator;

/* Draws what np.random.randint(count) would. NumPy guarantees that those draws never change. */
static int64_t randint(BitGenerator *generator, uint32_t count) {
    if (count == 1)
        return 0;
    const uint32_t mask = UINT32_MAX >> __builtin_clz(count - 1);
    for (;;) {
        const uint32_t value = generator->next_uint32(generator->state) & mask;
        if (value < count)
            return value;
    }
}

INLINE void copy_row(char *to, int64_t to_row, const char *from, int64_t from_row, int64_t bytes) {
    memcpy(to + to_row * bytes, from + from_row * bytes, bytes);
}

void replay_sample(const ReplaySampler *sampler, void *bit_generator, int64_t size, int64_t pos,
                   double gamma) {
    const Transitions stored = sampler->stored, batch = sampler->batch;
    const int64_t n_envs = sampler->n_envs, bytes = sampler->observation_bytes;
    const int64_t n_steps = sampler->n_steps;
    const int64_t newest = (pos ? pos : sampler->buffer_size) - 1;
    for (int64_t i = 0; i < sampler->batch_size; i++)
        sampler->steps[i] = randint(bit_generator, size);

    for (int64_t i = 0; i < sampler->batch_size; i++) {
        const int64_t env = randint(bit_generator, n_envs);
        int64_t step = sampler->steps[i], row = step * n_envs + env;
        copy_row(batch.observations, i, stored.observations, row, bytes);
        copy_row(batch.actions, i, stored.actions, row, sampler->action_bytes);

        /* A return ends early with its episode, or with the newest step in the buffer. */
        float *rewards = memset(batch.rewards + i * n_steps, 0, n_steps * sizeof(float));
        float *weights = memset(sampler->reward_weights + i * n_steps, 0, n_steps * sizeof(float));
        double discount = 1;
        for (int64_t count = 1;; count++) {
            *rewards++ = stored.rewards[row];
            *weights++ = discount;
            discount *= gamma;
            if (count == n_steps || step == newest || sampler->dones[row] || sampler->timeouts[row])
                break;
            step = step + 1 < sampler->buffer_size ? step + 1 : 0;
            row = step * n_envs + env;
        }
        copy_row(batch.next_observations, i, stored.next_observations, row, bytes);
        /* A step that is done because of a time limit is not terminal. */
        sampler->discounts[i] = discount * (1 - sampler->dones[row] * (1 - sampler->timeouts[row]));
    }
}
