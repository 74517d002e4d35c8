#include "machine.h"

#include <stdbool.h>

EXPORTED bool is_supported(void) { return IS_SUPPORTED; }
