/* Tables of four-byte words that grow a batch of rows at a time. */

#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    void *rows;
    int64_t width, count, room;
} Table;

/* Holds each row once. A slot of its hash table is 0, or 1 more than the number of a row. */
typedef struct {
    Table table;
    int32_t *slots;
    int bits;
} DistinctRows;

static inline void *row_at(const Table *table, int64_t index) {
    return (int32_t *)table->rows + index * table->width;
}

/* Makes room for `more` rows after the last. These two return false if memory has run out. */
bool reserve(Table *table, int64_t more);
bool reserve_distinct(DistinctRows *distinct, int64_t more);

/* Keeps those of the `count` rows that are new, and gives the number of each one in the table. */
void number_rows(DistinctRows *distinct, const uint32_t *rows, int64_t count, int32_t *numbers);
