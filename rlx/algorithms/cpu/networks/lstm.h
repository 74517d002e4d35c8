/* The functions of c/lstm.c. The notes at the top of kernels.h hold for this file too. */

/* One layer of torch's LSTM. Its gates lie side by side: input, forget, candidate and output. */
typedef struct {
    const float *weight_ih, *weight_hh; /* (4 * units, inputs) and (4 * units, units) */
    const float *bias_ih, *bias_hh;     /* (4 * units) each */
    float *weight_ih_grad, *weight_hh_grad, *bias_ih_grad, *bias_hh_grad;
    int64_t inputs, units;
    float *packed; /* (lstm_packed_size) copies of the weights, in the order of their use */
} LstmLayer;

/* A layer's memory for one batch. Each array has one row for each sample. */
typedef struct {
    const LstmLayer *layer;
    float *inputs, *input_grad;         /* (batch_size, inputs) */
    float *hidden_before, *cell_before; /* (batch_size, units), as are the next four */
    float *hidden, *cell;
    float *hidden_grad, *cell_grad;
    float *gates; /* (batch_size, 4 * units). The backward pass puts their gradient here. */
} LstmPass;

/* A batch consists of sequences. Number i has the rows from bounds[i] up to bounds[i + 1]. */
typedef struct {
    const int64_t *bounds; /* (count + 1) */
    int64_t count;
} Sequences;

int64_t lstm_packed_size(int64_t inputs, int64_t units);

/* The next three functions take `members` layers of one shape, such as the actor's and the
 * critic's, so that each can have a thread. */

/* Fills `packed`. Call this before a pass if the weights have changed. */
void lstm_pack(const LstmLayer *layers, int64_t members);

/* Computes `hidden` and `cell`. The caller fills `inputs`, and the first row of each sequence in
 * `hidden_before` and `cell_before`. */
void lstm_forward(const LstmPass *passes, int64_t members, const Sequences *sequences);

/* Backpropagates through time, and stores the gradients of the weights. The caller puts the
 * gradient of the outputs in `hidden_grad`, which is overwritten. */
void lstm_backward(const LstmPass *passes, int64_t members, const Sequences *sequences,
                   bool input_grad);
