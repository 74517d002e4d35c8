/* The choice of vector instructions in c/matmul.c. The notes at the top of kernels.h hold here. */

/* Makes the matrix products use AVX-512 if it is wanted and the CPU has it, and returns whether
 * they do. They start with it. Both choices give the same results, so only tests and timings call
 * this. An LSTM's weights must be packed again afterwards. */
bool use_avx512(bool is_wanted);
