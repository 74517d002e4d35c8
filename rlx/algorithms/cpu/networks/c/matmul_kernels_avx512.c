/* The inner loops of the matrix products, for processors with AVX-512. */

#define WANTS_AVX512
#include "common.h"

#ifdef USES_X86_VECTORS
#include "matmul_kernels.c"
#endif
