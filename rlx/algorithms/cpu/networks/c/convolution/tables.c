#include "tables.h"

#include <stdlib.h>
#include <string.h>

#include "../machine.h"

/* A first batch of more words than this is most likely the only one, and gets no spare room. */
#define LARGE_BATCH 500000
#define CACHE_LINE 64
#define GOLDEN_RATIO 0x9E3779B97F4A7C15

bool reserve(Table *table, int64_t more) {
    const int64_t needed = table->count + more, row_bytes = 4 * table->width;
    if (needed <= table->room)
        return true;
    const int64_t first = needed * table->width > LARGE_BATCH ? needed : 5 * needed;
    const int64_t room = table->count ? 2 * needed : first;
    void *rows;
    if (posix_memalign(&rows, CACHE_LINE, room * row_bytes))
        return false;
    if (table->count)
        memcpy(rows, table->rows, table->count * row_bytes);
    free(table->rows);
    table->rows = rows;
    table->room = room;
    return true;
}

/* The slot that holds this row, or else the free one where it belongs. */
INLINE int32_t *find_slot(const DistinctRows *distinct, const uint32_t *row, int64_t width) {
    uint64_t hash = 0;
    for (int64_t place = 0; place < width; place++)
        hash = (hash << 23 | hash >> 41) + row[place] * GOLDEN_RATIO;
    uint64_t slot = (hash ^ hash >> 32) * GOLDEN_RATIO >> (64 - distinct->bits);
    for (; distinct->slots[slot]; slot = (slot + 1) & (((uint64_t)1 << distinct->bits) - 1))
        if (!memcmp(row_at(&distinct->table, distinct->slots[slot] - 1), row, 4 * width))
            break;
    return distinct->slots + slot;
}

bool reserve_distinct(DistinctRows *distinct, int64_t more) {
    Table *table = &distinct->table;
    if (!reserve(table, more))
        return false;
    /* Searches stay short while half of the slots are free. */
    if (2 * (table->count + more) <= (int64_t)1 << distinct->bits && distinct->slots)
        return true;
    const int bits = 66 - __builtin_clzll(table->count + more);
    int32_t *slots = calloc((int64_t)1 << bits, sizeof *slots);
    if (!slots)
        return false;
    free(distinct->slots);
    distinct->slots = slots;
    distinct->bits = bits;
    for (int64_t index = 0; index < table->count; index++)
        *find_slot(distinct, row_at(table, index), table->width) = index + 1;
    return true;
}

INLINE void number(DistinctRows *distinct, const uint32_t *rows, int64_t count, int32_t *numbers,
                   int64_t width) {
    for (int64_t index = 0; index < count; index++, rows += width) {
        int32_t *slot = find_slot(distinct, rows, width);
        if (!*slot) {
            memcpy(row_at(&distinct->table, distinct->table.count), rows, 4 * width);
            *slot = ++distinct->table.count;
        }
        numbers[index] = *slot - 1;
    }
}

void number_rows(DistinctRows *distinct, const uint32_t *rows, int64_t count, int32_t *numbers) {
    /* Atari's patches get a copy of the loop that knows their width. */
    if (distinct->table.width == 16)
        number(distinct, rows, count, numbers, 16);
    else
        number(distinct, rows, count, numbers, distinct->table.width);
}
