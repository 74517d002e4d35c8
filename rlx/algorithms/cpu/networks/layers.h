/* The layers and the loss of XQC and Rainbow. The notes at the top of kernels.h hold here too. */

/* ---- c/batch_norm.c: a linear layer without a bias, batch normalisation, and a ReLU ---- */

/* A layer, and its memory for one batch. Without `weight`, it only normalises its inputs. */
typedef struct {
    const float *weight; /* (units, n_inputs) */
    float *weight_grad;
    const float *scale, *shift; /* (units), as are the next three lines */
    float *scale_grad, *shift_grad;
    float *running_mean, *running_var;
    float *mean, *inverse_std; /* the statistics that the forward pass used */
    int64_t batch_size, n_inputs, units;
    bool has_sparse_inputs;
    const float *inputs; /* (batch_size, n_inputs) */
    float *input_grad;
    float *normalized, *outputs, *output_grad; /* (batch_size, units) */
} BatchNormPass;

/* Computes the outputs. In training it uses the batch's statistics, and moves the running ones. */
void batch_norm_forward(const BatchNormPass *pass, bool is_training, float momentum, float eps);

/* Backpropagates `output_grad`, which is overwritten, to `input_grad`. After a forward pass in
 * training, it also stores the gradients of the parameters. */
void batch_norm_backward(const BatchNormPass *pass, bool was_training);

/* Scales each row of a matrix to a length of 1. */
void normalize_rows(float *matrix, int64_t rows, int64_t columns);

/* ---- c/noisy.c: factorised noise on a linear layer's weights ---- */

typedef struct {
    const float *weight, *weight_std; /* (outputs, inputs) */
    const float *bias, *bias_std;     /* (outputs) */
    float *noisy_weight, *noisy_bias;
    const float *weight_grad, *bias_grad; /* of the noisy values, and so of the means too */
    float *weight_std_grad, *bias_std_grad;
    float *noise; /* (inputs + outputs) */
    int64_t inputs, outputs;
} NoisyLayer;

/* Computes the noisy values. The caller fills `noise` with normal draws, which are overwritten. */
void noisy_forward(const NoisyLayer *layer);

/* Computes the gradients of the two deviations. */
void noisy_backward(const NoisyLayer *layer);

/* ---- c/tiles.c: the first convolution of DataEfficientCNN, with its ReLU ---- */

/* A tile of an image is 5x5 patches, and a patch is 5x5 pixels. */
typedef struct {
    const float *weight, *bias; /* (units, channels, 5, 5) and (units) */
    int64_t channels, height, width, units;
    int64_t parts;  /* A batch is split into this many tasks. */
    float *patches; /* (parts, patches of an image, channels * 5 * 5), scratch memory */
} TileConvolution;

/* images: (count, channels, height, width). outputs: (count, tile, patch in the tile, units). */
void tile_convolution_forward(const TileConvolution *layer, const uint8_t *images, int64_t count,
                              float *outputs);

/* Computes each image's gradient of the weights and the bias. `output_grad` is overwritten.
 * weight_grads: (count, units, channels, 5, 5). bias_grads: (count, units). */
void tile_convolution_backward(const TileConvolution *layer, const uint8_t *images, int64_t count,
                               const float *outputs, float *output_grad, float *weight_grads,
                               float *bias_grads);

/* ---- c/categorical.c: distributions of returns on evenly spaced atoms ---- */

/* logits, probabilities: (rows, n_atoms). atoms: (n_atoms). means: (rows). */
void softmax_and_mean(const float *logits, int64_t rows, const float *atoms, int64_t n_atoms,
                      float *probabilities, float *means);

/* The distribution of rewards + discounts * Z. `Support.project` in rlx/agents explains it.
 * probabilities, projected: (rows, n_atoms). rewards, discounts: (rows). */
void project_distributions(const float *probabilities, int64_t rows, const float *atoms,
                           int64_t n_atoms, const float *rewards, const float *discounts,
                           float *projected);

/* Each row's loss, and its gradient with respect to that row's logits.
 * logits, targets, grad: (rows, n_atoms). losses: (rows). */
void cross_entropy_loss(const float *logits, const float *targets, int64_t rows, int64_t n_atoms,
                        float *losses, float *grad);
