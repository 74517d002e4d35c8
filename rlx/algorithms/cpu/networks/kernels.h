/* The functions of rlx's C library that Python calls.
 *
 * The C code in c/ includes this file, and kernels.py gives it to cffi. cffi has no preprocessor,
 * so the file must contain only comments and declarations. All arrays are contiguous, with the
 * last axis varying fastest. Comments give their shapes.
 */

/* ---- c/threads.c ---- */

/* Returns whether this CPU has the vector instructions that the library was compiled for. */
bool cpu_is_supported(void);

/* Sets the number of threads, the caller's included, and returns the previous number. */
int set_threads(int count);

/* ---- c/dense.c: fully connected networks ---- */

typedef enum { IDENTITY, RELU, TANH, ELU, LEAKY_RELU } Activation;

typedef struct {
    const float *weight, *bias;     /* (outputs, inputs) as in torch, and (outputs) */
    float *weight_grad, *bias_grad; /* the same shapes */
    int64_t inputs, outputs;
    int64_t activation; /* an Activation */
} DenseLayer;

/* An ensemble, and its memory for one batch. An ensemble is one or more networks of the same shape,
 * its members, which all get the same inputs. */
typedef struct {
    const DenseLayer *layers; /* (members, depth) */
    int64_t members, depth, batch_size;
    int64_t is_acting;       /* If set, small batches take a faster path that rounds differently. */
    float *inputs;           /* (batch_size, inputs of the first layer) */
    float *activations;      /* for each layer in turn, (members, batch_size, outputs) */
    float *activation_grads; /* the same shape */
    float *input_grad;       /* (members, batch_size, inputs of the first layer) */
    /* If there are several shards, each has an equal part of the rows and its own gradient of the
     * weights and biases. That suits a large batch of a small network. */
    int64_t shards, n_parameters; /* of one member */
    float *shard_grads;           /* (members, shards, n_parameters) */
} DensePass;

/* Computes the activations from the inputs. The last layer's activations are the outputs. */
void dense_forward(const DensePass *pass);

/* Backpropagates through the first `rows` of the batch. The caller puts the gradient of the outputs
 * in the last layer's `activation_grads`. The flags say which gradients to store. The
 * members' gradients of the inputs are added up in the first member's `input_grad`. */
void dense_backward(const DensePass *pass, int64_t rows, bool weight_grads, bool input_grad);

/* ---- c/cnn.c: SB3's NatureCNN ---- */

/* The weights of one layer, or their gradients. */
typedef struct {
    float *matrix; /* (inputs of a patch, outputs) */
    float *bias;
} CnnWeights;

/* A NatureCNN that caches its work on earlier images. It is valid until the weights change. */
typedef struct Cnn Cnn;

/* `weights` are those of the three convolutions and the linear layer. Returns NULL if out of
 * memory. */
Cnn *cnn_create(const CnnWeights *weights, int64_t channels, int64_t height, int64_t width,
                int64_t n_features);
void cnn_free(Cnn *cnn);

/* Computes the features of the next batch. Returns false if out of memory.
 * images: (count, channels, height, width). features: (count, n_features). */
bool cnn_forward(Cnn *cnn, const uint8_t *images, int64_t count, float *features);

/* Backpropagates through the first `count` images that cnn_forward was given, and stores the four
 * layers' `weight_grads`. Returns false if out of memory.
 * feature_grad: (count, n_features), and is overwritten. */
bool cnn_backward(const Cnn *cnn, float *feature_grad, int64_t count,
                  const CnnWeights *weight_grads);

/* ---- c/optimizer.c: updates of all of a network's parameters, which lie in one vector ---- */

typedef struct {
    float *params, *grad, *exp_avg, *square_avg; /* (count) each. RMSprop has no exp_avg. */
    int64_t count;
    float *step_counts; /* (n_tensors), all equal. Each update adds 1 to them. */
    int64_t n_tensors;
} OptimizerState;

void adam_update(const OptimizerState *state, double lr, double beta1, double beta2, double eps);

/* torch adds `eps` to the square root, and TensorFlow adds it inside the root. */
void rmsprop_update(const OptimizerState *state, double lr, double alpha, double eps,
                    bool eps_inside_root);

/* Clips the gradient as torch's clip_grad_norm_ does, and returns the factor that it applied.
 * `other_norm` is the norm of any gradients that lie outside this vector. */
double clip_grad_norm(const OptimizerState *state, double max_norm, double other_norm);

/* target = (1 - tau) * target + tau * source */
void polyak_update(float *target, const float *source, int64_t count, double tau);

/* ---- c/distributions.c: the action distributions of A2C and PPO ---- */

/* A diagonal Gaussian. Returns the entropy, which is the same in each row.
 * means, actions, mean_grad: (rows, action_dim). log_std, log_std_grad: (action_dim).
 * log_probs, log_prob_grad: (rows). */
double gaussian_forward(const float *means, const float *log_std, const float *actions,
                        int64_t rows, int64_t action_dim, float *log_probs);
void gaussian_backward(const float *means, const float *log_std, const float *actions, int64_t rows,
                       int64_t action_dim, const float *log_prob_grad, double entropy_grad,
                       float *mean_grad, float *log_std_grad);

/* Several discrete choices, whose logits lie side by side. Returns the mean entropy, or -1 if an
 * action is not among its choice's options.
 * sizes: (n_choices), with the sum `width`. actions: (rows, n_choices).
 * logits, masks, logit_grad: (rows, width). log_probs, log_prob_grad: (rows).
 * softmax: (2, rows, width), all probabilities and their logarithms, kept for the backward pass. */
double categorical_forward(const int64_t *sizes, int64_t n_choices, const bool *masks,
                           const int64_t *actions, int64_t rows, int64_t width, float *softmax,
                           const float *logits, float *log_probs);
void categorical_backward(const int64_t *sizes, int64_t n_choices, const bool *masks,
                          const int64_t *actions, int64_t rows, int64_t width, const float *softmax,
                          const float *log_prob_grad, double entropy_grad, float *logit_grad);

/* ---- c/replay.c: minibatches from a replay buffer ---- */

/* Arrays with a row for each transition. Observations and actions may have any type. */
typedef struct {
    char *observations, *next_observations, *actions;
    float *rewards;
} Transitions;

typedef struct {
    Transitions stored;            /* (buffer_size, n_envs) rows */
    const float *dones, *timeouts; /* (buffer_size, n_envs) */
    int64_t buffer_size, n_envs, observation_bytes, action_bytes, batch_size, n_steps;
    Transitions batch;     /* (batch_size) rows, with `n_steps` rewards each */
    float *reward_weights; /* (batch_size, n_steps), powers of gamma, or 0 after the last step */
    float *discounts;      /* (batch_size), the weights of the next states' values */
    int64_t *steps;        /* (batch_size), scratch memory */
} ReplaySampler;

/* Draws the n-step transitions that SB3 would. The buffer holds `size` steps, and `pos` is its next
 * one. `bit_generator` is NumPy's `bitgen_t`. */
void replay_sample(const ReplaySampler *sampler, void *bit_generator, int64_t size, int64_t pos,
                   double gamma);

/* ---- c/algorithms.c: parts of RL algorithms that are slow in NumPy ---- */

/* The recursion of GAE: values[t] += discounts[t] * values[t + 1], from the last step to the first.
 * values, discounts: (n_steps, n_envs). */
void discounted_cumsum(float *values, const float *discounts, int64_t n_steps, int64_t n_envs);

/* Means over a minibatch. */
typedef struct {
    double policy_loss, value_loss, clip_fraction, approx_kl;
} PpoMetrics;

/* PPO's losses, and the gradient of policy_loss + vf_coef * value_loss. ppo.py has the formulas.
 * `clip_range_vf` is infinite if the values are not clipped. All arrays: (batch_size). */
PpoMetrics ppo_loss(const float *log_probs, const float *old_log_probs, const float *advantages,
                    const float *values, const float *old_values, const float *returns,
                    int64_t batch_size, double clip_range, double clip_range_vf, double vf_coef,
                    float *log_prob_grad, float *value_grad);

/* SAC's policy: actions = tanh(mean + noise * exp(log_std)), with their log-probabilities.
 * mean_and_log_std: (2, batch_size, action_dim). noise, actions: (batch_size, action_dim).
 * log_probs: (batch_size). */
void squashed_gaussian_forward(const float *mean_and_log_std, const float *noise,
                               int64_t batch_size, int64_t action_dim, float *actions,
                               float *log_probs);

/* Backpropagates through the first `rows`, whose log-probabilities all have the same gradient.
 * action_grad: (rows, action_dim). mean_and_log_std_grad: (2, rows, action_dim). */
void squashed_gaussian_backward(const float *mean_and_log_std, const float *noise,
                                int64_t batch_size, int64_t action_dim, const float *actions,
                                const float *action_grad, float log_prob_grad, int64_t rows,
                                float *mean_and_log_std_grad);

/* targets = rewards + discounts * (the lowest of the critics' next_q - alpha * log_probs)
 * next_q: (n_critics, batch_size). The others: (batch_size). TD3 has NULL for `log_probs`. */
void clipped_double_q_targets(const float *next_q, int64_t n_critics, int64_t batch_size,
                              const float *rewards, const float *discounts, const float *log_probs,
                              float alpha, float *targets);

/* Returns `weight` times the sum of the critics' mean squared errors.
 * q_values, grad: (n_critics, batch_size). targets: (batch_size). */
double mse_loss(const float *q_values, int64_t n_critics, int64_t batch_size, const float *targets,
                double weight, float *grad);

/* Returns minus the mean, over the samples, of the lowest critic's value.
 * q_values, grad: (n_critics, batch_size). */
double lowest_q_loss(const float *q_values, int64_t n_critics, int64_t batch_size, float *grad);

/* The loss of QR-DQN and TQC. Each quantile's loss and gradient are summed over its row's targets.
 * quantiles, losses, grad: (rows, n_quantiles). targets: (batch_size, n_targets).
 * `rows` is the number of critics times `batch_size`; all critics have the same targets. */
void quantile_huber_loss(const float *quantiles, int64_t rows, int64_t n_quantiles,
                         const float *targets, int64_t batch_size, int64_t n_targets, float *losses,
                         float *grad);
